"""The LoRA weights of one linear layer, for every adapter that has a slot on the device."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F

from engine.device.memory import Arena, to_device
from engine.loader.lora import Factors
from engine.nn.weight_slice import WeightSlice

_LEAST_RANK, _INPUT_MULTIPLE = 16, 32  # The kernels' tiles divide these.


class LoraShard(NamedTuple):
    """One adapter's weights for one layer and rank of the target, laid out as one slot of a `LoraTable`."""

    a: torch.Tensor
    b: torch.Tensor
    rank: int


class LoraTable:
    """Holds each slot's factors, at addresses that never change. What an adapter lacks is 0.

    A fused layer joins several matrices, such as the queries', keys' and values', and each has its own A.
    The layer's outputs are cut into panels, none of which spans two matrices.

    `a` is [slots, matrices, rank, inputs], and `b` is [slots, panels, rank, panel width]. A row of `panels`
    has a panel's first output, its number of outputs, and the index of its matrix.
    """

    def __init__(
        self,
        pieces: Sequence[WeightSlice],
        slots: int,
        max_rank: int,
        panel_width: int,
        dtype: torch.dtype,
        device: torch.device,
        arena: Arena,
    ) -> None:
        self.shapes = {piece.key: piece.shape[-2:] for piece in pieces}  # of the whole matrices, by name
        self._pieces, panels, first = pieces, [], 0
        for key, alike in groupby(pieces, lambda piece: piece.key):
            end, matrix = first + sum(piece.size[0] for piece in alike), list(self.shapes).index(key)
            panels += [(at, min(panel_width, end - at), matrix) for at in range(first, end, panel_width)]
            first = end
        # This is the place of each output among all the panels' columns.
        self._columns = torch.cat(
            [torch.arange(count) + index * panel_width for index, (_, count, _) in enumerate(panels)]
        )
        self.inputs, rank = pieces[0].size[1], max(_LEAST_RANK, 1 << (max_rank - 1).bit_length())
        self.a, self.b = (
            arena.zeros(shape, dtype)
            if device.type == "cpu"
            else torch.zeros(shape, dtype=dtype, device=device)
            for shape in (
                (slots, len(self.shapes), rank, self.inputs + -self.inputs % _INPUT_MULTIPLE),
                (slots, len(panels), rank, panel_width),
            )
        )
        self.panels, self.ranks = (to_device(each, device, torch.int32) for each in (panels, [0] * slots))

    def shard(self, factors: Mapping[str, Factors]) -> LoraShard | None:
        """Cuts this layer's part out of an adapter, on the host. Returns None if the adapter has none."""
        own = {key: tuple(map(torch.tensor, factors[key])) for key in self.shapes if key in factors}
        if not own:
            return None
        a, (panels, rank, width) = torch.zeros(self.a.shape[1:], dtype=self.a.dtype), self.b.shape[1:]
        for index, key in enumerate(self.shapes):
            if key in own:
                a[index, : len(own[key][0]), : self.inputs] = own[key][0][:, self._pieces[0].inputs]
        parts = [
            own[piece.key][1][piece.outputs] if piece.key in own else torch.zeros(piece.size[0], 0)
            for piece in self._pieces
        ]
        b = torch.zeros(panels * width, rank)
        b[self._columns] = torch.cat([F.pad(part, (0, rank - part.shape[1])) for part in parts])
        b = b.view(panels, width, rank).transpose(1, 2).to(self.b.dtype).contiguous()
        return LoraShard(a, b, max(len(first) for first, _ in own.values()))

    def load(self, slot: int, shard: LoraShard | None) -> None:
        self.ranks[slot : slot + 1].fill_(shard.rank if shard else 0)
        if shard:
            self.a[slot], self.b[slot] = shard.a, shard.b

    def add(self, x: torch.Tensor, y: torch.Tensor, slots: torch.Tensor) -> None:
        """The definition: adds to each row of the layer's result `y` the term of the adapter in its slot."""
        for slot in set(slots.tolist()) & set(self.ranks.nonzero().flatten().tolist()):
            rows, a = slots == slot, self.a[slot, :, :, : self.inputs].float()
            hidden = torch.einsum("ri,mki->rmk", x[rows].float(), a)[:, self.panels[:, 2]]
            terms = torch.einsum("rpk,pkc->rpc", hidden, self.b[slot].float()).flatten(1)
            y[rows] = (y[rows] + terms[:, self._columns.to(y.device)]).to(y.dtype)
