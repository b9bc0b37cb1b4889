"""Compiles for a GPU each kernel that a pass launches, in place of running it.

python -m tests.engine.cuda.compile GPU [all]
"""

import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from engine.cache.batch import UniformRows
from engine.cuda.rounds.uniform_inputs import TritonUniformInputs
from engine.cuda.startup.checks import ModelChecks
from engine.cuda.tiles import ROW_CLASSES
from engine.quant.matrix import BLOCK_TYPES
from engine.tree_shape import TreeShape
from tests.engine.cuda import shapes
from tests.engine.cuda.sampling_launches import launch_all

# Each GPU's compute capability, and the shared memory that it gives one program.
GPUS = {"A100": (80, 163 << 10), "L40S": (89, 99 << 10), "H100": (90, 227 << 10), "B200": (100, 227 << 10)}
META = torch.device("meta")
_launch = JITFunction.run


def compile_for(gpu):
    """Makes every launch compile its kernel, and check the code."""
    (capability, shared_memory), seen = GPUS[gpu], set()
    target = GPUTarget("cuda", capability, 32)
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
            utils=SimpleNamespace(get_device_properties=lambda device: {"max_shared_mem": shared_memory}),
        )
    )

    def compile_only(kernel, *args, grid, warmup, **options):
        """As a launch does it: what it learns of the pointers' alignment changes the code a great deal."""
        compiled = _launch(kernel, *args, grid=grid, warmup=True, **options)
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:]), (kernel.__name__, grid)
        if compiled.hash in seen:
            return
        seen.add(compiled.hash)
        ptx, what = compiled.asm["ptx"], (kernel.__name__, options)
        assert compiled.metadata.shared <= shared_memory, (compiled.metadata.shared, what)
        if "PDL" in options:
            assert compiled.metadata.launch_pdl == (capability >= 90), what
            assert not re.search(r"\b(atom|red)\.\S*\.b?f(16|32)", ptx), what
        if compiled.metadata.launch_pdl:
            assert_waits_first(ptx, what)
        if options.get("CODING") and capability == 90 and args[0].dtype != torch.uint8:
            assert_expands_in_registers(ptx, what)
        print(kernel.__name__)

    JITFunction.run = compile_only


def assert_waits_first(ptx, what):
    """A kernel that starts early would race with the one before it, if it used memory before its wait."""
    assert not re.search(r"ld\.global|st\.global|cp\.async", ptx[: ptx.index("griddepcontrol.wait")]), what


def assert_expands_in_registers(ptx, what):
    """Weights are fetched ahead, and once expanded never move between threads on their way to the product."""
    loop = ptx[
        ptx.rindex("cp.async.wait_group", 0, ptx.index("wgmma.mma_async")) : ptx.rindex("wgmma.mma_async")
    ]
    assert not re.search(r"ld\.global|st\.shared|stmatrix|shfl\.", loop), what


def passes(spec, sizes, quantization=None, dtype=torch.bfloat16, **lora):
    decoder = shapes.empty_decoder(spec, META, quantization, dtype, **lora)
    for rows in sizes:
        decoder.forward_on_device(*shapes.empty_inputs(decoder, rows))
    return decoder


def round_steps(decoder, requests=4):
    def empty(*size, dtype=torch.long):
        return torch.empty(requests, *size, dtype=dtype, device=META)

    shape, lengths, tables = TreeShape((-1, -1, 0), (0, 1, 0)), empty(), empty(4096, dtype=torch.int32)
    rows = UniformRows(1, shape.parents, num_logits=4)
    TritonUniformInputs(rows, decoder.layout(4 * requests, requests), 4096, META)(lengths, tables)
    walked = decoder.tree_walk(shape)(
        empty(4), empty(4, dtype=torch.float32), empty(4), lengths, lengths, tables
    )
    decoder.move_branches(walked.moves)


def other_tiles(decoder):
    """The tiles that tuning may try, on the layer with the most work after its sums."""
    products = ModelChecks(decoder.spec, decoder.weights, decoder.shard).products.values()
    product = max(products, key=lambda each: bool(each.gated))
    layer = product.layers[0]
    for rows in ROW_CLASSES:
        for tile in layer.tiles(rows):
            product.multiply(layer, torch.empty(rows, layer.inputs, dtype=layer.dtype, device=META), tile)


def main(gpu, everything=False):
    compile_for(gpu)
    llama = passes(shapes.LLAMA, (1, 8192))
    passes(shapes.GROUPED_MIXTURE, (64,))
    mixture = passes(shapes.QUANTISED_MIXTURE, (1,), "Q4_K")
    if GPUS[gpu][0] >= 89:
        passes(replace(shapes.QUANTISED_MIXTURE, fp8_activations="group"), (1,), "FP8")
    launch_all(torch.device("cpu"))
    passes(shapes.LATENT, (1,), max_lora_rank=16)
    round_steps(passes(shapes.HYBRID, (1,)))
    passes(shapes.BLOCK_HEAD, (1,))
    if not everything:
        return
    for spec in (shapes.LLAMA, shapes.DRAFT):
        passes(spec, (1, 32, 256))
    passes(shapes.DRAFT, (1, 8192), dtype=torch.float32)
    passes(shapes.GROUPED_MIXTURE, (1,))
    passes(shapes.LLAMA, (1, 8192), max_lora_rank=64)
    for name, spec, quantization in shapes.families(fp8_activations=GPUS[gpu][0] >= 89):
        print(name, file=sys.stderr)
        passes(spec, (1, 8192), quantization)
    for name in BLOCK_TYPES:
        head = shapes.empty_decoder(shapes.DRAFT, META, name).weights.head
        for rows in (1, 8192):
            head(torch.empty(rows, head.inputs, dtype=head.dtype, device=META))
    for decoder in (llama, mixture):
        other_tiles(decoder)


if __name__ == "__main__":
    main(*sys.argv[1:])
