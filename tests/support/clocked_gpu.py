"""The real router, target and drafter, with resident rounds, on a simulated clock and with a GPU's costs.

The costs follow those that an H200 had for models shaped like Llama-3.1-8B and Llama-3.2-1B in int8.
"""

import asyncio
import json
import random
import sys
import time
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from engine.controller.proposer_handle import HandleOptions
from engine.cuda.batch_layout import bucket
from engine.model.spec import Runtime
from engine.native.benchmark import dense_shape
from engine.native.target import NativeTarget
from engine.rounds.router import Router
from engine.sampling.sampler import Sampler
from proposers.drafting.drafter import Drafter
from tests.benchmarks.simulation import device
from tests.support.engine import InProcess, generation, link
from tests.support.scripted import Clock

VOCAB = 2048
RUNTIME = Runtime(kv_cache_tokens=300_000, max_num_seqs=1024, max_num_batched_tokens=8192)


class Costs(NamedTuple):
    ms_by_rows: dict[int, float]
    ms_per_cached_token: float


TARGET = Costs({1: 4.25, 32: 4.6, 64: 4.9, 128: 5.6, 192: 7, 256: 7.3, 384: 11.5, 512: 13, 8192: 200}, 39e-6)
DRAFT = Costs({1: 0.8, 32: 0.95, 128: 1.5, 256: 2.0, 384: 2.9, 512: 3.2, 8192: 54}, 12e-6)


class _ClockedDecoder(device.SimulatedDecoder):
    def __init__(self, folder, accuracy, costs, clock):
        folder.mkdir()
        (folder / "simulation.json").write_text(json.dumps([0, 0, accuracy]))
        super().__init__(
            replace(dense_shape(1, 64, 64, 2, 1, VOCAB), name=str(folder), max_model_len=8192), RUNTIME
        )
        self._costs, self._clock = costs, clock

    def forward(self, spans, guessed=None):
        self._launch(sum(span.start for span in spans), 1e-4 + 4e-6 * len(spans))
        return super().forward(spans, guessed)

    def uniform_pass(self, rows, requests, table_width):
        forward = super().uniform_pass(rows, requests, table_width)

        def launch(tokens, lengths, tables):
            self._launch(int(lengths.sum()), 5e-4)
            return forward(tokens, lengths, tables)

        return launch

    def start_fetch(self, tensors):
        ready, arrays = device._Queue.busy_until, Sampler.start_fetch(self, tensors)

        def wait():
            self._clock.now = max(self._clock.now, ready)
            return arrays()

        return wait

    def _launch(self, cached_tokens, host_seconds):
        self._cached_tokens = cached_tokens
        self._clock.now += host_seconds

    def _queue(self, rows, states):
        by_rows, per_token = self._costs
        ms = np.interp(bucket(rows) or rows, list(by_rows), list(by_rows.values()))
        self._seconds = (ms + per_token * self._cached_tokens) / 1e3
        return super()._queue(rows, states)


class _Target(InProcess):
    def __init__(self, decoder, clock):
        self.rank = NativeTarget(decoder, RUNTIME)
        super().__init__(clock, open_resident=self.rank.open_resident)
        self.info = self.rank.reset()

    def verify(self, step):
        return self.rank.step(step)


def use_simulated_clock(monkeypatch):
    """Makes every part of the engine read one simulated clock, and returns that."""
    clock, real = Clock(), time.perf_counter
    for name, module in list(sys.modules.items()):
        if name.startswith(("time", "engine.", "proposers.")) and vars(module).get("perf_counter") is real:
            monkeypatch.setattr(module, "perf_counter", clock)
    monkeypatch.setattr(device._Queue, "busy_until", 0.0)
    return clock


class ClockedServer:
    """A target with a colocated draft, whose first guess is right with this `accuracy`."""

    def __init__(self, folder, accuracy, clock):
        folder.mkdir()
        target = _Target(_ClockedDecoder(folder / "target", 1.0, TARGET, clock), clock)
        drafter = Drafter(_ClockedDecoder(folder / "draft", accuracy, DRAFT, clock), RUNTIME)
        handle = link(target, HandleOptions("draft", "draft_model"), drafter)
        tokenizer = Tokenizer(WordLevel({f"w{n}": n for n in range(VOCAB)}, "w0"))
        self.router, self._clock, self._salts = (
            Router(target, [handle], tokenizer, clock=clock),
            clock,
            count(),
        )

    def throughput(self, clients, requests, depth):
        """Tokens/s, prefill included, of clients that each send their next request when one has ended."""
        chance, router, began = random.Random(clients), self.router, self._clock()
        lengths = [chance.randint(128, 384) for _ in range(requests)]
        unsent = iter(lengths)

        def send():
            if length := next(unsent, None):
                prompt, salt = chance.choices(range(VOCAB), k=512), str(next(self._salts))
                router.submit(generation(prompt, length, depth, temperature=0.7, seed=1, cache_salt=salt))

        async def serve():
            idle_clients = [None] * clients
            router.deliver = lambda news: idle_clients.extend(None for _, item in news if item.ending)
            while idle_clients or router.busy:
                while idle_clients:
                    idle_clients.pop()
                    send()
                if router.busy:
                    await router.run_round()

        asyncio.run(serve())
        return sum(lengths) / (self._clock() - began)
