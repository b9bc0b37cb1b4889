"""A GPU that computes nothing and takes a set time.

Only what a GPU would run is replaced: the layers, and the sampler's kernels. The host still lays out
each pass, keeps the sampler's tables, queues passes without waiting, and waits when it wants a result.
"""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from engine.cache.batch import wanted_rows
from engine.cache.block_pool import BlockPool
from engine.cache.block_table import blocks_for
from engine.cpu.library import load_kernels
from engine.cpu.tree_walk import CpuTreeWalk
from engine.cuda.batch_layout import BatchLayout, bucket
from engine.device.memory import tokens_on_device
from engine.device.parallel import Shard
from engine.nn.weights import Weights
from engine.sampling.sampler import Sampler
from engine.sampling.tables import SamplingTables

CPU = torch.device("cpu")
CLAIMED = 0.75  # a draft's confidence in its first guess, however often that is right
_SPIN_SECONDS = 0.0002  # CUDA spins for the whole wait, but here the other processes need the core
# When a real draft's first choice is wrong, its second to eighth are right this often (docs/performance.md).
_RUNNERS_UP = np.array([11, 4, 2, 1, 1, 0.5, 0.5]) / 26
_SCORES = (0.8 * np.log(np.append(CLAIMED, (1 - CLAIMED) * _RUNNERS_UP) / CLAIMED)).astype(np.float32)


def _nothing(*_):
    pass


def _scramble(numbers):
    numbers = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    numbers = (numbers ^ numbers >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    return (numbers >> np.uint64(24)).astype(np.int64)


class _Queue:
    """The models of one process take turns on its device."""

    busy_until = 0.0
    graph_launched = None  # when the graph that is being replayed was launched


class _SimulatedTables(SamplingTables):
    def write_blocks(self, indices, words):
        pass

    def write_state(self, row, marked, tokens, words):
        pass

    def reserve(self, slots, state_rows):
        self.state = self.state[:, :0]  # The rows are counted, but take no memory.
        super().reserve(slots, state_rows)


class SimulatedDecoder(Sampler):
    """The next token is a hash of the last and its position. A draft finds it at some rank, or not at all."""

    tables_type, has_uniform_passes, kernel_faults = _SimulatedTables, True, ()

    def __init__(self, spec, runtime, shard=None, source=None):
        super().__init__(CPU)
        settings = json.loads(Path(spec.name, "simulation.json").read_text())
        self._seconds, self._row_seconds, accuracy = settings
        self._rank_bounds = 10_000 * np.cumsum([accuracy, *(1 - accuracy) * _RUNNERS_UP])
        self.spec, self.device, self.shard, self.sampler, self.asynchronous = spec, CPU, Shard(), self, True
        self.weights = Weights(embedding=None, layers=[], norm=None, head=None)
        load_kernels("float32")  # for the walk down the trees
        blocks = blocks_for(runtime.kv_cache_tokens)
        self.cache = SimpleNamespace(blocks=blocks, window_pages=blocks, recurrent=None, states=None)
        self.cache.move = self.cache.flush = _nothing
        self.cache.empty_pool = lambda: BlockPool(blocks, runtime.enable_prefix_caching)

    def forward(self, spans, guessed=None):
        tokens = tokens_on_device([token for span in spans for token in span.tokens], CPU, guessed).numpy()
        rows = len(tokens)
        positions = BatchLayout(bucket(rows) or rows, 4).pack(spans)[:rows]
        return self._queue(rows, _scramble(tokens << 20 | positions)[wanted_rows(spans)])

    def uniform_pass(self, rows, requests, table_width):
        offsets = np.array(rows.positions())

        def forward(tokens, lengths, tables):
            states = _scramble(tokens.numpy() << 20 | lengths.numpy()[:, None] + offsets)
            return self._queue(states.size, states[:, -rows.num_logits :].flatten())

        return forward

    def tree_walk(self, shape):
        return CpuTreeWalk(shape, load_kernels("float32"))

    def move_branches(self, moves):
        pass

    def restore_graphs(self):
        pass

    def replayable(self, work):
        """A graph's passes follow each other from its launch. The host does the small kernels meanwhile."""

        def replay():
            _Queue.graph_launched = time.perf_counter()
            work()
            _Queue.graph_launched = None

        return replay

    def _queue(self, rows, states):
        began = max(_Queue.busy_until, _Queue.graph_launched or time.perf_counter())
        _Queue.busy_until = began + self._seconds + self._row_seconds * rows
        return torch.from_numpy(states)[:, None].expand(-1, self.spec.vocab_size)

    def commit(self, tables, slots, tokens, counts):
        pass

    def sample(self, logits, tables, batch, count):
        states = logits.numpy()[:, :1]
        rank, own = self._rank_bounds.searchsorted((states >> 20) % 10_000, "right"), np.arange(count)
        tokens = (states % 2**20 + np.where(own == rank, 0, 1 + own)) % self.spec.vocab_size
        return torch.from_numpy(tokens), torch.from_numpy(_SCORES[None, :count].repeat(len(states), 0))

    def timed(self, work):
        began = max(_Queue.busy_until, time.perf_counter())
        work()
        seconds = _Queue.busy_until - began
        return lambda: seconds

    def start_fetch(self, tensors):
        ready, arrays = _Queue.busy_until, super().start_fetch(tensors)

        def wait():
            time.sleep(max(0.0, ready - time.perf_counter() - _SPIN_SECONDS))
            while time.perf_counter() < ready:
                pass
            return arrays()

        return wait
