"""A GPU that computes nothing and takes a set time.

Only what a GPU would run is replaced: the layers, and the sampling kernel. The host still lays out
each pass, makes the noise's keys, queues passes without waiting, and waits when it wants a result.
"""

import json
import math
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from engine.cache.batch import wanted_rows
from engine.cache.block_pool import blocks_for
from engine.cuda.batch_layout import BatchLayout, bucket
from engine.device.memory import tokens_on_device
from engine.device.parallel import Shard
from engine.sampling.sampler import Sampler

CPU = torch.device("cpu")
CLAIMED = 0.75  # a draft's confidence in its first guess, however often that is right
_SPIN_SECONDS = 0.0002  # CUDA spins for the whole wait, but here the other processes need the core
_RUNNER_UP = 0.8 * math.log((1 - CLAIMED) / 7 / CLAIMED)


def _scramble(numbers):
    numbers = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    numbers = (numbers ^ numbers >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    return (numbers >> np.uint64(24)).astype(np.int64)


class SimulatedDecoder(Sampler):
    """The next token is a hash of the last and its position. Only a draft's first guess can be it."""

    def __init__(self, spec, runtime, shard=None):
        settings = json.loads(Path(spec.name, "simulation.json").read_text())
        self._seconds, self._row_seconds, self._accuracy = settings
        self.spec, self.device, self.shard, self.sampler, self.asynchronous = spec, CPU, Shard(), self, True
        self.cache = SimpleNamespace(
            blocks=blocks_for(runtime.kv_cache_tokens), recurrent=None, move=lambda moves: None
        )
        self._busy_until = 0.0

    def forward(self, spans, guessed=None):
        tokens = tokens_on_device([token for span in spans for token in span.tokens], CPU, guessed).numpy()
        rows = len(tokens)
        positions = BatchLayout(bucket(rows) or rows, 4).pack(spans)[:rows]
        self._busy_until = (
            max(self._busy_until, time.perf_counter()) + self._seconds + self._row_seconds * rows
        )
        states = _scramble(tokens << 20 | positions)[wanted_rows(spans)]
        return torch.from_numpy(states)[:, None].expand(-1, self.spec.vocab_size)

    def _best(self, logits, rules, count):
        states = logits.numpy()[:, :1]
        wrong = (states >> 20) % 10_000 >= 10_000 * self._accuracy
        tokens = (states % 2**20 + wrong + np.arange(count)) % self.spec.vocab_size
        scores = np.full(tokens.shape, _RUNNER_UP, np.float32)
        scores[:, 0] = 0
        return torch.from_numpy(tokens), torch.from_numpy(scores)

    def start_fetch(self, tensors):
        ready, arrays = self._busy_until, super().start_fetch(tensors)

        def wait():
            time.sleep(max(0.0, ready - time.perf_counter() - _SPIN_SECONDS))
            while time.perf_counter() < ready:
                pass
            return arrays()

        return wait
