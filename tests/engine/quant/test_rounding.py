"""The `gguf` package's reading of the blocks is the reference."""

import gguf
import pytest
import torch

from engine.quant.matrix import BLOCK_TYPES, Q4_0, Q4_K, Q6_K, Q8_0
from engine.quant.quantize import quantize, quantize_to

# The relative squared error of llama.cpp's own rounding, on normally distributed numbers.
PEER_ERRORS = {"Q8_0": 2.86e-5, "Q4_0": 7.41e-3, "Q4_K": 5.11e-3, "Q5_K": 1.31e-3, "Q6_K": 3.15e-4}


def error(weight, type):
    return float(
        (quantize_to(weight, type).expand(torch.float32) - weight).square().sum() / weight.square().sum()
    )


@pytest.mark.parametrize("name", PEER_ERRORS)
def test_the_error_is_as_small_as_llama_cpps(name):
    weight = 0.02 * torch.randn(600, 512, generator=torch.Generator().manual_seed(0))
    assert error(weight, BLOCK_TYPES[name]) < 1.03 * PEER_ERRORS[name]


@pytest.mark.parametrize("name", PEER_ERRORS)
def test_rows_that_are_flat_or_lopsided_survive(name):
    type, ramp = BLOCK_TYPES[name], torch.linspace(1, 2, 256)
    for row in (torch.ones(256), -torch.ones(256), ramp, -ramp, torch.eye(256)[7], 1e3 * ramp.mul(99).sin()):
        assert error(row[None], type) < 0.01
    for tiny in (0.0, 1e-12, 1e-38):
        assert quantize_to(tiny * ramp[None], type).expand(torch.float32).abs().max() < 1e-6


def test_the_search_beats_plain_rounding():
    weight, kind = (
        torch.randn(8, 96, generator=torch.Generator().manual_seed(0)),
        gguf.GGMLQuantizationType.Q4_0,
    )
    plain = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert error(weight, Q4_0) < 0.95 * (plain - weight).square().sum() / weight.square().sum()


def test_the_type_suits_the_width():
    def types(*how):
        results = [quantize(torch.ones(2, n).bfloat16(), *how) for n in (512, 96, 48)]
        return [None if torch.is_tensor(each) else each.type for each in results]

    assert types("int8") == [Q8_0, Q8_0, None]
    assert types("int4") == [Q4_K, Q4_0, None]
    assert types("int4", True) == [Q6_K, Q8_0, None]


@pytest.mark.parametrize("name", PEER_ERRORS)
def test_no_rows_give_no_blocks(name):
    """A vocabulary that fills a whole number of reads ends with an empty one."""
    assert quantize_to(torch.zeros(0, 256), BLOCK_TYPES[name]).shape == (0, 256)
