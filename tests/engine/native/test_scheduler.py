from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from engine.messages import Addition, Sampling
from engine.model.batch import cache_slot
from engine.model.blocks import BLOCK_TOKENS, BlockPool
from engine.native.scheduler import Scheduler
from engine.tree import ROOT, Tree

BLOCKS, ROWS, LONGEST = 7, 48, 5 * BLOCK_TOKENS


class Serving(RuleBasedStateMachine):
    """Each slot of a stand-in cache holds the whole text that its token saw."""

    seen = Counter()

    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler(BlockPool(BLOCKS, True), ROWS, 4, LONGEST)
        self.cache, self.added = {}, 0

    @rule(
        family=st.integers(0, 1),
        length=st.sampled_from([1, 30, 31, 32, 33, 62, 64, 95]),
        last=st.integers(0, 1),
    )
    def add(self, family, length, last):
        self.added += 1
        self.scheduler.add(Addition(str(self.added), (*[family] * (length - 1), last), length, Sampling()))

    @rule(random=st.randoms(use_true_random=True))
    def drop(self, random):
        if ids := [*self.scheduler.running, *self.scheduler.waiting]:
            self.scheduler.drop(random.choice(ids))

    @rule(random=st.randoms(use_true_random=True), rounds=st.integers(1, 6))
    def run(self, random, rounds):
        for _ in range(rounds):
            self.round(random)

    def round(self, random):
        trees, order = {}, list(self.scheduler.running)
        for entry in self.scheduler.running.values():
            parents = tuple(
                random.randrange(max(ROOT, node - 3), node) for node in range(random.randrange(20))
            )
            trees[entry.id] = Tree(tuple(random.randrange(2) for _ in parents), parents)
        pending = bool(self.scheduler.running or self.scheduler.waiting)
        works, preempted = self.scheduler.schedule(trees)
        assert bool(works) == pending
        assert sum(len(work.span.tokens) for work in works) <= ROWS
        assert not order or order[0] not in preempted
        self.seen.update(preemptions=len(preempted), hits=sum(work.entry.cached_tokens > 0 for work in works))
        for work in works:
            self.write(work)
        moves = [move for work in works for move in self.judge(work, random)]
        self.cache |= {to: self.cache[source] for source, to in moves}
        self.seen.update(moves=len(moves))
        for entry in list(self.scheduler.running.values()):
            if len(entry.tokens) >= LONGEST:
                self.scheduler.drop(entry.id)

    def write(self, work):
        span, text = work.span, tuple(work.entry.tokens)
        assert span.start == work.entry.table.computed  # nothing is computed twice
        for slot, token in enumerate(span.tokens, span.start):
            if slot < span.trunk:
                seen = (*text[:slot], token)
            else:
                seen = (
                    *self.cache[cache_slot(span.blocks, span.trunk + span.parents[slot - span.trunk])],
                    token,
                )
            self.cache[cache_slot(span.blocks, slot)] = seen

    def judge(self, work, random):
        path, node, children = [], ROOT, work.tree.children()
        while work.span.wanted and node is not None:
            work.entry.tokens.append(random.randrange(2))
            node = children.get((node, work.entry.tokens[-1]))
            path += [] if node is None else [node]
        return self.scheduler.commit(work, path)

    @invariant()
    def no_block_is_overwritten(self):
        for entry in self.scheduler.running.values():
            for slot in range(entry.table.computed):
                assert self.cache[cache_slot(entry.table.blocks, slot)] == tuple(entry.tokens[: slot + 1])

    @invariant()
    def no_block_is_leaked(self):
        held = {block for entry in self.scheduler.running.values() for block in entry.table.blocks}
        assert self.scheduler.pool.held == len(held)
        assert not any(entry.table.blocks for entry in self.scheduler.waiting.values())


def test_no_block_is_leaked_or_overwritten():
    run_state_machine_as_test(Serving, settings=settings(max_examples=120, stateful_step_count=40))
    assert min(Serving.seen[kind] for kind in ("preemptions", "hits", "moves")) > 20, Serving.seen


def finish_prefill(scheduler):
    for work in scheduler.schedule({})[0]:
        work.entry.tokens.append(0)
        scheduler.commit(work, [])


def test_drafts_shrink_to_fit_and_leave_rows_for_a_prompt():
    scheduler = Scheduler(BlockPool(64, True), 32, 8, 1024)
    for name in "ab":
        scheduler.add(Addition(name, (1, 2), 2, Sampling()))
    finish_prefill(scheduler)
    scheduler.add(Addition("long", (3,) * 500, 500, Sampling()))
    works, _ = scheduler.schedule({"a": Tree.chain([0] * 60), "b": Tree.chain([0] * 2)})
    assert [(work.entry.id, len(work.span.tokens)) for work in works] == [("a", 14), ("b", 3), ("long", 15)]


def test_a_long_prompt_is_not_overtaken_for_ever():
    scheduler = Scheduler(BlockPool(4, False), 512, 8, 128)
    for name, length in [("first", 40), ("long", 100), ("short", 5)]:
        scheduler.add(Addition(name, (1,) * length, length, Sampling()))
    finish_prefill(scheduler)
    assert list(scheduler.running) == ["first"]
    scheduler.drop("first")
    finish_prefill(scheduler)
    assert list(scheduler.running) == ["long"]


def test_a_salt_keeps_prefixes_apart():
    scheduler = Scheduler(BlockPool(16, True), 512, 8, 512)
    for name, salt in [("first", "a"), ("same", "a"), ("other", "b")]:
        scheduler.add(Addition(name, (1,) * 70, 70, Sampling(cache_salt=salt)))
        finish_prefill(scheduler)
    assert [entry.cached_tokens for entry in scheduler.running.values()] == [0, 64, 0]
