"""Whole deployments and commands on one GPU. Each takes a small share, so that several can run at once."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch

from tests.support import heads
from tests.support.adapters import peft_greedy, trained_adapter
from tests.support.learning import learning_pair, narrow_prompts
from tests.support.models import random_prompts, stock_greedy
from tests.support.server import BIN, Process, Server, accepted, speculation, wait_for

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

PROMPTS = random_prompts(4, 40, 50)
TOKENS = {"ignore_eos": True, "return_token_ids": True}
SEEDED = {"temperature": 0.8, "top_p": 0.9, "seed": 5, "repetition_penalty": 1.1}
SMALL = {"gpu_memory_utilization": 0.05, "max_num_seqs": 64, "max_num_batched_tokens": 1024}


def answers(server, depth=3, max_tokens=24, **fields):
    wish = {"num_speculative_tokens": depth}
    reply = server.ask(list(map(list, PROMPTS)), max_tokens=max_tokens, speculation=wish, **TOKENS, **fields)
    assert depth != 3 or 0 < accepted(reply) < speculation(reply)["num_draft_tokens"]
    return [tuple(choice["token_ids"]) for choice in reply["choices"]]


def streamed(server, disturb):
    stream = server.stream(list(PROMPTS[0]), max_tokens=400, **TOKENS, **SEEDED)
    chunks = [next(stream)]
    disturb()
    return [token for chunk in (*chunks, *stream) for each in chunk["choices"] for token in each["token_ids"]]


@pytest.mark.parametrize("colocate", [True, False], ids=["colocated", "apart"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_drafts_change_no_answer_and_streams_outlive_the_workers(tiny, architecture, colocate):
    draft = {"model": tiny(architecture, noise=0.1), "colocate": "auto" if colocate else False}
    args = {"model": tiny(architecture), "dtype": "bfloat16", "speculative_config": draft}
    with Server(args | SMALL).ready() as server:
        assert bool(server.pids("draft")) != colocate
        schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 9}
        for fields in ({}, SEEDED, {"logprobs": 2, "prompt_logprobs": 1}):
            assert (
                answers(server, **fields) == answers(server, "auto", **fields) == answers(server, 0, **fields)
            )
        shaped = {"structured_outputs": {"json": schema}, "max_tokens": 40, **SEEDED}
        assert server.text("a", **shaped) == server.plain("a", **shaped)
        expected = streamed(server, lambda: None)
        with ThreadPoolExecutor(48) as pool:
            assert all(
                each == expected for each in pool.map(lambda _: streamed(server, lambda: None), range(48))
            )
        (victim,) = server.pids("target" if colocate else "draft")
        assert streamed(server, lambda: os.kill(victim, signal.SIGKILL)) == expected
        assert "kernel" not in server.http.get("/doctor").text


def test_adapters_updates_and_sleep(tiny, tmp_path):
    adapter, newer = trained_adapter(tiny(), tmp_path), tiny(noise=0.1)
    args = {
        "model": tiny(),
        "speculative_config": {"model": tiny(noise=0.05)},
        "lora_modules": [f"tuned={adapter}"],
        "enable_sleep_mode": True,
    }
    with Server(args | SMALL, VLLM_SERVER_DEV_MODE="1").ready() as server:
        assert answers(server) == stock_greedy(tiny(), PROMPTS, 24)
        assert answers(server, model="tuned") == [peft_greedy(tiny(), adapter, each, 24) for each in PROMPTS]
        server.http.post("/update_weights_from_disk", json={"model_path": newer}).raise_for_status()
        assert answers(server) == stock_greedy(newer, PROMPTS, 24)
        adapted = answers(server, model="tuned")
        for level in (1, 2):
            server.http.post(f"/sleep?level={level}").raise_for_status()
            server.http.post("/wake_up").raise_for_status()
            assert answers(server) == stock_greedy(newer, PROMPTS, 24)
            assert answers(server, model="tuned") == adapted


@pytest.mark.parametrize("colocate", [True, False], ids=["colocated", "apart"])
def test_heads_in_int8_beside_a_quantised_target(tiny, tmp_path, colocate):
    target, found = heads.all_heads(tiny, tmp_path)
    own = {"quantization": "int8", "colocate": colocate, "num_speculative_tokens": 3, "share": 0.25}
    args = {"model": target, "dtype": "bfloat16", "quantization": "int8", "max_model_len": 96}
    args["speculative_config"] = [head | own | {"gpu_fraction": 0.15} for head in found]
    with Server(args | SMALL | {"gpu_memory_utilization": 0.1, "gpu_fraction": 0.4}).ready() as server:
        fields = {"logit_bias": heads.few_tokens(tmp_path), "frequency_penalty": 0.5, "max_tokens": 40}
        for method in heads.METHODS:
            reply = server.ask("Once upon a time " * 3, **fields, speculation={"method": method})
            assert reply["choices"][0]["text"] == server.plain("Once upon a time " * 3, **fields)
            assert 0 < accepted(reply) < speculation(reply)["num_draft_tokens"]


def test_a_draft_learns_and_takes_over(tiny, tmp_path):
    (target, draft), batches = learning_pair(tiny), count()

    def ask(prompts, **fields):
        reply = server.ask(list(map(list, prompts)), max_tokens=24, **TOKENS, **fields)
        return [choice["token_ids"] for choice in reply["choices"]], accepted(reply)

    def unseen():
        return ask(narrow_prompts(16, seed=1000), speculation={"learn": False})

    def learning():
        return server.stats()["learning"]["proposers"]["own"]

    proposer = {
        "model": draft,
        "name": "own",
        "num_speculative_tokens": 4,
        "learn": {"folder": str(tmp_path)},
    }
    with Server({"model": target, "speculative_config": proposer} | SMALL).ready() as server:
        wait_for(lambda: server.pids("trainer"))
        texts, at_first = unseen()
        wait_for(lambda: ask(narrow_prompts(48, next(batches))) and learning()["buffered"] >= 100)
        wait_for(lambda: server.stats()["learning"]["promotions"] or learning()["error"], 120)
        assert learning()["error"] is None
        wait_for(lambda: unseen()[1] > 1.5 * at_first > 0)
        assert unseen()[0] == texts


@pytest.mark.parametrize("command", ["tune", "train", "check"])
def test_a_command_that_runs_a_model(tiny, tmp_path, command):
    (prompts := tmp_path / "prompts.txt").write_text("".join(f"Count to {n} slowly.\n" for n in range(200)))
    candidate = json.dumps({"model": tiny(noise=0.1)})
    options = {
        "tune": ["--candidate", candidate, "--max-tokens", "32", "--gpu-memory-utilization", "0.05"],
        "train": ["--out", tmp_path / "head", "--minutes", "0.5"],
        "check": ["-q", "int4"],
    }
    with Process() as process:
        words = [BIN / "outrider", command, tiny(), "--prompts", prompts, "--json", *options[command]]
        done = subprocess.run(words, env=process.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout)
