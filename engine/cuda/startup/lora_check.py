"""Checks the LoRA kernels at a layer's shape, with random adapters in a copy of the layer's table."""

import copy

import torch

from engine.cache.block_table import BLOCK_TOKENS, NO_ADAPTER
from engine.cuda.matmul.lora import add_lora
from engine.cuda.startup.comparison import PROBE_ROWS, expect_close, expect_same, normal, repeated
from engine.device.memory import to_device
from engine.nn.linear import LinearLayer


def check_lora(layer: LinearLayer) -> None:
    assert layer.lora
    table = copy.copy(layer.lora)
    dtype, device, (_, matrices, rank, inputs) = table.a.dtype, table.a.device, table.a.shape
    table.a = normal(2, matrices, rank, inputs, dtype=dtype, device=device) / inputs**0.5
    table.b = normal(2, *table.b.shape[1:], dtype=dtype, device=device) / rank**0.5
    table.ranks, block_slots = (
        to_device(own, device, torch.int32) for own in ([rank] * 2, [0, NO_ADAPTER, 1])
    )
    x, y = (normal(PROBE_ROWS, size, dtype=dtype, device=device) for size in (layer.inputs, layer.outputs))
    blocks = to_device([row % 3 for row in range(PROBE_ROWS)], device, torch.int32)

    def adapted(rows: int) -> torch.Tensor:
        result = repeated(y, rows)
        add_lora(table, repeated(x, rows), result, repeated(blocks * BLOCK_TOKENS, rows), block_slots)
        return result

    ours, expected = adapted(PROBE_ROWS), y.clone()
    table.add(x, expected, block_slots[blocks])
    expect_close(ours, expected, dtype)
    for rows in (1, 40):
        expect_same(adapted(rows), repeated(ours, rows))
