"""vLLM on two ranks under `serve run`, with little memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from app.cli.main import main
from tests.support.models import random_prompts, stock_greedy
from tests.support.server import Server, accepted, wait_for
from tests.vllm.settings import ENGINE_ARGS, ENVIRONMENT

FIELDS = {"ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def model(tiny):
    """One that soon repeats itself."""
    return tiny(initializer_range=0.02)


@pytest.fixture(scope="module")
def server(model, tiny):
    args = {
        "model": model,
        "backend": "vllm",
        "engine_args": ENGINE_ARGS,
        "tensor_parallel_size": 2,
        "kv_cache_tokens": 160,
        "max_model_len": 128,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 48,
        "speculative_config": [
            {
                "model": tiny(initializer_range=0.02, noise=0.05),
                "num_speculative_tokens": 4,
                "kv_cache_tokens": 1024,
            },
            {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1},
        ],
    }
    with Server(args, command="serve", **ENVIRONMENT).ready() as server:
        yield server


def tokens(response):
    return tuple(response["choices"][0]["token_ids"])


@pytest.mark.parametrize("method", ["draft_model", "ngram"])
def test_greedy_text_is_transformers_and_a_prefix_is_reused(server, model, method):
    (start,) = random_prompts(1, 5, 5)
    prompt = (*start, *stock_greedy(model, (start,), 60)[0])
    response = server.ask(list(prompt), max_tokens=16, speculation={"method": method}, **FIELDS)
    assert [tokens(response)] == stock_greedy(model, (prompt,), 16)
    assert accepted(response) > 0
    again = server.ask(list(prompt), max_tokens=1)
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    assert [actor["rank"] for actor in server.stats()["actors"] if actor["role"] == "target"] == [0, 1]


def test_text_survives_preemption(server, model):
    prompts = random_prompts(4, 12, 14, seed=1)
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda prompt: server.ask(list(prompt), max_tokens=30, **FIELDS), prompts))
    assert list(map(tokens, responses)) == stock_greedy(model, prompts, 30)
    assert all(accepted(response) > 0 for response in responses)
    assert server.stats()["requests"]["preemptions"] > 0


def test_a_client_that_leaves_frees_its_blocks(server):
    stream = server.stream("a", max_tokens=120, speculation={"num_speculative_tokens": 1}, **FIELDS)
    next(stream)
    wait_for(lambda: server.stats()["kv_cache"]["held_blocks"])
    stream.close()
    wait_for(lambda: not server.stats()["kv_cache"]["held_blocks"])
    assert server.stats()["requests"]["finished"]["abort"] == 1


def test_check_compares_greedy_text_only(server):
    result = CliRunner().invoke(
        main, ["check", "--url", server.url, "--num-prompts", "1", "--max-tokens", "6"]
    )
    assert result.exit_code == 0, result.output
    assert "Only greedy text" in result.output
    assert "temperature 0.8" not in result.output
