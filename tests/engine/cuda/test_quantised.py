"""The kernels for block types against expanded weights: on a GPU if there is one, else in the interpreter."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from engine.cache.batch import Span
from engine.cache.kv_cache import KVCache
from engine.cuda.choices import KernelChoices
from engine.cuda.decoder import GraphDecoder
from engine.cuda.matmul.activations import multiplies_in_fp8
from engine.cuda.matmul.experts import LinearStack
from engine.cuda.matmul.linear import TritonLinear
from engine.cuda.matmul.section import Section
from engine.cuda.routing import ExpertPairs
from engine.cuda.weight_format import TritonFormat
from engine.device.parallel import Shard
from engine.errors import ConfigError
from engine.model import parts
from engine.model.kinds import Experts
from engine.native.benchmark import RandomTensors, dense_shape
from engine.nn.decoder import Decoder
from engine.nn.weight_format import WeightFormat
from engine.nn.weights import WeightLoader
from engine.quant.matrix import BLOCK_TYPES, FP8, Q4_0, Q4_K, Q5_K, Q6_K, Q8_0
from engine.quant.quantize import quantize
from engine.quant.random_blocks import random_blocks

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from what padding rows hold

CPU, DEVICE = torch.device("cpu"), torch.device("cuda" if torch.cuda.is_available() else "cpu")
on_a_gpu = pytest.mark.skipif(DEVICE == CPU, reason="needs a GPU")
each_type = pytest.mark.parametrize("type", BLOCK_TYPES.values(), ids=BLOCK_TYPES)
ERRORS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}  # relative, of a row
# The interpreter has no arithmetic in bfloat16.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=on_a_gpu)]


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def linear(matrices, bias=None, dtype=torch.float16):
    return TritonLinear(Section.quantised(matrices, DEVICE), bias, dtype, KernelChoices())


def assert_product(y, x, matrices, bias=None):
    weight = torch.cat([matrix.expand(torch.float32) for matrix in matrices]).to(DEVICE)
    expected = F.linear(x.float(), weight, None if bias is None else bias.float())
    assert y.dtype == x.dtype and y.shape == expected.shape
    assert ((y - expected).norm(dim=1) / expected.norm(dim=1)).max() < ERRORS[x.dtype]


@each_type
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_product_with_split_inputs(type, dtype):
    matrix, x = random_blocks(type, 40, 768, 0, 0.02), normal(3, 768, dtype=dtype)
    assert_product(TritonFormat(DEVICE, dtype).convert(matrix, None)(x), x, [matrix])


@each_type
def test_a_layer_is_about_as_large_as_its_blocks_and_its_table_has_their_numbers(type):
    matrix, tokens = random_blocks(type, 50, 512, 1), torch.tensor([49, 0, 7, 7, *range(20, 36)])
    layer = TritonFormat(DEVICE, torch.float32).convert(matrix, None)
    assert matrix.data.nbytes <= layer.nbytes < 1.03 * matrix.data.nbytes
    torch.testing.assert_close(layer.table()[tokens.to(DEVICE)].cpu(), matrix.expand(torch.float32)[tokens])
    in_torch = layer.sections[0].weights(tokens.to(DEVICE), torch.float32)
    torch.testing.assert_close(in_torch.cpu(), matrix.expand(torch.float32)[tokens])


@pytest.mark.parametrize("rows", [1, 20, 130, 260])
def test_stacked_parts_of_several_types_with_a_bias(rows):
    sizes = (Q4_K, 130), (Q4_K, 7), (Q6_K, 24), (Q8_0, 1)
    matrices = [random_blocks(type, outputs, 768, outputs, 0.02) for type, outputs in sizes]
    x, bias = normal(rows, 768), normal(162)
    assert_product(linear(matrices, bias)(x), x, matrices, bias)


@each_type
@pytest.mark.parametrize("inputs", [slice(0, 72), slice(200, 565)], ids=["first", "later"])
def test_a_ranks_inputs_begin_and_end_inside_blocks(type, inputs):
    matrix = random_blocks(type, 9, 768, 2, 0.02).columns(inputs)
    x = normal(3, matrix.inputs)
    x[1] = torch.nan  # which a read past either end of its neighbours would meet
    y = linear([matrix])(x)
    assert_product(y[::2], x[::2], [matrix])


def test_a_rows_result_does_not_depend_on_the_rows_beside_it():
    layer, x = linear([random_blocks(Q5_K, 32, 1280)], normal(32)), normal(257, 1280)
    for rows in (16, 64, 65, 130, 256, 257):
        assert torch.equal(
            layer.multiply(x[:rows], torch.float32)[11:12], layer.multiply(x[11:12], torch.float32)
        )
    assert layer(x[:0]).shape == (0, 32)


def test_plain_weights_are_rounded_if_that_is_asked_for():
    weight, x = normal(16, 96).cpu(), normal(2, 96)
    layer = TritonFormat(DEVICE, x.dtype, "int8").convert(weight, None)
    assert layer.quantised
    assert_product(layer(x), x, [quantize(weight, "int8")])
    assert torch.equal(TritonFormat(DEVICE, x.dtype).convert(weight, None).table().cpu(), weight)


@pytest.mark.parametrize("rows", [3, 40])
def test_experts_of_two_types_with_biases_on_a_later_rank(rows):
    matrices = [
        [random_blocks(type, 20, 512, seed, 0.02).columns(slice(160, 320)) for type in (Q5_K, Q4_0)]
        for seed in range(4)
    ]
    x, biases = normal(rows, 160), normal(4, 40)
    layers = [linear(own, bias) for own, bias in zip(matrices, biases, strict=True)]
    chosen = torch.tensor([[3, 2 * (row % 2)] for row in range(rows)], device=DEVICE)
    stack = LinearStack(layers)
    y = stack.multiply(x, ExpertPairs.of(chosen, 4)).view(rows, 2, -1)
    for expert in (0, 2, 3):
        assert_product(y[chosen == expert], x[(chosen == expert).any(1)], matrices[expert], biases[expert])
    assert_product(layers[2](x), x, matrices[2], biases[2])
    own, stacked = (each.sections[0].matrix.low.untyped_storage() for each in (layers[2], stack))
    assert own.data_ptr() == stacked.data_ptr()


def test_experts_that_differ_in_type_are_refused():
    layers = [linear([random_blocks(type, 4, 32)]) for type in (Q4_0, Q8_0)]
    with pytest.raises(ConfigError, match="all experts of a layer"):
        LinearStack(layers)


@pytest.mark.parametrize(("quantization", "mixture"), [("Q4_K", False), ("int8", True)])
def test_a_whole_decoder(quantization, mixture):
    spec, dtype = dense_shape(1, 64, 96, 2, 1, 50), torch.float32
    if mixture:
        attention, mlp = spec.kinds[:2]
        spec = replace(spec, layers=(parts.layer(attention, Experts(3, 2, mlp)),))

    def loaded(format):
        torch.manual_seed(0)
        weights = WeightLoader(spec, RandomTensors(50, dtype, CPU, quantization), Shard(), format).load()
        return spec, weights, KVCache(spec, Shard(), 2, dtype, format.device), Shard()

    ours, portable = (
        GraphDecoder(*loaded(TritonFormat(DEVICE, dtype)), 4),
        Decoder(*loaded(WeightFormat(CPU, dtype))),
    )
    assert all(each.quantised for each in (*ours.weights.layer_linears(), ours.weights.head))
    assert not isinstance(ours.weights.embedding, torch.Tensor)
    if DEVICE != CPU:
        ours.capture()
    for span in (Span([3, 49, 0, 8, 21], [1], 0, 5, num_logits=5), Span([4, 5, 6], [1], 5, 6, (-1, -1), 3)):
        torch.testing.assert_close(ours.forward([span]).cpu(), portable.forward([span]), atol=1e-4, rtol=0)


@on_a_gpu
@each_type
def test_a_real_width_in_a_graph_with_each_tile(type):
    matrix, x = random_blocks(type, 4096, 4096, 0, 0.02), normal(300, 4096, dtype=torch.bfloat16)
    layer, tokens = linear([matrix], dtype=x.dtype), torch.arange(5, device=DEVICE)

    def run():
        return layer.table()[tokens], [layer(x[:rows]) for rows in (1, 16, 24, 64, 300)]

    run()  # compiles the kernels
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        embedded, results = run()
    x.neg_()
    tokens += 4000
    graph.replay()
    torch.testing.assert_close(embedded.cpu(), matrix[4000:4005].expand(x.dtype))
    assert_product(torch.cat(results), torch.cat([x[: len(y)] for y in results]), [matrix])
    assert all(torch.equal(y[0], results[0][0]) for y in results)


@pytest.mark.skipif(DEVICE != CPU and not multiplies_in_fp8(DEVICE), reason="this GPU has no FP8")
@pytest.mark.parametrize("scaling", ["token", "group"])
def test_fp8_activations_are_scaled_row_by_row(scaling):
    """The layer has another rank's inputs in its first block, and one row is far larger than the others."""
    matrices = [random_blocks(FP8, 40, 896, seed, 0.02).columns(slice(64, 832)) for seed in range(2)]
    layers = [
        TritonLinear(Section.quantised([each], DEVICE, scaling), None, torch.float16, KernelChoices())
        for each in matrices
    ]
    x = normal(70, 768)
    x[1] *= 1000
    x[:, :64] *= 0.05
    ours, exact = layers[0](x), F.linear(x.float(), matrices[0].expand(torch.float32).to(DEVICE))
    errors = (ours - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors.min() > 0.005 and errors.max() < 0.06  # FP8 has three bits of mantissa.
    defined = layers[0].in_torch(x.float())
    assert ((ours - defined).norm(dim=1) / defined.norm(dim=1)).max() < 2e-3
    assert torch.equal(layers[0](x[2:3]), ours[2:3])
    chosen = torch.tensor([[1, 0]] * 3, dtype=torch.int32, device=DEVICE)
    mixed = LinearStack(layers).multiply(x[:3], ExpertPairs.of(chosen, 2))[1::2]
    assert ((mixed - defined[:3]).norm(dim=1) / defined[:3].norm(dim=1)).max() < 2e-3
