"""The real router and controller on simulated hardware, under clients that each wait for their answers.

The clock shares no code with the cost model. It has noise, steps, slow spells and costs of context and of
the host, none of which the controller is told.
"""

import asyncio
import json
import math
import random
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from engine.contracts import Proposer
from engine.controller.proposer_handle import HandleOptions
from engine.messages import FRESH_ROWS, Proposal, ProposerInfo, TargetInfo
from engine.rounds.router import Router
from engine.stats.cluster import ClusterStats, RouterReport
from engine.stats.summary import cluster_json
from engine.tree import Tree
from tests.support.engine import generation, link
from tests.support.models import byte_tokenizer
from tests.support.scripted import Clock, ScriptedTarget, truth


@dataclass(frozen=True)
class Model:
    """A pass reads the weights while it multiplies whole tiles of rows, and then attends."""

    read: float
    row: float
    tile: int
    key: float  # seconds for one cached token of one request
    score: float  # seconds for one row and one cached token

    def seconds(self, spans):
        """Takes the rows and the context of each request."""
        rows = sum(own for own, _ in spans)
        arithmetic = self.row * (rows + -rows % self.tile + rows) / 2
        attention = sum(context * (self.key + own * self.score) for own, context in spans)
        return (self.read**4 + arithmetic**4) ** 0.25 + attention

    def times(self, factor):
        return replace(self, **{key: factor * getattr(self, key) for key in ("read", "row", "key", "score")})


@dataclass(frozen=True)
class Machine:
    target: Model
    draft: Model
    call: float  # the host's seconds for a call to a draft
    request: float  # the host's seconds for each request in a call or a step
    max_rows: int
    noise: float
    interference: float = 0.02


# SmolLM2's 1.7B in Q8_0 and its 135M on two cores, and Llama-3.1-8B and a 1B draft on an H100.
CPU = Machine(
    Model(0.07, 0.016, 4, 4e-6, 1.5e-6), Model(0.007, 0.0016, 4, 6e-7, 7e-7), 1e-3, 1.5e-4, 512, 0.06
)
GPU = Machine(
    Model(0.0055, 3e-5, 64, 4e-8, 1e-9), Model(0.001, 5e-6, 64, 1e-8, 3e-10), 2e-4, 8e-6, 8192, 0.02
)


@dataclass(frozen=True)
class Traffic:
    clients: int = 1
    prompt: int = 50
    answer: int = 100  # Lengths vary by half around these two.
    rate: float = 0.75  # at which a draft of skill 1 is right, on average over requests
    depth: int | str | None = None
    method: str | None = None


class Speed(NamedTuple):
    overall: float  # tokens per second
    decoding: float  # the same, without the time of the target's prefill


class NoisyClock(Clock):
    def __init__(self, noise, seed):
        self._noise, self._random, self._spell = noise, random.Random(seed), 0.0
        self.steady = self.decoding = 0.0  # the seconds without noise, and those without the target's prefill

    def spend(self, seconds, prefill=0.0):
        """The whole machine is slower or quicker for some hundred calls at a time."""
        self.steady, self.decoding = self.steady + seconds, self.decoding + seconds - prefill
        self._spell += 0.01 * (self._random.gauss(0, 7 * self._noise) - self._spell)
        seconds *= math.exp(self._spell + self._random.gauss(0, self._noise))
        self.now += seconds
        return seconds


