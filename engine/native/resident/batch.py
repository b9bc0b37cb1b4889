"""One model's state for a fixed set of requests, in tensors whose addresses a CUDA graph can keep."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from engine.cache.block_pool import BlockPool
from engine.cache.block_table import BLOCK_TOKENS, BlockTable, blocks_for
from engine.device.memory import to_device
from engine.messages import Sampling
from engine.nn.decoder import Decoder
from engine.sampling.batch import DEPTH, MASK, PATH, POSITION, SLOT, SamplingBatch
from engine.sampling.lease import SlotLease
from engine.sampling.tables import COUNTS, PLAIN_SLOT
from engine.tree_shape import path_to

# On a GPU a batch is padded to one of these sizes, so that few sets of buffers are needed.
_PADDED_SIZES = (
    1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256,
)  # fmt: skip
MOST_REQUESTS = _PADDED_SIZES[-1]
_MOST_KEPT = 48

T = TypeVar("T")


class Member(Protocol):
    """A request as the target's scheduler or a drafter holds it."""

    tokens: list[int]  # the model's input, one token for each KV slot
    prompt_length: int
    sampling: Sampling
    table: BlockTable
    lease: SlotLease

    @property
    def text(self) -> list[int]:
        """The request's tokens, which may be the same list as `tokens`."""


def padded_size(decoder: Decoder, requests: int) -> int:
    return (
        next(size for size in _PADDED_SIZES if size >= requests) if decoder.sampler.asynchronous else requests
    )


class RecentlyUsed(dict[Hashable, Any]):
    """Keeps the tensors and graphs of the batch sizes and shapes that were last used."""

    def take(self, key: Hashable, make: Callable[[], T]) -> T:
        self[key] = kept = self.pop(key, None) or make()
        while len(self) > _MOST_KEPT:
            del self[next(iter(self))]
        return kept


class ResidentBatch:
    """Holds each request's length, last tokens, block table and sampler slot on the device.

    While a batch is open, the device is ahead of the members' `tokens`, until `append` has been called for
    every round. Padding requests write to one spare block, and never grow. A member that leaves becomes one.
    """

    def __init__(
        self, decoder: Decoder, size: int, window: int, depth: int, slots: int, skipped: int = 0
    ) -> None:
        """A round runs each request's last `window` tokens, and a tree of `depth` in this many `slots`.

        The model's input lacks the first `skipped` tokens of the text.
        """
        self.decoder, self.size, self.window, self.skipped = decoder, size, window, skipped
        self.sampling = decoder.sampler.tables(decoder.spec.vocab_size)
        self.members: dict[int, Member] = {}  # by row
        self._depth, self._has_run = depth, False
        self.needs = 0  # the steps of sampling that any member needs
        # Two rounds may be under way, and the second one writes a whole tree.
        self._ahead, self._keys_ahead = 2 * (depth + 1) + slots, 4 * (depth + 1)
        self._limit = min(decoder.spec.max_model_len, decoder.cache.blocks * BLOCK_TOKENS) - self._ahead
        device, width = decoder.device, blocks_for(max(0, self._limit) + self._ahead + window)
        self.lengths = torch.zeros(size, dtype=torch.long, device=device)
        self.last = torch.zeros(size, window, dtype=torch.long, device=device)
        self.tables = torch.zeros(size, width, dtype=torch.int32, device=device)
        self.slots = torch.zeros(size, dtype=torch.int32, device=device)
        self._offsets = torch.arange(window, device=device)
        self._spare = BlockTable()

    def open(self, members: Sequence[Member], pool: BlockPool) -> bool:
        """Loads the members, whose KV must be final up to the window. Returns False if they do not fit."""
        self.members, self._pool, padding = dict(enumerate(members)), pool, self.size - len(members)
        self._has_run = False
        fits = all(self.window <= len(each.tokens) <= each.table.computed + self.window for each in members)
        if not (fits and pool.grow(self._spare, 1) and self._grow() is not None):
            for member in members:
                pool.shrink(member.table, len(member.tokens))
            self._release()
            return False
        device, used = self.decoder.device, max(len(each.table.blocks) for each in members)
        tables = np.full((self.size, min(used + 1, self.tables.shape[1])), self._spare.blocks[0], np.int32)
        for own, each in zip(tables, members, strict=False):
            own[: len(each.table.blocks)] = each.table.blocks[: len(own)]
        self.tables[:, : tables.shape[1]] = to_device(tables, device, torch.int32)
        self.lengths[:] = to_device([len(each.tokens) for each in members] + [self.window] * padding, device)
        last = [each.tokens[-self.window :] for each in members] + [[0] * self.window] * padding
        self.last[:] = to_device(last, device)
        self.decoder.cache.flush()
        self._prepare_sampling()
        self.slots[:] = to_device([each.lease.slot for each in members] + [0] * padding, device, torch.int32)
        self.needs = int(np.bitwise_or.reduce([each.lease.needs for each in members]))
        return True

    def reserve(self) -> bool:
        """Gives the members blocks and noise keys for two more rounds. Returns False if there is no room."""
        if (new := self._grow()) is None:
            return False
        if new:
            rows, columns, blocks = to_device(new, self.decoder.device).T
            self.tables[rows, columns] = blocks.int()
            self.decoder.cache.flush()
        self._prepare_sampling()
        return True

    def advance(self, tokens: torch.Tensor, counts: torch.Tensor) -> None:
        """Runs on the device: commits the first `counts` of each request's `tokens`."""
        if self.needs & COUNTS:
            self.decoder.sampler.commit(self.sampling, self.slots, tokens, counts)
        torch.gather(torch.cat([self.last, tokens], 1), 1, counts.unsqueeze(1) + self._offsets, out=self.last)
        self.lengths += counts

    def append(self, tokens: Sequence[Sequence[int]], counted: bool = True) -> None:
        """Gives the host a round's tokens. They are `counted` if the device has advanced by them."""
        self._has_run = True
        for row, member in self.members.items():
            member.tokens += tokens[row]
            if (text := member.text) is not member.tokens:
                text += tokens[row]
            if counted:
                member.lease.mark_counted(len(text))

    def remove(self, rows: Sequence[int]) -> torch.Tensor:
        """Hands these members back, even if a round is under way. Returns the rows as a tensor."""
        for row in rows:
            self._hand_back(self.members.pop(row))
        index = to_device(rows, self.decoder.device)
        self.tables.index_fill_(0, index, self._spare.blocks[0])
        self.lengths.index_fill_(0, index, self.window)
        self.slots.index_fill_(0, index, PLAIN_SLOT)
        return index

    def close(self) -> None:
        for member in self.members.values():
            self._hand_back(member)
        self._release()

    @property
    def graph_key(self) -> Hashable:
        """A graph of this batch must be captured again when this changes."""
        return self.needs, self.sampling.generation

    def _hand_back(self, member: Member) -> None:
        self._advance_table(member)
        self._pool.shrink(member.table, len(member.tokens))

    def _advance_table(self, member: Member) -> None:
        """The KV of the tokens in the window may not be final, and the last round began up to a tree ago."""
        table, length = member.table, len(member.tokens)
        computed = max(table.computed, length - self.window)
        self._pool.advance(table, member.tokens, computed, length - 2 - self._depth if self._has_run else -1)

    def _release(self) -> None:
        self._pool.release(self._spare)
        self.members = {}

    def _grow(self) -> list[tuple[int, int, int]] | None:
        """Returns the row, column and block of each new entry of the block tables, or None if one lacks."""
        new = []
        for row, member in self.members.items():
            length, blocks = len(member.tokens), member.table.blocks
            if length > self._limit:
                return None
            if length + self._ahead > (held := len(blocks)) * BLOCK_TOKENS:
                self._advance_table(member)  # This frees what sliding and recurrent layers have left behind.
                if not self._pool.grow(member.table, length + self._ahead):
                    return None
                new += [(row, column, blocks[column]) for column in range(held, len(blocks))]
        return new

    def _prepare_sampling(self) -> None:
        prepare, ahead = self.sampling.prepare, self._keys_ahead
        for each in self.members.values():
            prepare(each.lease, each.sampling, each.text, each.prompt_length, ahead)
        if self.sampling.staged_blocks or self.sampling.staged_tokens:
            self.decoder.sampler.flush(self.sampling)


