"""Quantised checkpoints beside our own int8 and int4 of their original: memory, speed and divergence.

python -m tests.benchmarks.published ORIGINAL QUANTISED... --prompts question.jsonl

The divergence is that of the kernels from the same weights in float32, and not that of the quantisation.
"""

import argparse
import json
import statistics
import time
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from engine.cache.batch import Span
from engine.cache.block_table import blocks_for
from engine.host import heap
from engine.loader.tokenizer import load_tokenizer
from engine.model.spec import Runtime
from engine.native.loading import load_target
from tests.support.models import spec_of

TOKENS, CONTEXT, TURNS = 192, 64, 25


def logits(decoder, tokens, start=0):
    end = start + len(tokens)
    return decoder.forward([Span(tokens, range(blocks_for(end)), start, end, num_logits=len(tokens))])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original")
    parser.add_argument("quantised", nargs="+")
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench's questions.")
    options = parser.parse_args()
    questions = map(json.loads, options.prompts.read_text().splitlines())
    article = next(each["turns"][0] for each in questions if each["category"] == "summarization")
    tokens, plain = load_tokenizer(options.original).encode(article)[:TOKENS], Runtime(kv_cache_tokens=256)
    models = {how: (options.original, replace(plain, quantization=how)) for how in ("int8", "int4")}
    models |= {Path(name).name: (name, plain) for name in options.quantised}
    decoders, lines = {}, {}
    for label, (name, runtime) in models.items():
        spec = spec_of(name, 256)
        exact = logits(load_target(spec, replace(runtime, dtype="float32", cpu_kernels=False)), tokens)
        heap.trim()
        before = psutil.Process().memory_info().rss
        decoders[label] = decoder = load_target(spec, runtime)
        added = (psutil.Process().memory_info().rss - before) / 2**20
        exact, ours = exact.log_softmax(1), logits(decoder, tokens).log_softmax(1)
        divergences = (exact.exp() * (exact - ours)).sum(1)
        lines[label] = (
            f"{added:6.0f} MiB, KL {divergences.mean():.5f} ± {divergences.std() / TOKENS**0.5:.5f}"
        )
    times = {(label, rows): [] for rows in (1, 5) for label in models}
    for _ in range(TURNS):
        for label, rows in times:
            began = time.perf_counter()
            logits(decoders[label], tokens[CONTEXT : CONTEXT + rows], CONTEXT)
            times[label, rows].append(1e3 * (time.perf_counter() - began))
    for label, line in lines.items():
        one, five = (statistics.median(times[label, rows]) for rows in (1, 5))
        print(f"{label:16}{line}, a pass of 1 row {one:.0f} ms and of 5 rows {five:.0f} ms")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
