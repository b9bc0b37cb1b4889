import pytest
import torch
import torch.nn.functional as F

from engine.kernels.library import load_kernels
from engine.model import loading
from engine.model.decoder import Decoder
from engine.model.formats import PackedFormat
from engine.model.fused import FusedDecoder
from engine.model.linear import OneDnnLinear, PackedLinear
from engine.model.memory import Arena
from engine.model.spec import Runtime
from tests.engine.model.test_decoder import assert_matches_stock


@pytest.mark.parametrize("weights", ["float32", "bfloat16", "float16", "int8"])
@pytest.mark.parametrize(("outputs", "inputs"), [(5, 8), (50, 136), (400, 1032)])
def test_the_kernel_equals_torch_and_ignores_the_batch(weights, outputs, inputs):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(131, inputs)
    weight = weight if weights == "int8" else weight.to(getattr(torch, weights))
    x = x.bfloat16().float() if weights == "bfloat16" else x  # as some processors round it
    kernels = load_kernels(weights, "float32" if weights == "int8" else weights)
    layer = PackedLinear(weight, bias, kernels, Arena())
    whole = layer(x)
    tolerance = (0.05 if weights == "int8" else 2e-5) * inputs**0.5
    torch.testing.assert_close(whole, F.linear(x, weight.float(), bias), atol=tolerance, rtol=0)
    for rows in [*range(1, 15), 48, 49, 97]:
        assert torch.equal(layer(x[:rows]), whole[:rows])


@pytest.mark.parametrize("inputs", [7, 12, 16, 20])
def test_a_width_that_the_kernel_cannot_take_is_left_to_torch(inputs):
    torch.manual_seed(0)
    weight, x = torch.randn(64, inputs), torch.randn(3, inputs)
    layer = PackedFormat(load_kernels("int8", "float32"), torch.float32).convert(weight, None)
    torch.testing.assert_close(layer(x), F.linear(x, weight), atol=0.2, rtol=0)


def test_int8_sums_do_not_overflow():
    layer = PackedLinear(torch.ones(16, 8192), None, load_kernels("int8", "float32"), Arena())
    torch.testing.assert_close(layer(torch.ones(1, 8192)), torch.full((1, 16), 8192.0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("int8", [False, True])
def test_the_vector_widths_of_other_processors(tiny, monkeypatch, lanes, int8):
    flags = (f"-DLANES={lanes}", "-O1")
    monkeypatch.setattr(loading, "load_kernels", lambda weights, cache: load_kernels(weights, cache, flags))
    decoder = assert_matches_stock(
        tiny(), Runtime(dtype="bfloat16", quantization="int8" if int8 else None), 0.12
    )
    assert type(decoder) is FusedDecoder


def test_without_a_compiler_torch_takes_over(tiny, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(loading, "load_kernels", load_kernels.__wrapped__)
    assert type(assert_matches_stock(tiny(), Runtime(quantization="int8"))) is Decoder


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_the_private_onednn_operators_still_work():
    dtype = torch.bfloat16 if OneDnnLinear.available() else torch.float32
    weight, bias, x = (torch.randn(*shape).to(dtype) for shape in [(24, 32), (24,), (3, 32)])
    torch.testing.assert_close(OneDnnLinear(weight, bias)(x), F.linear(x, weight, bias), atol=0.1, rtol=0.02)
