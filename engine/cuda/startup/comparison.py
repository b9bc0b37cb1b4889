"""Compares a kernel's results with torch's, and with its own results in other batches."""

from enum import IntEnum

import torch

PROBE_ROWS = 13  # A batch repeats this many rows, so that each row lands in many places of a tile.
_ERRORS = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}  # relative to the whole result


class KernelFault(IntEnum):
    OTHER_BITS = 1
    WRONG = 2
    CANNOT_RUN = 3


class CheckFailed(Exception):
    def __init__(self, failure: KernelFault, detail: str) -> None:
        super().__init__(detail)
        self.failure = failure


def normal(*shape: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Random numbers that depend on their shape alone, and that leave torch's own generator alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def repeated(probe: torch.Tensor, rows: int) -> torch.Tensor:
    return probe[torch.arange(rows, device=probe.device) % len(probe)]


def expect_close(ours: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> None:
    error, size = (float(each.norm()) for each in (ours.float() - expected.float(), expected.float()))
    if not error <= _ERRORS[dtype] * size:
        raise CheckFailed(KernelFault.WRONG, f"the error is {error:.3g} in a result of size {size:.3g}")


def expect_same(ours: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(ours, expected):
        raise CheckFailed(
            KernelFault.OTHER_BITS, f"{int((ours != expected).sum())} of {ours.numel()} numbers differ"
        )
