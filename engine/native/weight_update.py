"""Replaces a target's weights in place, so that the kernels' descriptions and the CUDA graphs stay valid."""

from collections.abc import Iterable, Iterator

import torch

from engine.errors import ConfigError
from engine.nn.parameters import distinct, parameters
from engine.nn.weights import Layer, WeightLoader, Weights


class WeightUpdater:
    """Lays out new weights while the old ones serve, and copies them over those once all are known to fit.

    The device holds only one more layer at a time.
    """

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        ends = [weights.embedding, weights.head, weights.norm, weights.positions]
        self._parts = [parameters(part) for part in (ends, *weights.layers)]
        self._distinct = list(map(distinct, self._parts))
        self.tensors = [part[i] for part, own in zip(self._parts, self._distinct, strict=True) for i in own]

    @torch.inference_mode()
    def prepare(self, loader: WeightLoader, compares: bool, keeps: bool) -> tuple[list[torch.Tensor], bool]:
        """Returns the `values` on the host, if it `keeps` them, and whether a comparison found a change."""
        kept, differs = [], False
        for old, new in zip(self.tensors, self.values(loader, keeps), strict=True):
            differs = differs or (compares and not _same_bits(old, new))
            if keeps:
                kept.append(new.cpu())
        return kept, differs

    def values(self, loader: WeightLoader, keeps: bool = False) -> Iterator[torch.Tensor]:
        """Yields a new value for each of `tensors`. Raises ConfigError if the new weights do not fit.

        Unless the caller `keeps` them, a value is valid only until the next is asked for.
        """
        for old, own, (what, part) in zip(self._parts, self._distinct, self._build(loader), strict=True):
            new = parameters(part)
            if [(t.shape, t.dtype) for t in new] != [(t.shape, t.dtype) for t in old]:
                raise ConfigError(
                    f"In {loader.spec.name!r}, {what} has other tensors than the served model has, or is "
                    "quantised in another way."
                )
            yield from (new[index] for index in own)
            if not keeps:
                loader.format.recycle()

    @torch.inference_mode()
    def commit(self, values: Iterable[torch.Tensor]) -> None:
        """No pass may be under way."""
        for tensor, new in zip(self.tensors, values, strict=True):
            tensor.copy_(new)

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
