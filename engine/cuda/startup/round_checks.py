"""Checks the kernels between a resident round's passes against their torch definitions."""

from collections.abc import Iterable
from dataclasses import astuple

import torch

from engine.cache.batch import UniformRows
from engine.cache.kv_cache import KVCache
from engine.cuda.batch_layout import BatchLayout
from engine.cuda.rounds.branch_moves import move_branches
from engine.cuda.rounds.tree_walk import TritonTreeWalk
from engine.cuda.rounds.uniform_inputs import TritonUniformInputs, UniformInputs
from engine.cuda.startup.comparison import CheckFailed, KernelFault, normal
from engine.device.memory import to_device
from engine.sampling.tree_walk import TreeWalk
from engine.tree_shape import TreeShape

_SHAPE = TreeShape((-1, -1, 0, 1, 3), (0, 1, 0, 0, 0))


def check_round_kernels(cache: KVCache) -> None:
    """The cache must have two blocks. The first request accepts a second branch, across their border."""
    device, rows = cache.device, UniformRows(1, _SHAPE.parents, num_logits=1 + len(_SHAPE))
    lengths, max_lengths = to_device([30, 5], device), to_device([99, 6], device)
    tables, layout = to_device([[1, 0], [0, 0]], device, torch.int32), BatchLayout(2 * len(rows), 16, 256, 2)
    ours, expected = (
        kind(rows, layout, 2, device)(lengths, tables) for kind in (TritonUniformInputs, UniformInputs)
    )
    _expect_equal(astuple(ours), astuple(expected))

    trees, picks = to_device([[3, 1, 2, 3, 4, 5]] * 2, device), to_device([[2, 3, 4, 7, 5, 6]] * 2, device)
    scores = to_device([[0] * 6, [float("nan")] * 6], device, torch.float32)
    walked, defined = (
        kind(_SHAPE, device)(picks, scores, trees, lengths, max_lengths, tables)
        for kind in (TritonTreeWalk, TreeWalk)
    )
    _expect_equal(walked, defined)

    assert defined.moves is not None
    tensors = [stored for stored, _ in cache.movable]
    for stored in tensors:
        stored[:] = normal(*stored.shape[1:], dtype=stored.dtype, device=device)
    before = [stored.clone() for stored in tensors]
    cache.move_slots(*defined.moves.flatten(1))
    moved = [stored.clone() for stored in tensors]
    for stored, own in zip(tensors, before, strict=True):
        stored[:] = own
    move_branches(cache, defined.moves)
    _expect_equal(tensors, moved)


def _expect_equal(ours: Iterable[torch.Tensor | None], expected: Iterable[torch.Tensor | None]) -> None:
    for index, (own, theirs) in enumerate(zip(ours, expected, strict=True)):
        if own is None or theirs is None or not torch.equal(own, theirs):
            raise CheckFailed(KernelFault.WRONG, f"result {index} differs")
