"""vLLM on two ranks under `serve run`, with little memory."""

import time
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
        "admin_routes": True,
        "scheduling_policy": "priority",
        "max_logprobs": 30,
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


def test_a_pause_holds_requests_and_the_urgent_one_goes_first_afterwards(server, model):
    prompts, ended = random_prompts(7, 8, 8, seed=2), []

    def ask(index):
        reply = server.ask(list(prompts[index]), max_tokens=12, priority=int(index < 6), **FIELDS)
        ended.append(index)
        return tokens(reply)

    with ThreadPoolExecutor(7) as pool:
        server.http.post("/pause?mode=keep").raise_for_status()
        replies = []
        for index in range(7):
            replies.append(pool.submit(ask, index))
            time.sleep(0.2)
        assert not ended and server.http.get("/is_paused").json() == {"is_paused": True}
        server.http.post("/resume").raise_for_status()
    assert [each.result() for each in replies] == stock_greedy(model, prompts, 12)
    assert ended.index(6) < 4  # Four requests run at once.


def test_the_prefix_cache_is_reset_and_more_logprobs_are_given(server):
    (prompt,) = map(list, random_prompts(1, 70, 70, seed=3))
    server.ask(prompt, max_tokens=1)
    server.http.post("/reset_prefix_cache").raise_for_status()
    reply = server.ask(prompt, max_tokens=1, logprobs=30, return_tokens_as_token_ids=True)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert len(reply["choices"][0]["logprobs"]["top_logprobs"][0]) == 30


@pytest.mark.parametrize(
    "route, body, cause",
    [
        ("/update_weights_from_disk", {"model_path": "folder"}, "the native backend"),
        ("/v1/load_lora_adapter", {"lora_name": "name", "lora_path": "folder"}, "enable_lora"),
        ("/start_weight_update", None, "weight_transfer_config"),
        ("/sleep?level=1", None, "enable_sleep_mode"),
    ],
)
def test_what_vllm_is_not_given_is_refused_by_name(server, route, body, cause):
    response = server.http.post(route, json=body)
    assert response.status_code == 400 and cause in response.text and server.healthy()
