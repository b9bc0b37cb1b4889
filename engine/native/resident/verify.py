"""The target's half of a resident round: the pass, sampling, the walk down each tree, and the KV moves."""

from collections.abc import Sequence

import torch

from engine.cache.batch import UniformRows
from engine.cache.block_pool import BlockPool
from engine.cache.kv_cache import slot_mapping
from engine.device.memory import to_device
from engine.native.resident.batch import Member, NodeSampler, RecentlyUsed, ResidentBatch
from engine.nn.decoder import Decoder
from engine.tree import ROOT
from engine.tree_shape import TreeShape, path_to


class VerifyProgram:
    """Verifies a batch's trees and commits their tokens. It is kept and opened again for other requests.

    A row of `outcome` has the request's number of new tokens, then `depth + 1` tokens of which that many
    count, then 1 if their scores were finite, and then the tokens of its tree.
    """

    def __init__(self, decoder: Decoder, size: int, shape: TreeShape) -> None:
        self.batch = ResidentBatch(decoder, size, 1, shape.depth, len(shape))
        self.shape, self.graphs = shape, RecentlyUsed()
        device, nodes, depth = decoder.device, range(len(shape)), shape.depth
        self.outcome = torch.zeros(size, depth + 3 + len(shape), dtype=torch.long, device=device)
        self.nodes = self.outcome[:, depth + 3 :]
        self._depth_limits, self._max_lengths = torch.zeros(2, size, dtype=torch.long, device=device)
        rows = UniformRows(1, shape.parents, num_logits=1 + len(shape))
        self._forward = decoder.uniform_pass(rows, size, self.batch.tables.shape[1])
        self._sample = NodeSampler(self.batch, shape.parents, [ROOT, *nodes])
        # Row 0 of a request is its root, and row `1 + i` is node `i`. Paths are padded with their last entry.
        paths = [[0, *[1 + each for each in path_to(node, shape.parents)]] for node in (ROOT, *nodes)]
        self._row_paths = to_device([path + path[-1:] * (depth + 1 - len(path)) for path in paths], device)
        self._node_paths = self._row_paths[1:, 1:] - 1
        self._parent_rows = to_device([1 + parent for parent in shape.parents], device)
        self._depths, self._rows = to_device(shape.depths, device), to_device([1 + n for n in nodes], device)
        self._places = torch.arange(depth, device=device)

    def open(
        self, members: Sequence[Member], pool: BlockPool, depths: Sequence[int], max_lengths: Sequence[int]
    ) -> bool:
        """A request accepts no node below its entry of `depths`, and no token past its `max_lengths`."""
        if fits := self.batch.open(members, pool):
            padding, device = [0] * (self.batch.size - len(members)), self.batch.decoder.device
            self._depth_limits[:] = to_device([*depths, *padding], device)
            self._max_lengths[:] = to_device([*max_lengths, *padding], device)
            self._sample.open()
        return fits

    def verify(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs on the device, with the trees in `nodes`. Returns the new tokens and their counts."""
        batch, nodes, depth = self.batch, self.nodes, self.shape.depth
        logits = self._forward(torch.cat([batch.last, nodes], 1), batch.lengths, batch.tables)
        picks, scores = self._sample(logits, nodes, 1)
        room = (self._max_lengths - batch.lengths).clamp_min_(0)
        allowed = self._depths <= torch.minimum(self._depth_limits, room - 1)[:, None]
        right = (picks.index_select(1, self._parent_rows) == nodes) & allowed
        # Siblings have different tokens, so the nodes whose whole paths are right form one branch.
        accepted = right[:, self._node_paths].all(2)
        rows = self._row_paths[(accepted * self._rows).amax(1)]
        tokens, count = picks.gather(1, rows), accepted.count_nonzero(1)
        if not self.shape.is_chain:
            self._move_into_place(torch.where(self._places < count[:, None], rows[:, 1:] - 1, self._places))
        counts = torch.minimum(count + 1, room)
        self.outcome[:, 0], self.outcome[:, 1 : depth + 2] = counts, tokens
        self.outcome[:, depth + 2] = scores.gather(1, rows).isfinite().all(1)
        batch.advance(tokens, counts)
        return tokens, counts

    def _move_into_place(self, nodes: torch.Tensor) -> None:
        """Moves the KV of `nodes`, [requests, depth], to just after the committed text."""
        batch = self.batch
        own = batch.lengths[:, None] + torch.cat([nodes, self._places.expand_as(nodes)], 1)
        slots = slot_mapping(batch.tables, own)
        batch.decoder.cache.move_slots(*(part.flatten() for part in slots.chunk(2, 1)))