class Target(ScriptedTarget):
    def __init__(self, clock, machine):
        self._machine, self._ended = machine, 0.0
        super().__init__(clock, blocks=1 << 16)

    def _restart(self):
        timed = {
            n: self._machine.target.seconds([(n, 0)]) for n in (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 64, 256)
        }
        timed = {n: seconds for n, seconds in timed.items() if n <= 8 or seconds < 0.3}
        self.info = TargetInfo(
            8192, self._machine.max_rows, 256, 1 << 16, timed, max_tree_rows=min(2048, self._machine.max_rows)
        )
        super()._restart()

    def spend(self, works):
        spans = [(len(work.span.tokens), work.span.start + len(work.span.tokens) // 2) for work in works]
        seconds, machine = self._machine.target.seconds(spans), self._machine
        decoding = [span for span, work in zip(spans, works, strict=True) if span[0] == 1 + len(work.tree)]
        prefill = seconds - machine.target.seconds(decoding) * bool(decoding)
        if self._clock.now != self._ended:  # A draft has run, and has pushed the target out of the caches.
            seconds += machine.interference * (seconds - prefill)
        seconds = self._clock.spend(seconds + machine.request * len(works), prefill)
        self._ended = self._clock.now
        return seconds


class Draft(Proposer):
    """Drafts chains. It reads long texts in chunks, as a drafter does, and knows nothing of its own odds."""

    def __init__(self, clock, machine, model, odds):
        self._clock, self._machine, self._model, self._odds = clock, machine, model, odds
        self._texts, self._random = {}, random.Random(0)  # A text is its first token, and its tokens read.
        timed = {n: model.seconds([(n, 0)]) for n in (1, 2, 4, 8, 16, 64)} if model else {}
        self.info = ProposerInfo(None, machine.max_rows, timed)

    def propose(self, asks):
        trees, behind, spans, allowance = {}, {}, [], self.info.max_rows
        for ask in asks:
            first, read = self._texts[ask.id] if ask.start else (ask.tokens[0], 0)
            length = ask.start + len(ask.tokens)
            rows = min(length - read, FRESH_ROWS + allowance) if self._model else length - read
            allowance -= max(0, rows - FRESH_ROWS)
            self._texts[ask.id] = first, read + rows
            spans.append((rows if rows > FRESH_ROWS else min(rows, 2), read + rows // 2))
            if read + rows < length:
                behind[ask.id] = length - read - rows
            else:
                trees[ask.id] = self._chain(ask, first, length)
        if not self._model:
            return Proposal(trees)
        depths = [(len(trees.get(ask.id, ())), ask.start) for ask in asks]
        levels = [[(1, n) for depth, n in depths if depth > level] for level in range(1, max(depths)[0])]
        passes = tuple(
            (sum(rows for rows, _ in own), self._clock.spend(self._model.seconds(own)))
            for own in (spans, *levels)
        )
        host = self._clock.spend(self._machine.call + self._machine.request * len(asks) * len(passes))
        return Proposal(trees, behind=behind, passes=passes, seconds=host + sum(own for _, own in passes))

    def _chain(self, ask, first, length):
        budget, (matches, rate) = ask.budget, self._odds(ask.id)
        depth = budget.depth if self._random.random() < matches else 0
        if budget.prices and self._model:
            chance = min(0.99, 0.75 * budget.trust)
            paying = sum(chance**n > price + budget.pass_price for n, price in enumerate(budget.prices, 1))
            depth = min(depth, max(1, paying))
        tokens = [truth(first, length + n) + (self._random.random() >= rate) for n in range(depth)]
        return Tree.chain(tokens, [0.75] * depth)

    def release(self, ids):
        for request_id in ids:
            self._texts.pop(request_id, None)


class World:
    def __init__(self, machine, seed=0):
        self.machine, self.clock, self._seed = machine, NoisyClock(machine.noise, seed), seed
        self.router = Router(Target(self.clock, machine), [], byte_tokenizer(), clock=self.clock)
        self._cluster, self._rates, self._sent = ClusterStats(), {}, count()
        self._cluster.mark(0.0)

    def draft(self, name="draft", slowness=1.0, skill=1.0, **options):
        model = self.machine.draft.times(slowness)
        draft = Draft(self.clock, self.machine, model, lambda name: (1.0, skill * self._rates[name]))
        return self._add(HandleOptions(name, "draft_model", **options), draft)

    def lookup(self, matches=0.2, rate=0.5, **options):
        lookup = Draft(self.clock, self.machine, None, lambda _: (matches, rate))
        return self._add(HandleOptions("suffix", "suffix", **options), lookup)

    def serve(self, traffic, requests):
        """Returns the speed without noise. Each call has requests of the same lengths and odds."""
        began, router, chance = (
            (self.clock.steady, self.clock.decoding),
            self.router,
            random.Random(self._seed),
        )
        waiting = [self._generation(traffic, chance) for _ in range(requests)]
        tokens = sum(each.max_tokens for each in waiting)

        async def main():
            while waiting or router.busy:
                while waiting and len(router.requests) < traffic.clients:
                    router.submit(waiting.pop())
                await router.run_round()

        asyncio.run(main())
        return Speed(tokens / (self.clock.steady - began[0]), tokens / (self.clock.decoding - began[1]))

    def stats(self):
        report = RouterReport("router", 0, 0, self.router.recorder.counts, details=self.router.describe())
        self._cluster.receive(report, self.clock.now)
        return json.loads(json.dumps(cluster_json(self._cluster, self.clock.now), allow_nan=False))

    def _add(self, options, proposer):
        handle = link(self.router.target, options, proposer, in_worker=proposer.info.runs_model)
        self.router.set_handles([*self.router.handles, handle])
        return self

    def _generation(self, traffic, chance):
        number, name = (sent := next(self._sent)), f"request-{sent}"
        prompt, answer = (round(size * chance.uniform(0.5, 1.5)) for size in (traffic.prompt, traffic.answer))
        self._rates[name] = min(0.98, traffic.rate * chance.uniform(0.9, 1.1))
        text = [number % 90, *[number // 90 % 90] * prompt]  # No two prompts share a block.
        return replace(generation(text, answer, traffic.depth, traffic.method), id=name)
