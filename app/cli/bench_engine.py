"""`outrider bench-engine`: times the native runner's forward pass on random weights."""

import json
from dataclasses import asdict

import click
import psutil

from app.cli.options import device_option
from engine.errors import ConfigError

# Layers, width, MLP width, heads, KV heads and vocabulary: of SmolLM2, and of Llama 3.
_SHAPES = {
    "135m": "30,576,1536,9,3,49152",
    "1.7b": "24,2048,8192,32,32,49152",
    "1b": "16,2048,8192,32,8,128256",
    "8b": "32,4096,14336,32,8,128256",
}
_BLOCK_TYPES = ("Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4", "FP8", "INT4_G32", "INT4_G64", "INT4_G128")


def _sizes(shape: str) -> list[int]:
    parts = _SHAPES.get(shape.lower(), shape).split(",")
    sizes = [int(part) for part in parts if part.strip().isdecimal() and int(part)]
    if len(parts) != 6 or len(sizes) != 6 or sizes[1] % (2 * sizes[3]) or sizes[3] % sizes[4]:
        raise click.BadParameter(
            f"give {', '.join(_SHAPES)}, or LAYERS,WIDTH,MLP_WIDTH,HEADS,KV_HEADS,VOCABULARY, "
            "where twice HEADS divides WIDTH and KV_HEADS divides HEADS.",
            param_hint="--shape",
        )
    if sizes[5] < 2:
        raise click.BadParameter("VOCABULARY must be at least 2.", param_hint="--shape")
    return sizes


def _check_blocks(sizes: list[int], quantization: str | None) -> None:
    from engine.quant.matrix import BLOCK_TYPES

    if (kind := BLOCK_TYPES.get(quantization or "")) and (sizes[1] % kind.size or sizes[2] % kind.size):
        raise click.UsageError(f"{quantization} needs a WIDTH and an MLP_WIDTH that {kind.size} divides.")


def _check_memory(sizes: list[int], tokens: int, dtype: str, quantization: str | None) -> None:
    """Refuses a shape that cannot fit in memory, since the system would kill the process silently."""
    layers, width, mlp_width, heads, kv_heads, vocab_size = sizes
    kv_width, itemsize = width // heads * kv_heads, 4 if dtype == "float32" else 2
    weights = width * (layers * (2 * width + 2 * kv_width + 3 * mlp_width) + 2 * vocab_size)
    weight_bytes = weights // 2 if quantization else weights * itemsize
    needed = weight_bytes + 2 * layers * kv_width * tokens * itemsize
    if needed > (free := psutil.virtual_memory().available):
        raise click.ClickException(
            f"The weights and the cache need at least {needed // 10**9:,} GB, "
            f"and {free / 1e9:.1f} GB are free. Take a smaller --shape, --batch or --context."
        )


@click.command("bench-engine", context_settings={"show_default": True})
@click.option(
    "--shape",
    default="1b",
    help=f"{', '.join(_SHAPES)}, or LAYERS,WIDTH,MLP_WIDTH,HEADS,KV_HEADS,VOCABULARY.",
)
@click.option(
    "--rows",
    type=click.IntRange(1, 65),
    multiple=True,
    default=[1, 4, 8, 16],
    help="Per request: 1 is a draft step or plain decoding, and more verify a chain.",
)
@click.option("--batch", type=click.IntRange(1), default=1, help="Requests in a pass.")
@click.option(
    "--context", type=click.IntRange(1, 1_000_000), default=512, help="Tokens that each has in the cache."
)
@device_option(help="auto takes a GPU if there is one.")
@click.option(
    "--dtype",
    type=click.Choice(["bfloat16", "float16", "float32"]),
    default="bfloat16",
    help="Of the weights.",
)
@click.option(
    "--quantization",
    type=click.Choice(["int8", "int4", *_BLOCK_TYPES], case_sensitive=False),
    help="The block types that a model is rounded to as it loads, or one block type for every matrix.",
)
@click.option("--int8", is_flag=True, help="Short for --quantization int8.")
@click.option("--cuda-graphs/--no-cuda-graphs", default=True, help="Replay passes on a GPU as CUDA graphs.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def bench_engine(
    shape: str,
    rows: tuple[int, ...],
    batch: int,
    context: int,
    device: str,
    dtype: str,
    quantization: str | None,
    int8: bool,
    cuda_graphs: bool,
    as_json: bool,
) -> None:
    """Time the native runner on random weights, with no Ray and no download."""
    sizes = _sizes(shape)
    if int8 and quantization not in (None, "int8"):
        raise click.UsageError(f"--int8 contradicts --quantization {quantization}.")
    import torch

    from engine.model.spec import Runtime
    from engine.native.benchmark import dense_shape, measure

    device = ("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device
    quantization = "int8" if int8 else quantization
    _check_blocks(sizes, quantization)
    if device == "cpu":
        _check_memory(sizes, batch * (context + max(rows)), dtype, quantization)
    runtime = Runtime(device=device, dtype=dtype, quantization=quantization, cuda_graphs=cuda_graphs)
    try:
        bandwidth, timings = measure(dense_shape(*sizes), runtime, rows, batch, context)
    except (ConfigError, torch.OutOfMemoryError) as error:
        raise click.ClickException(str(error)) from None
    if as_json:
        click.echo(
            json.dumps({"device": device, "bandwidth": bandwidth, "passes": list(map(asdict, timings))})
        )
        return
    click.echo(
        f"{device}: reads {bandwidth / 1e9:.0f} GB/s, so the floor is "
        f"{1000 * timings[0].floor_seconds:.2f} ms"
    )
    for each in timings:
        click.echo(
            f"{each.rows:3} rows: {1000 * each.seconds:8.2f} ms, "
            f"{each.seconds / each.floor_seconds:.2f}x the floor"
        )
