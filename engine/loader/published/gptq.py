"""GPTQ's layout: [inputs / 8, outputs] words. Its first version stores each zero point less one."""

import torch

from engine.loader.published.stored import StoredMatrix
from engine.quant.matrix import QuantMatrix


def read(stored: StoredMatrix) -> QuantMatrix:
    scales, groups = stored["scales"].T, stored.find("g_idx")
    if groups is not None and len(groups) and not torch.equal(groups, groups.sort().values):
        raise stored.fault("has its groups in the order of the activations, which only vLLM runs")
    zeros = stored.nibbles("qzeros", 1).T + stored.method.zero_offset
    return stored.int4(stored.nibbles("qweight", 0).T, scales, zeros)
