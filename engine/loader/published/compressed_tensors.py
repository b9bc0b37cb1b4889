"""compressed-tensors' `pack-quantized` layout: [outputs, inputs / 8] words of signed numbers plus eight."""

import torch

from engine.loader.published.stored import StoredMatrix
from engine.quant.matrix import QuantMatrix


def read(stored: StoredMatrix) -> QuantMatrix:
    if stored.find("weight_g_idx") is not None:
        raise stored.fault("has its groups in the order of the activations, which only vLLM runs")
    levels, scales = stored.nibbles("weight_packed", 1), stored["weight_scale"]
    if stored.find("weight_zero_point") is None:
        return stored.int4(levels, scales, torch.full(scales.shape, 8))
    return stored.int4(levels, scales, stored.nibbles("weight_zero_point", 0)[: len(levels)])
