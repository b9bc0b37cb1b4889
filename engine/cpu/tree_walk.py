"""The walk down each request's tree, in one call to the CPU kernels."""

import torch

from engine.cpu.library import CpuKernels
from engine.sampling.tree_walk import AcceptedBranches, TreeWalk
from engine.tree_shape import TreeShape


class CpuTreeWalk(TreeWalk):
    def __init__(self, shape: TreeShape, kernels: CpuKernels) -> None:
        super().__init__(shape, torch.device("cpu"))
        self._kernels, self._depth, self._is_chain = kernels, shape.depth, shape.is_chain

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
        (requests, width), depth, empty = tables.shape, self._depth, picks.new_empty
        result = empty(requests, depth + 1), empty(requests), empty(requests), empty(2, requests, depth)
        tensors = picks, scores, trees, self._parent_rows, lengths, max_lengths, tables, *result
        sizes = requests, len(self.shape), depth, trees.stride(0), width
        fields = [*[tensor.data_ptr() for tensor in tensors], *sizes]
        self._kernels.lib.walk_trees(self._kernels.ffi.new("TreeBatch *", fields))
        return AcceptedBranches(*result[:3], None if self._is_chain else result[3])
