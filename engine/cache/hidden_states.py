"""Caches the target's hidden states by KV slot, for the heads that draft from them.

The hidden states share the KV cache's blocks. They are therefore present after a prefix cache hit and are
recomputed after a preemption, and a head can ask for any committed token's states at any time.
"""

from collections.abc import Mapping, Sequence

import torch

from engine.device.memory import to_device, zeros
from engine.messages import HiddenStates


class HiddenStateCache:
    def __init__(
        self, aux_layers: Sequence[int], slots: int, width: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        assert list(aux_layers) == sorted(set(aux_layers))
        self.aux_layers = tuple(aux_layers)
        self.rows = zeros((slots, len(aux_layers), width), dtype, device)

    def write(self, slots: torch.Tensor, aux_states: Sequence[torch.Tensor]) -> None:
        self.rows[slots] = torch.stack(list(aux_states), dim=1).to(self.rows)

    def read(self, slots: Mapping[str, Sequence[int]], aux_layers: Sequence[int]) -> HiddenStates:
        """Copies the states to the host, for a head in another process."""
        rows, lengths = self._rows_at(slots, aux_layers), {name: len(own) for name, own in slots.items()}
        return HiddenStates(
            lengths, str(rows.dtype).removeprefix("torch."), rows.cpu().view(torch.uint8).numpy()
        )

    def read_on_device(
        self, slots: Mapping[str, Sequence[int]], aux_layers: Sequence[int]
    ) -> dict[str, torch.Tensor]:
        """Each request's hidden states, as [rows, aux layers * width]."""
        rows = self._rows_at(slots, aux_layers)
        return dict(zip(slots, rows.split(list(map(len, slots.values()))), strict=True)) if slots else {}

    def columns(self, aux_layers: Sequence[int]) -> torch.Tensor:
        return to_device([self.aux_layers.index(aux_layer) for aux_layer in aux_layers], self.rows.device)

    def gather(self, slots: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        """Runs on the device: returns [slots, columns * width]."""
        return self.rows[slots[:, None], columns].flatten(1)

    def _rows_at(self, slots: Mapping[str, Sequence[int]], aux_layers: Sequence[int]) -> torch.Tensor:
        index = to_device([slot for own in slots.values() for slot in own], self.rows.device)
        return self.gather(index, self.columns(aux_layers))


def unpack(states: HiddenStates, device: torch.device, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Each request's hidden states, as [rows, aux layers * width]."""
    if not states.lengths:
        return {}
    rows = torch.tensor(states.data).view(getattr(torch, states.dtype)).to(device, dtype)
    return dict(zip(states.lengths, rows.split(list(states.lengths.values())), strict=True))
