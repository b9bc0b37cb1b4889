"""The real deployment and HTTP path around simulated GPUs, as a share of what their times allow.

python -m tests.benchmarks.simulated [--command serve] [--only limits|ahead|auto]
"""

import argparse
import contextlib
import itertools
import json
import os
import string
import tempfile
import time
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from tests.benchmarks.streams import wave
from tests.support.models import random_prompts
from tests.support.server import ROOT, Server

PASS, ROW, DRAFT_STEP = 0.006, 0.00002, 0.001  # seconds
VOCAB = 128_000
SAMPLING = {"top_p": 0.9, "repetition_penalty": 1.1}
# The simulated devices share this machine, so `auto` would not draft ahead as it does on a GPU of its own.
PLACEMENTS = {"own device": {"draft_ahead": True}, "colocated": {"colocate": True}}
FIXED_DEPTHS = {0.2: [1], 0.6: [2, 3, 4], 0.9: [6, 8, 10, 12]}  # by acceptance, around the best
TURNS, TOKENS = 6, 500  # short turns, since a shared machine's speed drifts


def limit(clients, acceptance, depth):
    """Tokens a second if nothing but the two models took any time."""
    tokens = sum(acceptance**level for level in range(depth + 1))
    return clients * tokens / (PASS + ROW * clients * (depth + 1) + DRAFT_STEP * depth)


def write_model(folder, *simulation):
    """A config and a tokenizer. There are no weights to read."""
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    pieces = itertools.islice(itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words), VOCAB - 1)
    tokenizer = Tokenizer(BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    config = transformers.LlamaConfig(vocab_size=VOCAB, max_position_embeddings=8192, eos_token_id=VOCAB - 1)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    (folder / "model.safetensors").touch()  # a start looks for it
    (folder / "simulation.json").write_text(json.dumps(simulation))
    return str(folder)


@contextlib.contextmanager
def simulated(acceptance, command, **placement):
    with tempfile.TemporaryDirectory() as folder:
        draft = {"model": write_model(Path(folder, "draft"), DRAFT_STEP, 0, acceptance)} | placement
        args = {"model": write_model(Path(folder, "target"), PASS, ROW, 1), "speculative_config": draft}
        args |= {"kv_cache_tokens": 1 << 18, "max_num_seqs": 1024, "max_num_batched_tokens": 8192}
        path = os.pathsep.join(map(str, [ROOT, Path(__file__).parent / "simulation"]))
        with Server(args, command, PYTHONPATH=path).ready() as server:
            time.sleep(2)  # Ray is still starting and ending processes
            yield server


def speeds(server, clients, depths):
    """Tokens a second after the first, for each depth. They take turns, on the same prompts."""
    totals = {depth: [0, 0.0] for depth in depths}
    wave(server, random_prompts(clients), 300, "auto", **SAMPLING)
    for seed, depth in itertools.product(range(1, 1 + TURNS), depths):
        done = wave(server, random_prompts(clients, 32, 32, seed), TOKENS, depth, **SAMPLING)
        totals[depth][0] += sum(each.tokens - 1 for each in done)
        totals[depth][1] += max(each.last for each in done) - min(each.first for each in done)
    return {depth: count / seconds for depth, (count, seconds) in totals.items()}


def report_limits(command):
    for placement, options in PLACEMENTS.items():
        with simulated(0.75, command, **options) as server:
            for count in (1, 32):
                best = {0: limit(count, 0, 0), "auto": max(limit(count, 0.75, depth) for depth in range(17))}
                for depth, speed in speeds(server, count, list(best)).items():
                    name = f"{placement}, {count} clients, {'drafted' if depth else 'plain'}:"
                    print(f"{name:34}{speed:6.0f} of {best[depth]:5.0f} tokens/s, {speed / best[depth]:.1%}")


def report_ahead(command):
    measured = {}
    for ahead in (False, True):
        with simulated(0.75, command, draft_ahead=ahead) as server:
            measured[ahead] = speeds(server, 1, ["auto"])["auto"]
    turns, ahead = measured.values()
    print(f"One client: {ahead:.0f} tokens/s drafting ahead, {turns:.0f} taking turns, {ahead / turns:.2f}x")


def report_auto(command):
    for acceptance, depths in FIXED_DEPTHS.items():
        with simulated(acceptance, command) as server:
            measured = speeds(server, 1, [0, *depths, "auto"])
        best = max(depths, key=measured.get)
        print(
            f"{acceptance:.0%} acceptance: auto {measured['auto']:.0f} tokens/s, "
            f"{measured['auto'] / measured[best]:.3f}x depth {best}, "
            f"{measured['auto'] / measured[0]:.3f}x plain",
            {depth: round(speed) for depth, speed in measured.items()},
        )


def main():
    reports = {"limits": report_limits, "ahead": report_ahead, "auto": report_auto}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", choices=["outrider", "serve"], default="outrider")
    parser.add_argument("--only", choices=list(reports))
    options = parser.parse_args()
    print("Simulated devices: no GPU is used.")
    for name in [options.only] if options.only else reports:
        reports[name](options.command)


if __name__ == "__main__":
    main()
