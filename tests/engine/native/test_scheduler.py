import random
from collections import Counter, defaultdict

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from engine.cache.batch import cache_slot
from engine.cache.block_pool import BlockPool
from engine.cache.block_table import BLOCK_TOKENS, BlockMap
from engine.cache.sizes import CacheCosts
from engine.cache.state_slots import RING_PAGES, StateBooks, StateSlots
from engine.cache.window_pages import WindowPages, pages_per_sequence
from engine.errors import ConfigError
from engine.logs import logger
from engine.messages import NewRequest, Sampling
from engine.model.spec import Runtime
from engine.native.benchmark import dense_shape
from engine.native.loading import ModelLoader
from engine.native.request_queue import GRACE_PASSES
from engine.native.scheduler import PROMPT_LOGPROB_ROWS, TREE_ROWS, Scheduler, max_logit_rows
from engine.tree import EMPTY, ROOT, Tree

BLOCKS, ROWS, LONGEST = 7, 48, 5 * BLOCK_TOKENS


class Serving(RuleBasedStateMachine):
    """Each slot of a stand-in cache holds the whole text that its token saw."""

    seen, longest, stretch = Counter(), LONGEST, 1

    def __init__(self, pool=None):
        super().__init__()
        self.scheduler = Scheduler(pool or BlockPool(BLOCKS, True), ROWS, 4, self.longest)
        self.cache, self.added = {}, 0

    @rule(
        family=st.integers(0, 1),
        length=st.sampled_from([1, 30, 31, 32, 33, 62, 64, 95]),
        last=st.integers(0, 1),
    )
    def add(self, family, length, last):
        self.added, length = self.added + 1, length * self.stretch
        self.scheduler.add(NewRequest(str(self.added), (*[family] * (length - 1), last), length, Sampling()))

    @rule(random=st.randoms(use_true_random=True))
    def drop(self, random):
        if ids := [*self.scheduler.running, *self.scheduler.waiting]:
            self.scheduler.drop(random.choice(ids))

    @rule(random=st.randoms(use_true_random=True), rounds=st.integers(1, 6))
    def run(self, random, rounds):
        for _ in range(rounds):
            self.round(random)

    def round(self, random):
        trees, everyone = {}, [*self.scheduler.running, *self.scheduler.waiting]
        for request in self.scheduler.running.values():
            parents = tuple(
                random.randrange(max(ROOT, node - 3), node) for node in range(random.randrange(20))
            )
            trees[request.id] = Tree(tuple(random.randrange(2) for _ in parents), parents)
        works, preempted = self.scheduler.schedule(trees)
        assert bool(works) == bool(everyone)
        assert sum(len(work.span.tokens) for work in works) <= ROWS
        assert not everyone or min(everyone, key=int) not in preempted
        self.seen.update(
            preemptions=len(preempted), hits=sum(work.request.cached_tokens > 0 for work in works)
        )
        for work in works:
            self.write(work)
        moves = [move for work in works for move in self.judge(work, random)]
        self.move(moves)
        self.seen.update(moves=len(moves))
        for request in list(self.scheduler.running.values()):
            if len(request.tokens) >= self.longest:
                self.scheduler.drop(request.id)

    def move(self, moves):
        self.cache |= {to: self.cache[source] for source, to in moves}

    def write(self, work):
        span, text = work.span, tuple(work.request.tokens)
        assert span.start == work.request.table.computed  # nothing is computed twice
        for slot, token in enumerate(span.tokens, span.start):
            if slot < span.committed_len:
                seen = (*text[:slot], token)
            else:
                seen = (
                    *self.cache[
                        cache_slot(span.blocks, span.committed_len + span.parents[slot - span.committed_len])
                    ],
                    token,
                )
            self.cache[cache_slot(span.blocks, slot)] = seen

    def judge(self, work, random):
        path, node, children = [], ROOT, work.tree.children()
        while work.span.num_logits and node is not None:
            work.request.tokens.append(random.randrange(2))
            node = children.get((node, work.request.tokens[-1]))
            path += [] if node is None else [node]
        return self.scheduler.commit(work, path)

    @invariant()
    def no_block_is_overwritten(self):
        for request in self.scheduler.running.values():
            for slot in range(request.table.computed):
                assert self.cache[cache_slot(request.table.blocks, slot)] == tuple(request.tokens[: slot + 1])

    @invariant()
    def no_block_is_leaked(self):
        held = {block for request in self.scheduler.running.values() for block in request.table.blocks}
        assert self.scheduler.pool.held == len(held)
        assert not any(request.table.blocks for request in self.scheduler.waiting.values())


