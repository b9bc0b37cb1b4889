import pytest
import torch
import torch.nn.functional as F

from engine.cpu import kernel_check
from engine.cpu.decoder import FusedDecoder
from engine.cpu.library import load_kernels
from engine.cpu.packed_linear import PackedFormat, PackedLinear
from engine.model.spec import Runtime
from engine.native import loading
from engine.nn.decoder import Decoder
from engine.nn.linear import OneDnnLinear
from engine.quant.matrix import (
    BLOCK_TYPES,
    FP8,
    INT4_TYPES,
    MXFP4,
    PUBLISHED_TYPES,
    Q4_K,
    Q6_K,
    Q8_0,
    QuantMatrix,
)
from engine.quant.random_blocks import random_blocks
from tests.engine.nn.test_decoder import assert_matches_stock

# A processor runs the portable code for vectors that are wider than its own.
PROCESSORS = {
    "this one": (),
    "portable": ("-DLANES=4", "-O1"),
    "AVX2": ("-DLANES=8", "-DNO_VNNI", "-O1"),
    "AVX2 with VNNI": ("-DLANES=8", "-O1"),
    "AVX-512": ("-DLANES=16", "-DNO_VNNI", "-O1"),
}


def packed(numbers="float32", flags=(), quantization=None):
    return PackedFormat(load_kernels(numbers, flags), getattr(torch, numbers), quantization)


def rounded_inputs(rows, inputs, kind):
    """Inputs that every processor rounds to themselves."""
    groups = rows * inputs // 32
    if kind != Q8_0:
        values = torch.randint(-127, 128, (groups, 32)).index_fill(1, torch.tensor([9]), 127)
        return (values * 2.0 ** -torch.randint(5, 9, (groups, 1))).view(rows, inputs)
    words = torch.randint(-63, 64, (groups, 8, 4))
    words[:, :2, :2] = torch.tensor([[127, 0], [0, -127]])
    words = words.take_along_dim(torch.rand(groups, 8, 1).argsort(1), 1)
    return (words * torch.rand(groups, 1, 1) / 50).view(rows, inputs)


def assert_ignores_the_batch(layer, x):
    whole = layer(x)
    for rows in [*range(1, 18), 48, 49, 97]:
        assert torch.equal(layer(x[:rows]), whole[:rows])
        assert torch.equal(layer(x[-rows:]), whole[-rows:])


@pytest.mark.parametrize("numbers", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("outputs", "inputs"), [(5, 8), (50, 136), (400, 1032)])
def test_the_kernel_equals_torch_and_ignores_the_batch(numbers, outputs, inputs):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(131, inputs)
    weight = weight.to(getattr(torch, numbers))
    x = x.bfloat16().float() if numbers == "bfloat16" else x  # as some processors round it
    layer = packed(numbers).convert(weight, bias)
    assert isinstance(layer, PackedLinear)
    torch.testing.assert_close(layer(x), F.linear(x, weight.float(), bias), atol=2e-5 * inputs**0.5, rtol=0)
    assert_ignores_the_batch(layer, x)
    assert torch.equal(layer.table()[torch.arange(outputs).flip(0)], weight.float().flip(0))


@pytest.mark.parametrize("flags", PROCESSORS.values(), ids=PROCESSORS)
@pytest.mark.parametrize("kind", BLOCK_TYPES.values(), ids=BLOCK_TYPES)
def test_blocks_give_the_product_of_their_numbers_and_the_rounded_inputs(kind, flags):
    torch.manual_seed(0)
    weight, bias, x = random_blocks(kind, 330, 768, 0), torch.randn(330), rounded_inputs(131, 768, kind)
    layer, plain = packed("bfloat16", flags).convert(weight, bias), weight.expand(torch.float32)
    assert layer.nbytes == weight.data.nbytes
    torch.testing.assert_close(layer(x), F.linear(x, plain, bias), atol=3e-4, rtol=0)
    assert_ignores_the_batch(layer, x)
    tokens = torch.tensor([0, 329, 17, 17, 64])
    torch.testing.assert_close(layer.table()[tokens], plain[tokens], atol=1e-6, rtol=0)


