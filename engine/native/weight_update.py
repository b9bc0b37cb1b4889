"""Replaces a target's weights in place, so that the kernels' descriptions and the CUDA graphs stay valid."""

from collections.abc import Iterator

import torch

from engine.errors import ConfigError
from engine.host import heap
from engine.nn.parameters import distinct, parameters
from engine.nn.weights import Layer, WeightLoader, Weights


class WeightUpdater:
    """Builds new weights on the host while the old ones serve, and copies them over those once all fit.

    The device holds only one more layer at a time.
    """

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        ends = [weights.embedding, weights.head, weights.norm, weights.positions]
        self._parts = [parameters(part) for part in (ends, *weights.layers)]
        self._distinct = list(map(distinct, self._parts))
        self.tensors = [part[i] for part, own in zip(self._parts, self._distinct, strict=True) for i in own]

    @torch.inference_mode()
    def prepare(self, loader: WeightLoader, compares: bool = True) -> tuple[list[torch.Tensor], bool]:
        """Returns a new value for each of `tensors`, and whether any differs, if it `compares` them.

        Raises ConfigError if the new weights do not fit.
        """
        prepared, differs, name = [], False, loader.spec.name
        for old, own, (what, part) in zip(self._parts, self._distinct, self._build(loader), strict=True):
            new = parameters(part)
            if [(t.shape, t.dtype) for t in new] != [(t.shape, t.dtype) for t in old]:
                raise ConfigError(
                    f"In {name!r}, {what} has other tensors than the served model has, or is quantised in "
                    "another way."
                )
            differs = differs or (compares and not all(_same_bits(old[i], new[i]) for i in own))
            prepared += [new[i].cpu() for i in own]
        return prepared, differs

    @torch.inference_mode()
    def commit(self, prepared: list[torch.Tensor]) -> None:
        """No pass may be under way. It empties `prepared`."""
        for tensor, new in zip(self.tensors, prepared, strict=True):
            tensor.copy_(new)
        prepared.clear()
        heap.trim()

    def _build(self, loader: WeightLoader) -> Iterator[tuple[str, object]]:
        weights = self._weights
        yield (
            "the embedding or the head",
            [*loader.ends(like=weights), loader.norm("model.norm"), loader.positions()],
        )
        for index, old in enumerate(weights.layers):
            new = loader.layer(f"model.layers.{index}", index)
            if _scales(new) != _scales(old):  # These numbers are built into the kernels' calls.
                raise ConfigError(f"In {loader.spec.name!r}, layer {index} has another layer_scalar.")
            yield f"layer {index}", new


def _scales(layer: Layer) -> list[float]:
    return [sublayer.scale for sublayer in layer]


def _same_bits(old: torch.Tensor, new: torch.Tensor) -> bool:
    return torch.equal(old.to_dense(), new.to_dense())  # oneDNN's packed weights cannot be compared as such.
