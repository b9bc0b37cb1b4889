"""What adapters cost, what a priority gains, and how long an update of the weights takes.

python -m tests.benchmarks.fine_tunes adapters MODEL URL BASELINE_URL --prompts FILE
python -m tests.benchmarks.fine_tunes priority URL --prompts FILE
python -m tests.benchmarks.fine_tunes update MODEL

For `adapters`, the server at URL has `--enable-lora --admin-routes`, and the other differs only in lacking
them. For `priority`, the server has `--scheduling-policy priority`. `update` starts a server of its own.
"""

import argparse
import itertools
import statistics
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from app.files.reading import read_prompts
from tests.benchmarks.pairs import speedup_of
from tests.benchmarks.worst_bodies import Remote
from tests.support.server import Server, wait_for

RANK, ADAPTERS, BATCH_REQUESTS = 16, 4, 64


def timed(server, messages, tokens, depth="auto", **fields):
    """Returns the seconds until the first token, and those after it. The prefix cache does not help."""
    fields = {"cache_salt": uuid.uuid4().hex, "speculation": {"num_speculative_tokens": depth}} | fields
    began, chunks = time.perf_counter(), server.stream(messages, max_tokens=tokens, ignore_eos=True, **fields)
    times = [
        time.perf_counter() for chunk in chunks if any(c["delta"].get("content") for c in chunk["choices"])
    ]
    return times[0] - began, time.perf_counter() - times[0]


def speedup(pairs):
    """Takes pairs of seconds, and says how many times as fast the second of a pair is."""
    return "{:.2f}x ± {:.2f}".format(*speedup_of(*zip(*pairs, strict=True)))


def write_adapters(model, folder):
    """They adapt every linear layer so slightly that both servers draft for about the same text."""
    import peft

    config = peft.LoraConfig(r=RANK, target_modules="all-linear")
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    for number in range(ADAPTERS):
        for name, weights in tuned.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weights, std=1e-6)
        tuned.save_pretrained(path := f"{folder}/{number}")
        yield f"rank-{RANK}-{number}", path


def adapters(args, prompts):
    server, baseline, names = Remote(args.url), Remote(args.baseline_url), []
    with tempfile.TemporaryDirectory() as folder:
        for name, path in write_adapters(args.model, folder):
            body = {"lora_name": name, "lora_path": path, "load_inplace": True}
            server.http.post("/v1/load_lora_adapter", json=body).raise_for_status()
            names.append(name)

    def turn(arm, batch, depth):
        def ask(index):
            model = {"model": names[index % ADAPTERS]} if arm is server else {}
            timed(arm, batch[index], args.max_tokens, depth, **model)

        began = time.perf_counter()
        with ThreadPoolExecutor(len(batch)) as pool:
            list(pool.map(ask, range(len(batch))))
        return time.perf_counter() - began

    for clients, depth, turns in ((1, 0, args.pairs), (1, "auto", args.pairs), (8, 0, args.pairs // 2)):
        pairs = []
        for number in range(turns + 1):
            batch, arms = list(itertools.islice(prompts, clients)), (baseline, server)
            seconds = {arm: turn(arm, batch, depth) for arm in (arms if number % 2 else arms[::-1])}
            pairs.append((seconds[baseline], seconds[server]))
        print(
            f"{clients} at once, depth {depth}: {speedup(pairs[1:])} the speed without adapters", flush=True
        )


def priority(args, prompts):
    server, leaving, tokens = Remote(args.url), threading.Event(), args.max_tokens
    background, measured = (list(itertools.islice(prompts, count)) for count in (BATCH_REQUESTS, args.pairs))

    def keep_busy(index):
        """The answers have different lengths, so that they do not all end together."""
        while not leaving.is_set():
            for _ in server.stream(
                background[index], max_tokens=128 + 2 * index, ignore_eos=True, priority=1
            ):
                if leaving.is_set():
                    return

    def turn(messages, level):
        before, began = server.stats()["tokens"]["generation"], time.perf_counter()
        wait, decoding = timed(server, messages, tokens, priority=level)
        return wait, decoding, server.stats()["tokens"]["generation"] - before, time.perf_counter() - began

    with ThreadPoolExecutor(BATCH_REQUESTS) as pool:
        try:
            working = [pool.submit(keep_busy, index) for index in range(BATCH_REQUESTS)]
            wait_for(lambda: server.stats()["tokens"]["generation"] > 40 * BATCH_REQUESTS, 300)
            turns = [(turn(messages, 1), turn(messages, 0)) for messages in measured]
        finally:
            leaving.set()
    for each in working:
        each.result()
    for name, own in zip(("As batch work", "Urgent"), zip(*turns, strict=True), strict=True):
        wait, decoding, generated, seconds = map(statistics.fmean, zip(*own, strict=True))
        print(f"{name}: first token after {wait:.2f} s, then {(tokens - 1) / decoding:.1f} tokens/s", end="")
        print(f", while the server made {generated / seconds:.0f} tokens/s")
    print(f"An urgent request decodes {speedup([(one[1], other[1]) for one, other in turns])} as fast.")


def update(args, _):
    """A start is timed from the command until the first answer, with the files in the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        model = AutoModelForCausalLM.from_pretrained(args.model)
        for weights in model.parameters():
            weights.data *= 1.02
        model.save_pretrained(folder)
        del model
        began, texts = time.perf_counter(), []
        config = {"model": args.model, "admin_routes": True, "max_model_len": 2048}
        with Server(config, RAY_OVERRIDE_RESOURCES="{}").ready() as server:
            server.text("Once", max_tokens=1)
            print(f"A start takes {(start := time.perf_counter() - began):.1f} s.")
            for path in (folder, args.model) * 3:
                began = time.perf_counter()
                server.http.post("/update_weights_from_disk", json={"model_path": path}).raise_for_status()
                reply, seconds = server.ask("Once", max_tokens=1, logprobs=0), time.perf_counter() - began
                texts.append(reply["choices"][0]["logprobs"])
                print(f"An update takes {seconds:.1f} s, which is {seconds / start:.2f} of a start.")
    assert texts[0] != texts[1] and texts == texts[:2] * 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for run, names, pairs in (
        (adapters, "model url baseline_url", 12),
        (priority, "url", 6),
        (update, "model", 0),
    ):
        command = commands.add_parser(run.__name__)
        command.set_defaults(run=run, prompts=None)
        for name in names.split():
            command.add_argument(name)
        if pairs:
            command.add_argument("--prompts", type=Path, required=True)
            command.add_argument("--pairs", type=int, default=pairs)
            command.add_argument("--max-tokens", type=int, default=48)
    args = parser.parse_args()
    chats = [list(prompt.messages) for prompt in read_prompts(args.prompts)] if args.prompts else []
    args.run(args, itertools.cycle(chats))


if __name__ == "__main__":
    main()