@pytest.mark.parametrize("flags", PROCESSORS.values(), ids=PROCESSORS)
@pytest.mark.parametrize(
    "kind", [each for each in BLOCK_TYPES.values() if each != FP8], ids=lambda each: each.name
)
@pytest.mark.parametrize("byte", [0x7F, 0x80, 0xFF])
def test_the_largest_products_do_not_overflow(kind, flags, byte):
    data = torch.full((3, 256 // kind.size, kind.nbytes), byte, dtype=torch.uint8)
    if kind == MXFP4:
        data[..., 0] = 0x70
    elif kind in PUBLISHED_TYPES:
        data[..., -4:] = torch.tensor([1, 0, 0x80, 0x3C], dtype=torch.uint8)
    else:
        data[..., {"Q6_K": [208, 209], "Q4_K": [0, 1, 2, 3], "Q5_K": [0, 1, 2, 3]}.get(kind.name, [0, 1])] = (
            0x03
        )
    # Without VNNI, 8-bit weights take pairs of inputs that reach 127 together.
    pairs = torch.tensor([[127.0, 0], [0, 127]] if kind == Q8_0 else [[127.0, 127]])
    weight, x = QuantMatrix(kind, data, 256), torch.cat([pairs, -pairs]).repeat(1, 128)
    found = packed("bfloat16", flags).convert(weight, None)(x)
    torch.testing.assert_close(found, F.linear(x, weight.expand(torch.float32)), rtol=1e-5, atol=0)


@pytest.mark.parametrize("flags", PROCESSORS.values(), ids=PROCESSORS)
@pytest.mark.parametrize("beside", [[], [Q4_K]], ids=["alone", "beside 4 bits"])
def test_large_neighbours_do_not_overflow_with_the_largest_8_bit_weights(flags, beside):
    torch.manual_seed(0)
    weight = random_blocks(Q8_0, 32, 256, 0)
    weight.data[..., :2], weight.data[..., 2:] = 0x20, 0x7F
    x = (1 + torch.rand(40, 256) / 50) * torch.linspace(-2, 2, 40)[:, None]
    x[::2, 4::32], x[::2, 5::32] = 2 * x[::2, 4::32], 2 * x[::2, 5::32]
    layer = packed("bfloat16", flags)._stack([weight, *(random_blocks(k, 32, 256, 0) for k in beside)], None)
    torch.testing.assert_close(layer(x)[:, :32], F.linear(x, weight.expand(torch.float32)), rtol=0.04, atol=0)


@pytest.mark.parametrize("flags", PROCESSORS.values(), ids=PROCESSORS)
@pytest.mark.parametrize("power", [1, 3], ids=["normal", "with outliers"])
def test_8_bit_weights_get_inputs_as_fine_as_a_byte_allows(flags, power):
    torch.manual_seed(0)
    weight, x = random_blocks(Q8_0, 64, 256, 0), torch.randn(200, 8, 32) ** power
    scales, plain = x.abs().amax(-1, keepdim=True) / 127, weight.expand(torch.float32)
    exact, usual = (F.linear(each.flatten(1), plain) for each in (x, (x / scales).round() * scales))
    found = packed("bfloat16", flags).convert(weight, None)(x.flatten(1))
    assert (found - exact).norm() < 1.07 * (usual - exact).norm()


@pytest.mark.parametrize("own", [slice(0, 384), slice(384, 768), slice(250, 262), slice(40, 700)])
@pytest.mark.parametrize("kind", [Q8_0, Q6_K, FP8, INT4_TYPES[128]])
def test_a_ranks_inputs_may_end_inside_a_block(kind, own):
    torch.manual_seed(0)
    weight, x = random_blocks(kind, 40, 768, 0), torch.randint(0, 2, (5, 768)) * 2.0 - 1
    x[:, 1::2] = -x[:, ::2]  # so that every processor rounds them exactly
    layer = packed().convert(weight.columns(own), None)
    expected = F.linear(x[:, own], weight.expand(torch.float32)[:, own])
    torch.testing.assert_close(layer(x[:, own]), expected, atol=3e-4, rtol=0)
    assert layer.nbytes <= weight.data.nbytes


@pytest.mark.parametrize(("outputs", "in_blocks"), [((64, 32, 20), True), ((20, 30, 64), False)])
def test_a_stack_may_mix_types(outputs, in_blocks):
    torch.manual_seed(0)
    parts = [random_blocks(kind, n, 256, n) for kind, n in zip((Q4_K, Q4_K, Q6_K), outputs, strict=True)]
    bias, x = torch.randn(sum(outputs)), rounded_inputs(7, 256, Q4_K)
    layer, plain = packed()._stack(parts, bias), torch.cat([part.expand(torch.float32) for part in parts])
    torch.testing.assert_close(layer(x), F.linear(x, plain, bias), atol=3e-4, rtol=0)
    assert (layer.nbytes == sum(part.data.nbytes for part in parts)) == in_blocks


@pytest.mark.parametrize(("plain_rows", "nbytes"), [(8, 64 * 144 + 8 * 272), (64, 128 * 256 * 4)])
def test_a_stack_takes_the_format_of_most_of_its_rows(plain_rows, nbytes):
    torch.manual_seed(0)
    blocks, plain, x = random_blocks(Q4_K, 64, 256, 0), torch.randn(plain_rows, 256), torch.randn(3, 256)
    layer, whole = packed()._stack([blocks, plain], None), torch.cat([blocks.expand(torch.float32), plain])
    torch.testing.assert_close(layer(x), F.linear(x, whole), atol=0.7, rtol=0)
    assert layer.nbytes == nbytes


@pytest.mark.parametrize("kind", [Q8_0, Q4_K])
def test_zeros_stay_zeros_and_a_nan_spoils_its_own_row_alone(kind):
    layer, x = packed().convert(random_blocks(kind, 40, 256, 0), None), torch.zeros(3, 256)
    x[1, 77] = torch.nan
    y = layer(x)
    assert y[1].isnan().all() and not y[::2].any()


def test_a_token_past_the_table_is_refused():
    with pytest.raises(IndexError, match="vocabulary of 40"):
        packed().table(random_blocks(Q8_0, 40, 64, 0))[torch.tensor([40])]


@pytest.mark.parametrize("inputs", [7, 12, 16, 20])
def test_a_width_that_the_kernel_cannot_take_is_left_to_torch(inputs):
    torch.manual_seed(0)
    weight, x = torch.randn(64, inputs), torch.randn(3, inputs)
    layer = packed(quantization="int8").convert(weight, None)
    torch.testing.assert_close(layer(x), F.linear(x, weight))


@pytest.mark.parametrize("flags", PROCESSORS.values(), ids=PROCESSORS)
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_the_vector_widths_of_other_processors(tiny, monkeypatch, flags, quantization):
    monkeypatch.setattr(loading, "checked_kernels", lambda numbers: (load_kernels(numbers, flags), None))
    decoder = assert_matches_stock(tiny(), Runtime(dtype="bfloat16", quantization=quantization), 0.12)
    assert type(decoder) is FusedDecoder


@pytest.mark.parametrize("flags", PROCESSORS.values(), ids=PROCESSORS)
def test_every_processors_kernels_pass_the_check_at_the_start(flags):
    assert kernel_check.wrong_types(load_kernels("bfloat16", flags), torch.bfloat16) == []


def test_kernels_that_are_wrong_on_this_processor_give_way_to_portable_ones(tiny, monkeypatch):
    broken, portable = load_kernels("bfloat16"), load_kernels("bfloat16", PROCESSORS["portable"])
    call = PackedLinear.__call__

    def miscompiled(self, x):
        return call(self, x) * (1.1 if self._kernels is broken and len(x) % 2 else 1)

    monkeypatch.setattr(PackedLinear, "__call__", miscompiled)
    monkeypatch.setattr(kernel_check, "load_kernels", lambda _, flags=(): portable if flags else broken)
    monkeypatch.setattr(loading, "checked_kernels", kernel_check.checked_kernels.__wrapped__)
    decoder = assert_matches_stock(tiny(), Runtime(dtype="bfloat16", quantization="int8"), 0.12)
    (fault,) = decoder.kernel_faults
    assert type(decoder) is FusedDecoder and "Q8_0" in fault and "portable" in fault


def test_without_a_compiler_torch_takes_over(tiny, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(kernel_check, "load_kernels", load_kernels.__wrapped__)
    monkeypatch.setattr(loading, "checked_kernels", kernel_check.checked_kernels.__wrapped__)
    assert type(assert_matches_stock(tiny(), Runtime(quantization="int8"))) is Decoder


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_the_private_onednn_operators_still_work():
    dtype = torch.bfloat16 if OneDnnLinear.available() else torch.float32
    weight, bias, x = (torch.randn(*shape).to(dtype) for shape in [(24, 32), (24,), (3, 32)])
    torch.testing.assert_close(OneDnnLinear(weight, bias)(x), F.linear(x, weight, bias), atol=0.1, rtol=0.02)
