"""Replicas come and go, actors die and the draft is swapped, while answers and counts hold."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise
from pathlib import Path

import pytest

from tests.support.server import Server, accepted, speculation, wait_for

FIELDS = {"max_tokens": 1000, "ignore_eos": True, "return_token_ids": True, "temperature": 0.9, "seed": 1}
ONLY_PLACE = {"resources": {"spare": 1}}  # as with one GPU for the draft


@pytest.fixture(scope="module")
def server(tiny):
    scaling = {"max_replicas": 2, "target_ongoing_requests": 3, "upscale_delay_s": 0, "downscale_delay_s": 4}
    args = {
        "model": tiny(),
        "api_server_count": 2,
        "autoscaling_config": scaling | {"look_back_period_s": 2, "metrics_interval_s": 0.5},
        "speculative_config": {"model": tiny(noise=0.1), "num_speculative_tokens": 2},
    }
    with Server(args, RAY_OVERRIDE_RESOURCES='{"CPU": 1, "spare": 1}').ready() as server:
        yield server


@pytest.fixture(scope="module")
def expected(server):
    return server.ask("a", **FIELDS, speculation={"num_speculative_tokens": 0})["choices"][0]["token_ids"]


def disturbed(server, disturb):
    """The tokens of two seeded streams that are disturbed early on, and the longest pause in either."""
    streams = [server.stream("a", **FIELDS) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        starts = list(pool.map(lambda stream: [next(stream) for _ in range(3)], streams))
    assert server.stats()["requests"]["running"] == 2
    disturb()

    def finish(start, stream):
        times, chunks = zip(*((time.monotonic(), chunk) for chunk in chain(start, stream)), strict=True)
        tokens = [token for chunk in chunks for choice in chunk["choices"] for token in choice["token_ids"]]
        return tokens, max(after - before for before, after in pairwise(times))

    with ThreadPoolExecutor(2) as pool:
        tokens, pauses = zip(*pool.map(finish, starts, streams), strict=True)
    return list(tokens), max(pauses)


def drafting(server):
    return accepted(server.ask("a", **FIELDS | {"max_tokens": 20})) > 0


def lost_rounds(server):
    return server.stats()["fallbacks"].get("draft_lost", 0)


@pytest.mark.parametrize("role", ["draft", "target", "router", "metrics"])
def test_streams_outlive_any_role(server, expected, role):
    (victim,), targets, lost = server.pids(role), server.pids("target"), lost_rounds(server)
    tokens, pause = disturbed(server, lambda: os.kill(victim, signal.SIGKILL))
    assert tokens == [expected] * 2
    assert role != "draft" or (pause <= 2 and lost_rounds(server) > lost)
    wait_for(lambda: server.pids(role) not in ([], [victim]) and drafting(server))
    wait_for(lambda: server.pids("target"))
    assert (server.pids("target") == targets) == (role != "target")


def test_streams_outlive_a_supervisor_and_the_workers_that_go_with_it(server, expected):
    (victim,) = server.replicas("Target")
    assert disturbed(server, lambda: os.kill(victim, signal.SIGKILL))[0] == [expected] * 2
    wait_for(lambda: drafting(server), 120)


def test_a_draft_that_stalls_for_ten_seconds_is_left_out_until_it_answers(server, expected):
    (draft,) = wait_for(lambda: server.pids("draft"))
    lost, began = lost_rounds(server), time.monotonic()
    try:
        tokens, pause = disturbed(server, lambda: os.kill(draft, signal.SIGSTOP))
        time.sleep(max(0, began + 10 - time.monotonic()))
    finally:
        os.kill(draft, signal.SIGCONT)
    assert (tokens, pause <= 2) == ([expected] * 2, True)
    assert lost_rounds(server) > lost
    wait_for(lambda: drafting(server))
    assert server.pids("draft") == [draft]


def ended(server, pids):
    return not set(pids) & {process.pid for process in server.family()}


@pytest.mark.parametrize(
    "roles", [pytest.param(["target", "metrics"], marks=pytest.mark.soak), ["router", "draft"]], ids="+".join
)
def test_stalled_actors_are_ended_and_replaced(server, expected, roles):
    victims = [wait_for(lambda role=role: server.pids(role))[0] for role in roles]
    tokens, _ = disturbed(server, lambda: [os.kill(victim, signal.SIGSTOP) for victim in victims])
    assert tokens == [expected] * 2
    wait_for(lambda: ended(server, victims), 40)
    wait_for(lambda: drafting(server) and all(map(server.pids, roles)))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stalled"])
def test_either_ingress_can_go(server, expected, fault):
    def answered():
        lines = server.http.get("/metrics").text.splitlines()
        counts = [line for line in lines if line.startswith("http_requests_total") and "completions" in line]
        return sum(float(line.rpartition(" ")[2]) for line in counts)

    def ask(_):
        return server.ask("a", **FIELDS | {"max_tokens": 20})["choices"][0]["token_ids"]

    wait_for(lambda: len(server.replicas("Ingress")) == 2)
    victim, before = min(server.replicas("Ingress")), answered()
    os.kill(victim, fault)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(8))) == [expected[:20]] * 8
    wait_for(lambda: ended(server, [victim]), 40)
    wait_for(lambda: answered() >= before + 8 and server.idle())


def test_the_draft_is_swapped_live_and_comes_back_if_its_successor_is_bad(server, expected, tiny, tmp_path):
    def only(model):
        return {"model": model, "num_speculative_tokens": 3} | ONLY_PLACE

    def answer_until(condition):
        def holds():
            assert server.ask("a", **FIELDS | {"max_tokens": 50})["choices"][0]["token_ids"] == expected[:50]
            return condition(server.stats())

        wait_for(holds, 120)

    def drafts(stats):
        return [actor["model"] for actor in stats["actors"] if actor["role"] == "draft"]

    def reports(cause):
        return lambda stats: cause in (stats["replicas"][0]["proposer_error"] or "")

    def always_right(_):
        response = server.ask("a", speculation={"num_speculative_tokens": 3}, **FIELDS | {"max_tokens": 21})
        return speculation(response)["acceptance_histogram"] == [0, 0, 0, 5]

    others = wait_for(lambda: server.pids("target")), wait_for(lambda: server.pids("router"))
    with ThreadPoolExecutor(1) as pool:
        swap = pool.submit(server.change_proposers, only(tiny()))
        answer_until(lambda _: swap.done())
        swap.result()
    assert always_right(None)
    answer_until(lambda stats: drafts(stats) == [tiny()])
    working = server.pids("draft")
    assert "/no/such/draft" in server.refused_change(only("/no/such/draft"))
    answer_until(reports("/no/such/draft"))
    assert (always_right(None), server.pids("draft")) == (True, working)

    # This one fails only as it loads, when the working draft has had to give up its place.
    broken = shutil.copytree(tiny(), tmp_path / "broken")
    os.truncate(broken / "model.safetensors", (broken / "model.safetensors").stat().st_size - 1000)
    server.deploy_proposers(only(str(broken)))
    answer_until(reports(str(broken)))
    answer_until(always_right)
    assert ended(server, working)
    assert str(broken) in server.http.get("/doctor").text

    # Serve hands the refused config to the next supervisor too.
    working = wait_for(lambda: server.pids("draft"))
    os.kill(*server.replicas("Draft"), signal.SIGKILL)
    wait_for(lambda: ended(server, working))
    answer_until(lambda stats: always_right(stats) and reports(str(broken))(stats))
    assert (server.pids("target"), server.pids("router")) == others


def test_the_depth_changes_and_a_rival_gets_its_share_with_no_worker_restarted(server, expected, tiny):
    pids = {role: server.pids(role) for role in ("draft", "target", "router")}
    rival = {"model": tiny(noise=0.3), "name": "rival", "share": 0.5, "num_speculative_tokens": 2}
    server.change_proposers([{"model": tiny(), "num_speculative_tokens": 5} | ONLY_PLACE, rival])
    assert len(server.stats()["replicas"][0]["proposers"]) == 2
    responses = [server.ask("a", **FIELDS | {"max_tokens": 25}) for _ in range(24)]
    assert all(response["choices"][0]["token_ids"] == expected[:25] for response in responses)
    assert {speculation(response)["num_spec_tokens"] for response in responses} == {2, 5}
    compared = server.stats()["breakdowns"]["proposer"]
    assert (
        1
        < compared["rival"]["mean_acceptance_length"]
        < compared[f"draft_model:{Path(tiny()).name}"]["mean_acceptance_length"]
    )
    assert all(set(pids[role]) <= set(server.pids(role)) for role in pids)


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
