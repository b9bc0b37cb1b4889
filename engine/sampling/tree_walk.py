"""Finds the accepted branch of every tree of one shape, on the device and with no wait for it."""

from typing import NamedTuple

import torch

from engine.cache.kv_cache import slot_mapping
from engine.device.memory import to_device
from engine.tree import ROOT
from engine.tree_shape import TreeShape, path_to


class AcceptedBranches(NamedTuple):
    tokens: torch.Tensor  # [requests, depth + 1]: the accepted tokens, the bonus token, and then its copies
    counts: torch.Tensor  # [requests]: how many of those tokens count
    finite: torch.Tensor  # [requests]: 1 if the scores of those tokens are finite
    # [2, requests, depth]: the cache slots from and to which KV must move. A pair may be one slot twice.
    moves: torch.Tensor | None


class TreeWalk:
    """The definition in torch. The CPU and the GPU each have a kernel for it."""

    def __init__(self, shape: TreeShape, device: torch.device) -> None:
        self.shape, nodes, depth = shape, range(len(shape)), shape.depth
        # Row 0 of a request is its root, and row `1 + i` is node `i`. Paths are padded with their last entry.
        paths = [[0, *[1 + each for each in path_to(node, shape.parents)]] for node in (ROOT, *nodes)]
        self._row_paths = to_device([path + path[-1:] * (depth + 1 - len(path)) for path in paths], device)
        self._node_paths = self._row_paths[1:, 1:] - 1
        self._parent_rows = to_device([1 + parent for parent in shape.parents], device)
        self._depths, self._rows = to_device(shape.depths, device), to_device([1 + n for n in nodes], device)
        self._places = torch.arange(depth, device=device)

    def __call__(
        self,
        picks: torch.Tensor,
        scores: torch.Tensor,
        trees: torch.Tensor,
        lengths: torch.Tensor,
        max_lengths: torch.Tensor,
        tables: torch.Tensor,
    ) -> AcceptedBranches:
        """`picks` and `scores` are the target's at the root and at each node, [requests, 1 + nodes].

        A row of `trees` has the greatest depth that the request may accept, and then its nodes' tokens.
        """
        room = (max_lengths - lengths).clamp_min_(0)
        allowed = self._depths <= torch.minimum(trees[:, 0], room - 1)[:, None]
        right = (picks.index_select(1, self._parent_rows) == trees[:, 1:]) & allowed
        # Siblings have different tokens, so the nodes whose whole paths are right form one branch.
        accepted = right[:, self._node_paths].all(2)
        rows = self._row_paths[(accepted * self._rows).amax(1)]
        count, moves = (rows[:, 1:] != rows[:, :-1]).count_nonzero(1), None
        if not self.shape.is_chain:
            nodes = torch.where(self._places < count[:, None], rows[:, 1:] - 1, self._places)
            own = lengths[:, None] + torch.cat([nodes, self._places.expand_as(nodes)], 1)
            moves = torch.stack(slot_mapping(tables, own).chunk(2, 1))
        finite = scores.gather(1, rows).isfinite().all(1).long()
        return AcceptedBranches(picks.gather(1, rows), torch.minimum(count + 1, room), finite, moves)