class Sliding(Serving):
    """A sliding layer has few pages, and each token must find its whole window in them."""

    seen, longest, stretch, window, size = Counter(), 12 * BLOCK_TOKENS, 3, 40, 8

    def __init__(self):
        self.page_of, self.pages = BlockMap([0] * 30), {}
        self.windows = WindowPages(self.size, self.window, self.page_of)
        super().__init__(BlockPool(30, True, windows=self.windows))

    def paged(self, slot):
        return self.page_of[slot // BLOCK_TOKENS], slot % BLOCK_TOKENS

    def write(self, work):
        super().write(work)
        span = work.span
        self.pages |= {self.paged(slot): self.cache[slot] for slot in span.slots()}
        for slot in range(max(0, span.start - self.window), span.end):
            assert self.pages[self.paged(own := cache_slot(span.blocks, slot))] == self.cache[own]

    def move(self, moves):
        super().move(moves)
        self.pages |= {self.paged(to): self.pages[self.paged(source)] for source, to in moves}

    @invariant()
    def no_block_is_leaked(self):
        tables = [request.table for request in self.scheduler.running.values()]
        held = {table.blocks[index] for table in tables for index in table.window}
        assert self.size - self.windows.free == len(held) == len(set(map(self.page_of.__getitem__, held)))
        assert all(len(table.window) <= pages_per_sequence(self.window) for table in tables)


class Recurrent(Serving):
    """A state is the text that was folded into it, and a pass must find its own text there."""

    seen = Counter()

    def __init__(self):
        self.books, self.states = StateBooks(4, 5, 60, BlockMap([0] * BLOCKS), BlockMap([0] * BLOCKS)), {}
        self.slots = StateSlots(self.books)
        super().__init__(BlockPool(BLOCKS, True, self.slots))

    def write(self, work):
        super().write(work)
        while self.books.restores:
            sequence, (snapshot, length) = self.books.restores.popitem()
            self.states[sequence] = self.states[snapshot]
            assert len(self.states[sequence]) == length
        span, text = work.span, tuple(work.request.tokens)
        sequence = self.books.page_of[span.blocks[span.start // BLOCK_TOKENS]] // RING_PAGES - 1
        state = self.states[sequence] if span.start else ()
        assert state == text[: len(state)] and 0 <= span.start - len(state) <= 20
        self.states[sequence] = folded = text[: min(span.end, span.committed_len) - 1]
        for index in range(len(state) // BLOCK_TOKENS + 1, len(folded) // BLOCK_TOKENS + 1):
            self.states[self.books.snapshot_of[span.blocks[index]]] = text[: index * BLOCK_TOKENS]

    @invariant()
    def no_state_is_leaked(self):
        tables = [request.table for request in self.scheduler.running.values()]
        pending = [each for table in tables for each in table.pending_snapshots.values()]
        assert sorted([*pending, *self.slots._empty, *self.slots._snapshots.values()]) == [*range(4, 9)]
        assert self.slots.free == 4 - len(tables)


@pytest.mark.parametrize("machine", [Serving, Sliding, Recurrent])
def test_nothing_is_leaked_or_overwritten(machine):
    run_state_machine_as_test(machine, settings=settings(max_examples=100, stateful_step_count=40))
    assert min(machine.seen[kind] for kind in ("preemptions", "hits", "moves")) > 0, machine.seen


def finish_prefill(scheduler):
    for work in scheduler.schedule({})[0]:
        work.request.tokens.append(0)
        scheduler.commit(work, [])


def test_drafts_shrink_to_fit_and_leave_rows_for_a_prompt():
    scheduler = Scheduler(BlockPool(64, True), 32, 8, 1024)
    for name in "ab":
        scheduler.add(NewRequest(name, (1, 2), 2, Sampling()))
    finish_prefill(scheduler)
    scheduler.add(NewRequest("long", (3,) * 500, 500, Sampling()))
    works, _ = scheduler.schedule({"a": Tree.chain([0] * 60), "b": Tree.chain([0] * 2)})
    assert [(work.request.id, len(work.span.tokens)) for work in works] == [("a", 14), ("b", 3), ("long", 15)]


def serve(arrivals, passes, cache_tokens=8192, max_running=64):
    """Runs requests of (name, prompt, answer's length). Returns the passes of each one's tokens, and who
    was preempted."""
    scheduler = Scheduler(BlockPool(cache_tokens // BLOCK_TOKENS, True), 2048, max_running, cache_tokens)
    emitted, lengths, preempted = defaultdict(list), {}, []
    for number in range(passes):
        for name, prompt, lengths[name] in arrivals(number):
            scheduler.add(NewRequest(name, prompt, len(prompt), Sampling()))
        works, losers = scheduler.schedule(dict.fromkeys(scheduler.running, EMPTY))
        preempted += losers
        assert len(scheduler.running) <= max_running
        for work in works:
            work.request.tokens += [0] * work.gives_verdict
            scheduler.commit(work, [])
            emitted[work.request.id] += [number] * work.gives_verdict
            if len(emitted[work.request.id]) == lengths[work.request.id]:
                scheduler.drop(work.request.id)
    return emitted, preempted


@pytest.mark.parametrize("waiting_tokens", [4200, 8180])
@pytest.mark.parametrize(("prompt", "answer"), [((), 5), ((), 150), ((3,) * 200, 40), ((1,) * 4000, 40)])
def test_requests_that_fit_overtake_one_that_waits_for_memory_and_never_starve_it(
    waiting_tokens, prompt, answer
):
    def arrivals(number):
        if not number:
            return [("decoding", (1,) * 4200, 200), ("waiting", (2,) * waiting_tokens, 5)]
        return [(str(number), prompt + (number,) * 10, answer)] * (number % 10 == 0)

    emitted, preempted = serve(arrivals, 600)
    ended, prefill = emitted["decoding"][-1], -(-waiting_tokens // 2000)
    assert all(emitted[str(number)][0] == number for number in range(10, ended, 10))
    assert ended < emitted["waiting"][0] <= ended + 1 + GRACE_PASSES + prefill
    assert all(len(emitted[str(number)]) == answer for number in range(10, 400, 10))
    assert all(name.isdigit() for name in preempted) and len(set(preempted)) == len(preempted)


@pytest.mark.parametrize(("answer", "losers"), [(110, []), (500, ["second"])])
def test_only_those_that_keep_an_earlier_request_out_for_long_are_preempted(answer, losers):
    requests = [("decoding", (1,) * 4200, 100), ("waiting", (2,) * 6000, 5)]
    requests += [("first", (3,) * 1500, answer), ("second", (4,) * 1500, answer)]
    emitted, preempted = serve(lambda number: requests * (number == 0), 600)
    assert preempted == losers and emitted["second"][0] < 5
    assert [len(emitted[name]) for name, _, _ in requests] == [100, 5, answer, answer]


def test_a_preempted_request_holds_up_nobody():
    def arrivals(number):
        growing = [("older", (1,) * 4000, 400), ("younger", (2,) * 4000, 400)]
        return {0: growing, 200: [("short", (3,) * 10, 5)]}.get(number, [])

    emitted, preempted = serve(arrivals, 800)
    assert preempted == ["younger"] and emitted["short"][0] == 200 and len(emitted["younger"]) == 400


def test_those_that_overtake_do_not_take_every_slot_for_ever():
    def arrivals(number):
        first = [("decoding", (1,) * 4200, 50), ("waiting", (2,) * 8100, 5)] * (number == 0)
        return [*first, (str(number), (3,) * 10, 1000)]

    emitted, _ = serve(arrivals, 100, max_running=4)
    assert emitted["waiting"][0] <= emitted["decoding"][-1] + GRACE_PASSES + 5


@pytest.mark.parametrize("seed", range(3))
def test_overtaking_wastes_little_when_memory_is_always_short(seed):
    luck = random.Random(seed)
    requests = [(str(n), (n,) * luck.randint(10, 3000), luck.randint(10, 300)) for n in range(150)]
    emitted, preempted = serve(lambda number: requests * (number == 0), 3000, cache_tokens=32768)
    assert all(len(emitted[name]) == answer for name, _, answer in requests)
    prompts = {name: len(prompt) for name, prompt, _ in requests}
    assert sum(map(prompts.get, preempted)) < 0.25 * sum(prompts.values())


def read_prompts(scheduler, arrivals):
    """For each request, the pass that gave its first token, its cached tokens and the rows that it took."""
    read, rows = {}, Counter()
    for number in range(1, 200):
        for name, tokens, sampling in arrivals(number):
            scheduler.add(NewRequest(name, tokens, len(tokens), sampling))
        for work in scheduler.schedule({})[0]:
            name = work.request.id
            rows[name] += len(work.span.tokens)
            scheduler.commit(work, [])
            if work.gives_verdict:
                read[name] = number, work.request.cached_tokens, rows[name]
                scheduler.drop(name)
    return read


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(prompt_logprobs=0)])
def test_short_prompts_are_read_beside_long_ones(sampling):
    lengths = {"long": 6400, "next": 6400, "short": 10, "medium": 150}
    prompts = [(name, (token,) * lengths[name], sampling) for token, name in enumerate(lengths)]
    read = read_prompts(Scheduler(BlockPool(512, True), 128, 8, 8192), lambda n: prompts * (n == 1))
    assert {name: own[0] for name, own in read.items()} == {"short": 2, "medium": 4, "long": 52, "next": 102}


def test_no_run_of_short_prompts_starves_long_ones():
    def arrivals(number):
        longs = [(name, (token,) * 2560, Sampling()) for token, name in enumerate(["long", "next"])]
        return longs * (number == 1) + [(f"{number}-{n}", (2,) * 8, Sampling()) for n in range(20)]

    read = read_prompts(Scheduler(BlockPool(512, True), 128, 32, 8192), arrivals)
    assert read["1-0"][0] == 2 and read["long"][0] <= 40 and read["next"][0] <= 80


def test_a_prompt_that_is_read_beside_a_long_one_still_shares_its_prefix():
    texts = {"long": (1,) * 6400, "copy": (1,) * 6400, "branch": (1,) * 640 + (2,) * 10}
    prompts = [(name, tokens, Sampling()) for name, tokens in texts.items()]
    read = read_prompts(Scheduler(BlockPool(512, True), 128, 8, 8192), lambda n: prompts * (n == 1))
    assert read["branch"] == (6, 640, 10) and read["copy"][1] >= 6400 - 128


def test_a_salt_keeps_prefixes_apart():
    scheduler = Scheduler(BlockPool(16, True), 512, 8, 512)
    for name, salt in [("first", "a"), ("same", "a"), ("other", "b")]:
        scheduler.add(NewRequest(name, (1,) * 70, 70, Sampling(cache_salt=salt)))
        finish_prefill(scheduler)
    assert [request.cached_tokens for request in scheduler.running.values()] == [0, 64, 0]


@pytest.mark.parametrize("running", [100, TREE_ROWS + 50])
def test_trees_are_cut_to_the_rows_that_may_have_logits(running):
    scheduler = Scheduler(BlockPool(8192, False), 16384, running + 2, 8192)
    for name in range(running):
        scheduler.add(NewRequest(str(name), (1, 2), 2, Sampling()))
    finish_prefill(scheduler)
    trees = dict.fromkeys(scheduler.running, Tree.chain([0] * 60))
    scheduler.add(NewRequest("scored", (3,) * 900, 900, Sampling(prompt_logprobs=0)))
    scheduler.add(NewRequest("plain", (4,) * 8000, 8000, Sampling()))
    *verified, scored, plain = (work.span for work in scheduler.schedule(trees)[0])
    assert len(verified) == running and all(span.num_logits for span in verified)
    assert sum(span.num_logits for span in verified) == max(running, TREE_ROWS - 2)
    assert (scored.num_logits, len(plain.tokens)) == (PROMPT_LOGPROB_ROWS, 8000)
    assert sum(span.num_logits for span in (*verified, scored, plain)) <= max_logit_rows(16384, running + 2)


def test_scored_prompts_take_turns_and_hold_up_no_other():
    scheduler, passes = Scheduler(BlockPool(256, True), 8192, 8, 8192), []
    for name, logprobs in [("a", 0), ("b", 0), ("plain", None)]:
        scheduler.add(NewRequest(name, (1,) * 700, 700, Sampling(prompt_logprobs=logprobs)))
    while works := scheduler.schedule({})[0]:
        passes.append({work.request.id: work.span.num_logits for work in works})
        for work in works:
            work.request.tokens += [0] * work.gives_verdict
            scheduler.commit(work, [])
    assert passes == [{"a": 512, "plain": 1}, {"a": 188, "b": 324}, {"b": 376}]


def test_a_gpus_cache_leaves_room_for_the_largest_pass(monkeypatch, caplog):
    spec, weights = dense_shape(32, 4096, 14336, 32, 8, 128256), 16e9
    monkeypatch.setattr(logger, "propagate", True)

    def cache_bytes(total, rows, target=True):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (total - weights, total))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: weights)
        runtime = Runtime(device="cuda", max_num_batched_tokens=rows, max_num_seqs=1024)
        blocks, _ = ModelLoader(spec, runtime)._blocks(CacheCosts.of(spec, runtime, 1, 2), target)
        return blocks * BLOCK_TOKENS * (32 * 2 * 8 * 128 * 2)

    logits, activations = max_logit_rows(16384, 1024) * 128256 * 4, 16384 * 3 * 14336 * 2
    spare = 0.9 * 80e9 - weights - cache_bytes(80e9, 16384)
    penalties = 1024 * 128256 * 4
    assert 4 * logits + activations < spare - penalties < 10e9
    assert cache_bytes(80e9, 512) > cache_bytes(80e9, 16384) and not caplog.text
    assert cache_bytes(80e9, 8192, target=False) > cache_bytes(80e9, 8192) + 3e9  # A draft has fewer logits.
    assert cache_bytes(22e9, 2048) > 0.5e9 and "Lower max_num_batched_tokens" in caplog.text
    with pytest.raises(ConfigError, match="no GPU memory"):
        cache_bytes(17e9, 2048)


def test_a_new_request_may_overtake_although_less_urgent_ones_have_tried_before_it():
    scheduler = Scheduler(BlockPool(8, True), 2048, 8, 8 * BLOCK_TOKENS)

    def add_and_run(name, blocks, priority):
        prompt = (ord(name[0]),) * (blocks * BLOCK_TOKENS - 8)
        scheduler.add(NewRequest(name, prompt, len(prompt), Sampling(), priority=priority))
        for work in scheduler.schedule(dict.fromkeys(scheduler.running, EMPTY))[0]:
            work.request.tokens.append(0)
            scheduler.commit(work, [])

    for request in (("running", 4, 0), ("blocked", 6, 0), ("large batch work", 6, 5), ("small", 1, 1)):
        add_and_run(*request)
    assert list(scheduler.running) == ["running", "small"]