class NodeSampler:
    """Samples the token that follows each of some nodes of one shape, for every request of a batch."""

    def __init__(self, batch: ResidentBatch, parents: Sequence[int], nodes: Sequence[int]) -> None:
        self._batch, device = batch, batch.decoder.device
        paths = [path_to(node, parents) for node in nodes]
        deepest = max(map(len, paths))
        depths = to_device(list(map(len, paths)), device)
        self._offsets_from_end = depths + batch.skipped
        self._paths = to_device([path + [0] * (deepest - len(path)) for path in paths], device)
        self._records = torch.zeros(batch.size, len(nodes), PATH + deepest, dtype=torch.int32, device=device)
        self._records[:, :, MASK], self._records[:, :, DEPTH] = -1, depths
        self._slots, self._positions = self._records[:, :, SLOT], self._records[:, :, POSITION]
        self._lengths, self._flat_records = batch.lengths[:, None], self._records.flatten(0, 1)

    def open(self) -> None:
        self._slots[:] = self._batch.slots[:, None]

    def __call__(self, logits: torch.Tensor, tokens: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
        """Runs on the device. `tokens` are the trees'. Returns [requests, nodes * count] picks and scores."""
        batch = self._batch
        shard, vocab = batch.decoder.shard, batch.decoder.spec.vocab_size
        if shard.size > 1 and logits.shape[1] < vocab:
            if count == 1 and not batch.needs:  # Greedy ranks exchange only their best tokens.
                return tuple([each.view(batch.size, -1) for each in shard.best_column(logits, vocab)])
            logits = shard.gather_columns(logits, vocab)
        torch.add(self._lengths, self._offsets_from_end, out=self._positions)
        if batch.needs & COUNTS and self._paths.numel():
            self._records[:, :, PATH:] = tokens[:, self._paths]
        rows = SamplingBatch(self._flat_records, needs=batch.needs)
        picks, scores = batch.decoder.sampler.sample(logits, batch.sampling, rows, count)
        return picks.view(batch.size, -1), scores.view(batch.size, -1)
