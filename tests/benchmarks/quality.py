"""Our KL divergence from a 16-bit model beside llama.cpp's, on the same files and tokens.

    python -m tests.benchmarks.quality ORIGINAL F16.gguf Q8_0.gguf Q4_K_M.gguf int4 \
        --peer llama.cpp/build/bin/llama-perplexity --text passages.txt --folder results

Each engine is compared with its own run of the original: llama.cpp's of the F16 file, and ours in float32.
Those runs are kept in the folder, so later commands with the same folder reuse them and their tokens.
"""

import json
import re
import subprocess
from dataclasses import asdict
from pathlib import Path

import click
import numpy as np
import torch

from app.config.quantization import NATIVE
from engine.loader.tokenizer import load_tokenizer
from engine.model.spec import Runtime
from engine.native.loading import load_target
from engine.nn.kl_divergence import Passage, divergence, predictions
from tests.support.models import spec_of

CONTEXT = 512
PEER_FIGURES = {
    "mean_kl": r"Mean +KLD: +(\S+)",
    "standard_error": r"Mean +KLD: +\S+ ± +(\S+)",
    "p99_kl": r"99\.0% +KLD: +(\S+)",
    "top1_percent": r"Same top p: +(\S+)",
}


def run_peer(peer, model, base, *more):
    threads = str(torch.get_num_threads())
    command = [peer, "-m", model, "-c", str(CONTEXT), "-b", str(CONTEXT), "-t", threads]
    done = subprocess.run([*command, "--kl-divergence-base", base, *more], capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(done.stderr[-2000:])
    return done.stdout + done.stderr


def peer_passages(base, opening):
    """After eight bytes, the file has three sizes and the tokens. The peer starts each chunk as a text."""
    context, _, chunks = np.fromfile(base, np.int32, 3, offset=8).tolist()
    tokens = np.fromfile(base, np.int32, chunks * context, offset=20).reshape(chunks, context).tolist()
    return [Passage([*opening, *chunk[len(opening) :]], context // 2 - 1) for chunk in tokens]


def ours(model, passages, **runtime):
    return predictions(load_target(spec_of(model), Runtime(kv_cache_tokens=CONTEXT, **runtime)), passages)


@click.command(help=__doc__)
@click.argument("original")
@click.argument("f16_file")
@click.argument("models", nargs=-1)
@click.option("--peer", required=True, help="llama-perplexity")
@click.option("--text", required=True)
@click.option("--folder", type=Path, required=True)
@click.option("--chunks", default=4, help="255 tokens of each are scored.")
@click.option("--engine", "engines", multiple=True, default=["outrider", "llama.cpp"])
@click.option("--dtype", default="auto", help="Ours, for the quantised models.")
def main(original, f16_file, models, peer, text, folder, chunks, engines, dtype):
    folder.mkdir(parents=True, exist_ok=True)
    base, exact = folder / "peer.kld", folder / "original.pt"
    if not base.exists():
        run_peer(peer, f16_file, base, "-f", text, "--chunks", str(chunks))
    passages = peer_passages(base, load_tokenizer(original)("")["input_ids"][:1])
    if "outrider" in engines and not exact.exists():
        torch.save(list(ours(original, passages, dtype="float32")), exact)
    for model in models:
        if "outrider" in engines:
            name, how = (original, model) if model in NATIVE else (model, None)
            found = divergence(
                torch.load(exact), ours(name, passages, quantization=how, dtype=dtype), passages
            )
            click.echo(json.dumps({"model": model, "engine": "outrider"} | asdict(found)))
        if "llama.cpp" in engines and model.endswith(".gguf"):
            output = run_peer(peer, model, base, "--kl-divergence")
            figures = {key: float(re.search(pattern, output)[1]) for key, pattern in PEER_FIGURES.items()}
            click.echo(json.dumps({"model": model, "engine": "llama.cpp"} | figures))


if __name__ == "__main__":
    main()
