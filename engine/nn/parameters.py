"""Finds the tensors that hold a model's weights, in whatever format they have been loaded."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass

import torch

from engine.nn.lora import LoraTable

_HOLDERS = "engine.nn.", "engine.cpu.", "engine.cuda."  # Only objects of these packages hold weights.


def parameters(part: object) -> list[torch.Tensor]:
    """Returns the tensors in a part of a model, in an order that depends only on the part's structure."""
    return list(_walk(part, set()))


def _walk(part: object, seen: set[int]) -> Iterator[torch.Tensor]:
    if id(part) in seen or isinstance(part, LoraTable):
        return
    seen.add(id(part))
    members: Sequence[object] = ()
    if isinstance(part, torch.Tensor):
        yield part
    elif isinstance(part, list | tuple):
        members = part
    elif type(part).__module__.startswith(_HOLDERS):
        names = [each.name for each in fields(part)] if is_dataclass(part) else list(vars(part))
        members = [getattr(part, name) for name in names]
    for member in members:
        yield from _walk(member, seen)


def distinct(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The indices of the tensors that are no view of another one, as an expert's is of its layer's stack."""
    kept = [index for index, tensor in enumerate(tensors) if tensor.is_mkldnn]  # These have no address.
    addressed = [index for index, tensor in enumerate(tensors) if tensor.numel() and not tensor.is_mkldnn]
    covered = 0  # the end of the contiguous tensors that have been kept
    for index in sorted(addressed, key=lambda index: (tensors[index].data_ptr(), -tensors[index].nbytes)):
        if (tensor := tensors[index]).data_ptr() >= covered:
            kept.append(index)
            covered = tensor.data_ptr() + tensor.nbytes * tensor.is_contiguous()
    return sorted(kept)
