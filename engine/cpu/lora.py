"""Describes LoRA tables to the CPU kernels, and runs them for layers outside a fused pass."""

from typing import Any

import torch

from engine.cpu.library import CpuKernels
from engine.nn.lora import LoraTable

PANEL_WIDTH = 32  # `LORA_PANEL` of the kernels


def lora_fields(table: LoraTable) -> dict[str, Any]:
    """The fields of the kernels' `Lora`."""
    tensors = {"a": table.a, "b": table.b, "panels": table.panels, "ranks": table.ranks}
    sizes = dict(zip(("matrices", "max_rank", "inputs"), table.a.shape[1:], strict=True))
    return (
        {name: each.data_ptr() for name, each in tensors.items()} | sizes | {"panel_count": len(table.panels)}
    )


def add_lora(
    kernels: CpuKernels, table: LoraTable, x: torch.Tensor, y: torch.Tensor, slots: torch.Tensor
) -> None:
    """`LoraTable.add` for float32 rows."""
    assert x.dtype == y.dtype == torch.float32 and y.stride(1) == 1
    x, (_, matrices, rank, inputs), ffi = x.contiguous(), table.a.shape, kernels.ffi
    scratch = slots.contiguous(), torch.empty(len(x), inputs), torch.empty(len(x), matrices * rank)
    lora, batch = (
        ffi.new("Lora *", lora_fields(table)),
        ffi.new("LoraRows *", [t.data_ptr() for t in scratch]),
    )
    rows, threads = (x.data_ptr(), *x.shape), torch.get_num_threads()
    kernels.lib.add_lora(lora, batch, *rows, y.data_ptr(), y.stride(0), threads)
