"""A tiny model on two replicas of two ranks, with little memory and a short queue."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import random_prompts, stock_greedy
from tests.support.server import Server, accepted, speculation, wait_for

KEY = "secret"
LONG = {"max_tokens": 200, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def server(tiny):
    args = {
        "model": tiny(),
        "tensor_parallel_size": 2,
        "num_replicas": 2,
        "kv_cache_tokens": 512,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 32,
        "max_waiting_requests": 6,
        "speculative_config": [
            {"model": tiny(noise=0.1), "num_speculative_tokens": 3, "draft_ahead": True},
            {"method": "suffix", "num_speculative_tokens": 3},
        ],
    }
    with Server(args, OUTRIDER_API_KEY=KEY).ready() as server:
        wait_for(lambda: len(server.pids("router")) == 2)
        yield server


def together(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def tokens(response):
    return tuple(response["choices"][0]["token_ids"])


def test_two_groups_share_one_draft(server):
    actors = server.stats()["actors"]
    assert sorted((a["replica"], a["rank"]) for a in actors if a["role"] == "target") == [
        (0, 0),
        (0, 1),
        (1, 0),
        (1, 1),
    ]
    assert len({actor["pid"] for actor in actors}) == len(actors) == 8


def test_every_route_but_health_needs_the_key(server):
    for header in ("x", "Bearer", "Bearer wrong", f"Basic {KEY}", "Bearer é".encode()):
        statuses = [
            server.http.get(route, headers={"Authorization": header}).status_code
            for route in ("/health", "/stats", "/metrics", "/v1/models")
        ]
        assert statuses == [200, 401, 401, 401]


def test_text_survives_preemption_and_counts_survive_the_metrics_actor(server, tiny):
    def counts():
        stats = server.stats()["speculation"]
        return [stats["num_drafts"], stats["num_draft_tokens"], stats["num_accepted_tokens"]]

    prompts, before = random_prompts(9), counts()
    responses = together(lambda prompt: server.ask(list(prompt), **LONG), prompts[:7])
    for prompt in prompts[7:]:
        (metrics,) = server.pids("metrics")
        os.kill(metrics, signal.SIGKILL)
        responses.append(server.ask(list(prompt), **LONG))
    assert [tokens(response) for response in responses] == stock_greedy(tiny(), prompts, 200)
    assert all(accepted(response) > 0 for response in responses)

    keys = ("num_spec_steps", "num_draft_tokens", "num_accepted_draft_tokens")
    sums = [was + sum(speculation(r)[key] for r in responses) for was, key in zip(before, keys, strict=True)]
    wait_for(lambda: counts() == sums)
    stats = server.stats()
    assert stats["requests"]["preemptions"] > 0
    assert stats["drafting_ahead"]["tries"] > 0
    assert sorted(stats["breakdowns"]["replica"]) == ["0", "1"]
    assert "NaN" not in server.http.get("/metrics").text


def test_a_seed_gives_the_same_text_on_either_replica(server):
    def rounds():
        replicas = server.stats()["breakdowns"]["replica"]
        return [replicas.get(index, {"num_rounds": 0})["num_rounds"] for index in "01"]

    fields, before = LONG | {"max_tokens": 60, "temperature": 0.9, "seed": 4}, rounds()
    responses = together(lambda _: server.ask("a", **fields), range(4))
    assert {tokens(r) for r in responses} == {
        tokens(server.ask("a", **fields, speculation={"num_speculative_tokens": 0}))
    }
    assert all(after > was for after, was in zip(rounds(), before, strict=True))
    assert accepted(responses[0]) > 0


def test_a_prompt_returns_to_the_replica_that_has_its_prefix(server):
    first, second = ([token] * 190 for token in (1, 2))
    wait_for(lambda: server.idle())
    together(lambda prompt: server.ask(prompt, max_tokens=40, ignore_eos=True), [first, second])
    for prompt in (first, second, second, first):
        assert (
            server.ask([*prompt, 9], max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"] == 160
        )


def test_a_burst_gets_right_answers_or_429(server, tiny):
    prompts = random_prompts(48, seed=1)
    responses = together(lambda prompt: server.post(list(prompt), **LONG | {"max_tokens": 60}), prompts)
    assert {response.status_code for response in responses} == {200, 429}
    for response, expected in zip(responses, stock_greedy(tiny(), prompts, 60), strict=True):
        if response.status_code == 200:
            assert tokens(response.json()) == expected
        else:
            assert (response.headers["Retry-After"], response.json()["error"]["type"]) == (
                "1",
                "rate_limit_error",
            )


@pytest.mark.parametrize("stream", [True, False])
def test_clients_that_leave_are_cancelled_wherever_they_were(server, stream):
    """Each replica has room for one of these at a time: the rest are queued or in prefill."""

    def admitted():
        requests = server.stats()["requests"]
        return requests["running"] + requests["waiting"] + sum(requests["finished"].values())

    before = server.stats()["requests"]["finished"]
    for wave, awaited in enumerate([0, 3, 6, 6, 6, 6]):
        fields = LONG | {"max_tokens": 250, "stream": stream, "speculation": {"num_speculative_tokens": 1}}
        prompts = [[wave * 6 + index + 36 * stream] * 260 for index in range(6)]
        enough = admitted() + awaited
        with server.abandoned([fields | {"prompt": prompt, "temperature": 2} for prompt in prompts]):
            wait_for(lambda enough=enough: admitted() >= enough)
        wait_for(server.idle, 20)
    after = server.stats()["requests"]["finished"]
    assert after["abort"] - before.get("abort", 0) >= 16


def test_an_interrupt_finishes_the_streams_and_leaves_no_process(server):
    stream = server.stream("a", **LONG)
    next(stream)
    server.process.send_signal(signal.SIGTERM)
    assert list(stream)[-1]["usage"]["completion_tokens"] == 200
    assert server.process.wait(60) == 0
    wait_for(lambda: not server.family(), 30)
