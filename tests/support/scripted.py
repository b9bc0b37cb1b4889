"""A target and a proposer that follow a script and spend simulated time."""

import numpy as np

from engine.cache.block_pool import BlockPool
from engine.contracts import Proposer
from engine.controller.proposer_handle import HandleOptions
from engine.errors import TargetLostError
from engine.messages import Proposal, ProposerInfo, StepResult, TargetInfo, Verdict
from engine.native.scheduler import Scheduler
from engine.rounds.router import Router
from engine.tree import ROOT, Tree
from tests.support.engine import InProcess, link
from tests.support.models import byte_tokenizer

# By position, so that every depth meets the same run of right and wrong guesses.
_LUCK = np.random.default_rng(0).random(8192).tolist()


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def truth(first_token, position):
    """The scripted model's token, a printable character."""
    return hash((first_token, position)) % 90


def memory_bound(rows):
    """A pass whose first five rows are free."""
    return max(0.1, 0.02 * rows)


def gpu_pass(rows):
    return 0.006 + 0.00002 * rows


class ScriptedTarget(InProcess):
    """The real scheduler, with `truth` for a model. A plan that it has waited for takes `trip` more."""

    def __init__(
        self, clock, cost=memory_bound, blocks=4096, max_running=256, crashes=lambda works: False, trip=0.0
    ):
        super().__init__(clock)
        self._clock, self._cost, self._crashes, self._trip = clock, cost, crashes, trip
        self.info = TargetInfo(
            8192,
            512,
            max_running,
            blocks,
            {n: cost(n) for n in (1, 2, 3, 4, 5, 6, 8, 12, 16, 24) if n <= 8 or cost(n) < 0.2},
        )
        self._restart()

    def _restart(self):
        info = self.info
        pool = BlockPool(info.total_blocks, True)
        self.scheduler = Scheduler(pool, info.max_rows, info.max_running, 8192, max_loras=4)

    def spend(self, works):
        self._clock.now += (seconds := self._cost(sum(len(work.span.tokens) for work in works)))
        return seconds

    def send(self, plan):
        self._clock.now += 0 if plan.revises else self._trip
        super().send(plan)

    async def recover(self):
        await super().recover()
        self._restart()

    def verify(self, step):
        for request_id in step.dropped:
            self.scheduler.drop(request_id)
        for added in step.added:
            self.scheduler.add(added)
        works, preempted = self.scheduler.schedule(step.trees)
        if self._crashes(works):
            raise TargetLostError("scripted")
        prefill = sum(len(work.span.tokens) for work in works if not work.request.decoding)
        verdicts = {}
        for work in works:
            tokens, children, path, node = work.request.tokens, work.tree.children(), [], ROOT
            before = len(tokens)
            while work.span.num_logits and node is not None:
                tokens.append(truth(tokens[0], len(tokens)))
                node = children.get((node, tokens[-1]))
                path += [] if node is None else [node]
            if work.span.num_logits:
                verdicts[work.request.id] = Verdict(tuple(tokens[before:]), len(work.tree))
            self.scheduler.commit(work, path)
        seconds = self.spend(works) if works else 0.0
        return StepResult(verdicts, tuple(preempted), {}, self.scheduler.occupancy, prefill, seconds)


class ScriptedProposer(Proposer):
    """Right with probability `accuracy(position)`, and always claims to be right 75% of the time."""

    def __init__(self, clock, accuracy, cost=lambda rows: 0.05 * memory_bound(rows), trip=0.0):
        self._clock, self._accuracy, self._cost, self._trip = clock, accuracy, cost, trip
        self._first = {}
        self.info = ProposerInfo(None, 512, {n: cost(n) for n in (1, 2, 4, 8)})

    def propose(self, asks):
        trees, depths = {}, []
        for ask in asks:
            if not ask.start:
                self._first[ask.id] = ask.tokens[0]
            first, length = self._first[ask.id], ask.start + len(ask.tokens)
            budget, depth = ask.budget, ask.budget.depth
            if budget.prices:
                chance = min(0.99, 0.75 * budget.trust)
                paying = sum(
                    chance**n > price + budget.pass_price for n, price in enumerate(budget.prices, 1)
                )
                depth = min(depth, max(1, paying))
            wrong = (
                _LUCK[(97 * first + length + i) % len(_LUCK)] >= self._accuracy(length) for i in range(depth)
            )
            trees[ask.id] = Tree.chain(
                [truth(first, length + i) + w for i, w in enumerate(wrong)], [0.75] * depth
            )
            depths.append(depth)
        rows = [
            sum(len(ask.tokens) for ask in asks),
            *(sum(d > n for d in depths) for n in range(1, max(depths))),
        ]
        passes = tuple((n, self._cost(n)) for n in rows)
        seconds = sum(seconds for _, seconds in passes)
        self._clock.now += seconds + self._trip
        return Proposal(trees, passes=passes, seconds=seconds)

    def release(self, ids):
        for request_id in ids:
            self._first.pop(request_id, None)


def scripted_router(accuracy=lambda position: 0.75, slowness=0.05, max_waiting=1024, **target):
    """A pass of the draft takes `slowness` times as long as one of the target."""
    clock, cost = Clock(), target.get("cost", memory_bound)
    proposer = ScriptedProposer(clock, accuracy, lambda rows: slowness * cost(rows), target.get("trip", 0.0))
    scripted = ScriptedTarget(clock, **target)
    handle = link(scripted, HandleOptions("scripted", "scripted"), proposer)
    return Router(scripted, [handle], byte_tokenizer(), max_waiting, clock), clock
