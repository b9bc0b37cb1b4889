"""The walk down each request's tree, as one kernel with a program for each request."""

import torch
import triton
import triton.language as tl

from engine.cache.block_table import BLOCK_TOKENS
from engine.cuda.launch import await_inputs, launch
from engine.sampling.tree_walk import AcceptedBranches, TreeWalk
from engine.tree_shape import MOST_NODES

_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)


@triton.jit
def _cache_slot(table: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return tl.load(table + slot // _BLOCK_TOKENS).to(tl.int64) * _BLOCK_TOKENS + slot % _BLOCK_TOKENS


# No shape of tree needs a compilation of its own.
@triton.jit(do_not_specialize=["trees", "tree_stride", "max_lengths", "width", "nodes", "depth"])
def _walk(
    picks: tl.tensor,
    scores: tl.tensor,
    trees: tl.tensor,
    tree_stride: tl.tensor,
    parent_rows: tl.tensor,
    lengths: tl.tensor,
    max_lengths: tl.tensor,
    tables: tl.tensor,
    width: tl.tensor,
    tokens: tl.tensor,
    counts: tl.tensor,
    finite: tl.tensor,
    moves: tl.tensor,
    nodes: tl.tensor,
    depth: tl.tensor,
    NODES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Row 0 of a request is its root, and row `1 + i` is node `i`."""
    request, node = tl.program_id(0), tl.arange(0, NODES)
    await_inputs(PDL)
    tree, table = trees + request * tree_stride, tables + request * width
    guesses = tl.load(tree + 1 + node, node < nodes, other=0)
    above = tl.load(parent_rows + node, node < nodes, other=-1)
    length = tl.load(lengths + request)
    room = tl.maximum(tl.load(max_lengths + request) - length, 0)
    deepest = tl.minimum(tl.load(tree), room - 1)
    row, count, sound = tl.zeros([], tl.int32), tl.zeros([], tl.int64), tl.full([], 1, tl.int64)
    for place in range(depth + 1):  # Once a pick has no child, every later turn finds the same.
        pick = tl.load(picks + request * (nodes + 1) + row)
        sound &= (tl.abs(tl.load(scores + request * (nodes + 1) + row)) < float("inf")).to(tl.int64)
        tl.store(tokens + request * (depth + 1) + place, pick)
        child = tl.max(tl.where((above == row) & (guesses == pick), node + 1, 0))
        child = tl.where(place < deepest, child, 0)
        row, count = tl.where(child > 0, child, row), count + (child > 0).to(tl.int64)
        if place < depth:
            move = moves + request * depth + place
            tl.store(move, _cache_slot(table, length + tl.where(child > 0, child - 1, place)))
            tl.store(move + tl.num_programs(0) * depth, _cache_slot(table, length + place))
    tl.store(counts + request, tl.minimum(count + 1, room))
    tl.store(finite + request, sound)


class TritonTreeWalk(TreeWalk):
    def __call__(
        self,
        picks: torch.Tensor,
        scores: torch.Tensor,
        trees: torch.Tensor,
        lengths: torch.Tensor,
        max_lengths: torch.Tensor,
        tables: torch.Tensor,
    ) -> AcceptedBranches:
        assert picks.is_contiguous() and scores.is_contiguous() and trees.stride(1) == 1
        (requests, width), shape, empty = tables.shape, self.shape, picks.new_empty
        tokens, moves = empty(requests, shape.depth + 1), empty(2, requests, shape.depth)
        counts, finite = empty(requests), empty(requests)
        launch(
            _walk, (requests,), picks, scores, trees, trees.stride(0), self._parent_rows, lengths,
            max_lengths, tables, width, tokens, counts, finite, moves, len(shape), shape.depth,
            MOST_NODES + 1, num_warps=1,
        )  # fmt: skip
        return AcceptedBranches(tokens, counts, finite, None if shape.is_chain else moves)
