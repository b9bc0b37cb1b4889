"""Joins a colocated drafter's passes and the target's into one round, which a GPU runs without the host."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from engine.cache.kv_cache import slot_mapping
from engine.device.memory import to_device
from engine.native.resident.draft import DraftProgram
from engine.native.resident.verify import VerifyProgram


def fused_round(target: VerifyProgram, draft: DraftProgram, rows: NDArray[np.intp]) -> Callable[[], object]:
    """Returns a function that queues one round. The draft's request `i` is in the target's `rows[i]`."""
    device = target.batch.decoder.device
    # The target's rows take their trees from the draft's rows, and the draft's take their verdicts back.
    trees, verdicts = np.zeros(target.batch.size, np.int64), np.zeros((2, draft.batch.size), np.int64)
    trees[rows] = np.arange(len(rows))
    verdicts[0, : len(rows)], verdicts[1, : len(rows)] = rows, 1

    def make() -> tuple[torch.Tensor, torch.Tensor, Callable[[], object]]:
        to_target, to_draft = to_device(trees, device), to_device(verdicts, device)
        states = _window_states(target, draft, to_draft[0])

        def work() -> None:
            target.nodes[:] = draft.passes.run(states()).index_select(0, to_target)
            tokens, counts = (each.index_select(0, to_draft[0]) for each in target.verify())
            draft.advance(tokens, counts * to_draft[1])

        return to_target, to_draft, target.batch.decoder.replayable(work)

    # The graph lives with the draft's program, so that it is freed with a draft that is swapped out.
    key = target, target.batch.graph_key, draft.batch.graph_key
    to_target, to_draft, replay = draft.graphs.take(key, make)
    to_target[:], to_draft[:] = to_device(trees, device), to_device(verdicts, device)
    return replay


def _window_states(
    target: VerifyProgram, draft: DraftProgram, rows: torch.Tensor
) -> Callable[[], torch.Tensor | None]:
    """Returns a function that reads a head's input from the target's cache, on the device."""
    cache, batch = target.batch.decoder.cache.states, draft.batch
    if not draft.model.aux_layers:
        return lambda: None
    assert cache
    columns, offsets = cache.columns(draft.model.aux_layers), to_device(range(-batch.window, 0), rows.device)

    def read() -> torch.Tensor:
        slots = slot_mapping(target.batch.tables.index_select(0, rows), batch.lengths[:, None] + offsets)
        return cache.gather(slots.flatten(), columns).view(*slots.shape, -1).to(batch.decoder.dtype)

    return read
