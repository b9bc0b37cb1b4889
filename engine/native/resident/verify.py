"""The target's half of a resident round: the pass, sampling, the walk down each tree, and the KV moves."""

from collections.abc import Sequence
from functools import partial

import torch

from engine.cache.batch import UniformRows
from engine.cache.block_pool import BlockPool
from engine.device.memory import to_device
from engine.lookahead import lookahead_of
from engine.native.resident.batch import Member, NodeSampler, RecentlyUsed, ResidentBatch
from engine.native.resident.tree_lookup import TreeLookup
from engine.nn.decoder import Decoder
from engine.tree import ROOT
from engine.tree_shape import TreeShape


class VerifyProgram:
    """Verifies a batch's trees and commits their tokens. It is kept and opened again for other requests.

    A row of `outcome` has the request's number of new tokens, then `depth + 1` tokens of which that many
    count, and then 1 if their scores were finite. The rest is its row of `trees`: the greatest depth that it
    may accept, and then its `nodes`.
    """

    def __init__(self, decoder: Decoder, size: int, shape: TreeShape) -> None:
        self.batch = ResidentBatch(decoder, size, 1, shape.depth, len(shape))
        self.shape, self._graphs, self._lookups, width = (
            shape,
            RecentlyUsed(),
            RecentlyUsed(),
            shape.depth + 3,
        )
        self.outcome = torch.zeros(size, width + 1 + len(shape), dtype=torch.long, device=decoder.device)
        self._verdicts, self.trees = self.outcome[:, :width], self.outcome[:, width:]
        self.nodes = self.trees[:, 1:]
        self._max_lengths = torch.zeros(size, dtype=torch.long, device=decoder.device)
        rows = UniformRows(1, shape.parents, num_logits=1 + len(shape))
        self._forward = decoder.uniform_pass(rows, size, self.batch.tables.shape[1])
        self._sample = NodeSampler(self.batch, shape.parents, [ROOT, *range(len(shape))])
        self._walk = decoder.tree_walk(shape)

    def open(
        self, members: Sequence[Member], pool: BlockPool, depths: Sequence[int], max_lengths: Sequence[int]
    ) -> bool:
        """A request accepts no node below its entry of `depths`, and no token past its `max_lengths`."""
        if fits := self.batch.open(members, pool):
            padding, device = [0] * (self.batch.size - len(members)), self.batch.decoder.device
            self.trees[:, 0] = to_device([*depths, *padding], device)
            self._max_lengths[:] = to_device([*max_lengths, *padding], device)
            self._sample.open()
        return fits

    def remove(self, rows: Sequence[int]) -> None:
        self._max_lengths.index_fill_(0, self.batch.remove(rows), 0)

    def launch(self, rows: torch.Tensor, guesses: int) -> None:
        """Queues `verify` for these rows of `trees`, or with `guesses` for these rows of a `TreeLookup`."""
        batch, lookup = (
            self.batch,
            self._lookups.take(guesses, partial(self._lookup, guesses)) if guesses else None,
        )
        (lookup.rows if lookup else self.trees).copy_(rows)

        def work() -> None:
            if lookup:
                lookup(self._verdicts, self.trees)
            self.verify()

        self._graphs.take((lookup, batch.graph_key), lambda: batch.decoder.replayable(work))()

    def verify(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs on the device, with the trees in `nodes`. Returns the new tokens and their counts."""
        batch, nodes = self.batch, self.nodes
        logits = self._forward(torch.cat([batch.last, nodes], 1), batch.lengths, batch.tables)
        picks, scores = self._sample(logits, nodes, 1)
        tokens, counts, finite, moves = self._walk(
            picks, scores, self.trees, batch.lengths, self._max_lengths, batch.tables
        )
        if moves is not None:
            batch.decoder.move_branches(moves)
        self._verdicts.copy_(torch.cat([counts.unsqueeze(1), tokens, finite.unsqueeze(1)], 1))
        batch.advance(tokens, counts)
        return tokens, counts

    def _lookup(self, guesses: int) -> TreeLookup:
        return TreeLookup(lookahead_of(self.shape, guesses), self.batch.size, self.batch.decoder.device)
