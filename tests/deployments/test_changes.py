"""Replicas come and go, actors die and the draft is swapped, while answers and counts hold."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import Server, accepted, serve_config, speculation, wait_for

FIELDS = {"max_tokens": 900, "ignore_eos": True, "return_token_ids": True, "temperature": 0.9, "seed": 1}


@pytest.fixture(scope="module")
def server(tiny):
    scaling = {"max_replicas": 2, "target_ongoing_requests": 3, "upscale_delay_s": 0, "downscale_delay_s": 4}
    args = {
        "model": tiny(),
        "autoscaling_config": scaling | {"look_back_period_s": 2, "metrics_interval_s": 0.5},
        "speculative_config": {"model": tiny(noise=0.1), "num_speculative_tokens": 2},
    }
    with Server(args).ready() as server:
        yield server


@pytest.fixture(scope="module")
def expected(server):
    return server.ask("a", **FIELDS, speculation={"num_speculative_tokens": 0})["choices"][0]["token_ids"]


def disturbed(server, disturb):
    stream = server.stream("a", **FIELDS)
    chunks = [next(stream) for _ in range(5)]
    disturb()
    return [
        token for chunk in [*chunks, *stream] for choice in chunk["choices"] for token in choice["token_ids"]
    ]


def drafting(server):
    return accepted(server.ask("a", **FIELDS | {"max_tokens": 20})) > 0


@pytest.mark.parametrize("role", ["draft", "target", "router"])
def test_a_stream_outlives_any_role(server, expected, role):
    (victim,), targets = server.pids(role), server.pids("target")
    assert disturbed(server, lambda: os.kill(victim, signal.SIGKILL)) == expected
    wait_for(lambda: server.pids(role) not in ([], [victim]) and drafting(server))
    assert (server.pids("target") == targets) == (role != "target")


def test_a_stalled_draft_is_left_out_until_it_answers(server, expected):
    (draft,), before = server.pids("draft"), server.stats()["fallbacks"].get("draft_lost", 0)
    try:
        assert disturbed(server, lambda: os.kill(draft, signal.SIGSTOP)) == expected
    finally:
        os.kill(draft, signal.SIGCONT)
    assert server.stats()["fallbacks"]["draft_lost"] > before
    wait_for(lambda: drafting(server))
    assert server.pids("draft") == [draft]


def test_the_draft_is_swapped_live_and_a_bad_one_is_reported(server, expected, tiny):
    def swap(model):
        override = {
            "name": "Draft",
            "user_config": {"speculative_config": {"model": model, "num_speculative_tokens": 3}},
        }
        config = serve_config(server.args, server.port, deployments=[override])
        server.run_python(
            f"from deployments.internals import *; deploy(ServeDeploySchema.model_validate({config}))"
        )

    def answers_until(condition):
        assert server.ask("a", **FIELDS | {"max_tokens": 50})["choices"][0]["token_ids"] == expected[:50]
        return condition(server.stats())

    others = server.pids("target"), server.pids("router")
    swap(tiny())
    wait_for(
        lambda: answers_until(
            lambda stats: [a["model"] for a in stats["actors"] if a["role"] == "draft"] == [tiny()]
        )
    )
    swap("/no/such/draft")
    wait_for(
        lambda: answers_until(
            lambda stats: "/no/such/draft" in (stats["replicas"][0]["proposer_error"] or "")
        )
    )
    assert speculation(server.ask("a", **FIELDS | {"max_tokens": 21}))["acceptance_histogram"] == [0, 0, 0, 5]
    assert (server.pids("target"), server.pids("router")) == others


def test_counts_stay_exact_as_replicas_come_and_go(server, expected):
    def client(_):
        drafts = 0
        while not done:
            response = server.ask("a", **FIELDS | {"max_tokens": 100})
            assert response["choices"][0]["token_ids"] == expected[:100]
            drafts += speculation(response)["num_spec_steps"]
        return drafts

    before, done = server.stats()["speculation"]["num_drafts"], False
    with ThreadPoolExecutor(6) as pool:
        clients = pool.map(client, range(6))
        try:
            wait_for(lambda: "1" in server.stats()["breakdowns"]["replica"], 180)
        finally:
            done = True
        drafts = sum(clients)
    wait_for(lambda: len(server.pids("router")) == 1)
    os.kill(server.pids("metrics")[0], signal.SIGKILL)
    wait_for(lambda: server.pids("router"))
    assert server.stats()["speculation"]["num_drafts"] == before + drafts
