"""The admin routes of a whole deployment with two replicas of two ranks."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file

from deployments.target.staging import WEIGHTS_LOST
from tests.support.adapters import peft_greedy, trained_adapter
from tests.support.engine import Engine
from tests.support.models import random_prompts
from tests.support.server import Server, speculation, wait_for
from tests.support.trainer import GlooTrainer

PROMPTS = random_prompts(4, 40, 50)
SAMPLED = {"temperature": 0.7, "seed": 5, "ignore_eos": True, "return_token_ids": True}
LONG = 500


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return [trained_adapter(tiny(), tmp_path_factory.mktemp("adapter"), seed) for seed in range(2)]


@pytest.fixture(scope="module")
def server(tiny, adapters):
    args = {
        "model": tiny(),
        "served_model_name": "base",
        "tensor_parallel_size": 2,
        "num_replicas": 2,
        "speculative_config": {"model": tiny(noise=0.05), "num_speculative_tokens": 3},
        "lora_modules": [f"first={adapters[0]}"],
        "weight_transfer_config": {"backend": "gloo"},
        "enable_sleep_mode": True,
    }
    with Server(args, VLLM_SERVER_DEV_MODE="1", OUTRIDER_API_KEY="key").ready() as server:
        wait_for(lambda: len(server.pids("router")) == 2)
        yield server


@pytest.fixture(scope="module")
def fresh(tiny, second_rank):
    """The seeded answers of two ranks that were started on each set of weights."""
    sets = {name: tiny(noise=noise) for name, noise in (("old", 0.0), ("new", 0.1), ("newer", 0.12))}
    answers = {
        name: Engine(model, second_rank=second_rank).tokens(PROMPTS, LONG, temperature=0.7, seed=5)
        for name, model in sets.items()
    }
    return sets, answers


def post(server, route, **body):
    response = server.http.post(route, json=body or None)
    assert response.status_code == 200, response.text
    return response


def tokens_of(chunks):
    return tuple(token for chunk in chunks for choice in chunk["choices"] for token in choice["token_ids"])


def assert_serves(server, expected):
    """The prompts go to both replicas, with drafts and without. Returns the fingerprint."""
    fingerprints = set()
    for depth in (0, 3):
        wish = {"num_speculative_tokens": depth}
        reply = server.ask(list(map(list, PROMPTS)), max_tokens=24, speculation=wish, **SAMPLED)
        assert [tuple(choice["token_ids"]) for choice in reply["choices"]] == [each[:24] for each in expected]
        fingerprints.add(reply["system_fingerprint"])
    assert 0 < speculation(reply)["num_accepted_draft_tokens"] < speculation(reply)["num_draft_tokens"]
    (fingerprint,) = fingerprints
    return fingerprint


def running(server):
    """A stream that has begun, and its first chunk."""
    stream = server.stream(
        list(PROMPTS[0]), max_tokens=LONG, speculation={"num_speculative_tokens": 0}, **SAMPLED
    )
    return stream, next(stream)


def test_adapters_are_listed_loaded_and_unloaded_on_every_replica(server, tiny, adapters, tmp_path):
    copy = shutil.copytree(adapters[1], tmp_path / "copy")
    post(server, "/v1/load_lora_adapter", lora_name="second", lora_path=str(copy))
    shutil.rmtree(copy)
    cards = {each["id"]: each["parent"] for each in server.http.get("/v1/models").json()["data"]}
    assert cards == {"base": None, "first": "base", "second": "base"}
    for name, path in zip(("first", "second"), adapters, strict=True):
        reply = server.ask(list(map(list, PROMPTS)), model=name, max_tokens=8, **SAMPLED | {"temperature": 0})
        assert [tuple(each["token_ids"]) for each in reply["choices"]] == [
            peft_greedy(tiny(), path, p, 8) for p in PROMPTS
        ]
        assert reply["model"] == name
    for name, path, cause in [
        ("first", adapters[1], "already"),
        ("base", adapters[1], "base model"),
        ("x", tiny(), "PEFT"),
    ]:
        refusal = server.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": path})
        assert refusal.status_code == 400 and cause in refusal.text
    stream = server.stream(list(PROMPTS[0]), model="second", max_tokens=300, **SAMPLED)
    first = next(stream)
    post(server, "/v1/unload_lora_adapter", lora_name="second")
    assert len(tokens_of([first, *stream])) == 300
    assert server.post("a", model="second").status_code == 404
    stats = server.stats()
    assert (
        set(stats["breakdowns"]["adapter"]) == {"first", "second"}
        and len(stats["breakdowns"]["replica"]) == 2
    )


def test_running_requests_finish_on_the_old_weights_and_a_bad_update_changes_nothing(
    server, fresh, tiny, tmp_path
):
    (sets, answers), ranks = fresh, server.pids("target")
    original, cut = (
        assert_serves(server, answers["old"]),
        Path(shutil.copytree(sets["new"], tmp_path / "cut")),
    )
    os.truncate(cut / "model.safetensors", 100_000)
    for path, cause in [
        (cut, "cannot be read"),
        (tiny(intermediate_size=96), "differs"),
        ("/no/such", "no such"),
    ]:
        refusal = server.http.post("/update_weights_from_disk", json={"model_path": str(path)})
        assert refusal.status_code == 400 and cause in refusal.text
    post(server, "/update_weights_from_disk", model_path=sets["old"])
    assert assert_serves(server, answers["old"]) == original
    stream, first = running(server)
    assert post(server, "/update_weights_from_disk", model_path=sets["new"]).json()["success"]
    chunks = [first, *stream]
    assert tokens_of(chunks) == answers["old"][0] and {each["system_fingerprint"] for each in chunks} == {
        original
    }
    assert assert_serves(server, answers["new"]) != original and server.pids("target") == ranks


def test_a_pause_keeps_aborts_or_waits_for_what_is_running(server, fresh):
    sets, answers = fresh
    stream, first = running(server)
    post(server, "/pause?mode=keep&clear_cache=false")
    assert server.http.get("/is_paused").json() == {"is_paused": True}
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(assert_serves, server, answers["old"])
        post(server, "/update_weights_from_disk", model_path=sets["old"])
        assert not held.done()
        post(server, "/resume")
        *_, last = chunks = [first, *stream]
        assert first["system_fingerprint"] != last["system_fingerprint"] == held.result()
    assert len(tokens_of(chunks)) == LONG and tokens_of(chunks) not in (answers["old"][0], answers["new"][0])
    for route, reason in (("/pause", "abort"), ("/pause?mode=wait", "length")):
        stream, _ = running(server)
        post(server, route)
        assert list(stream)[-2]["choices"][0]["finish_reason"] == reason
        post(server, "/resume")


def test_resetting_the_prefix_cache(server):
    def cached():
        return server.ask(list(PROMPTS[1]), max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached()][1] == 32
    assert post(server, "/reset_prefix_cache").json() == {"success": True} and cached() == 0


def test_a_deep_sleep_outlasts_a_bad_update_and_ends_with_a_good_one(server, fresh, tiny):
    sets, answers = fresh
    post(server, "/sleep?level=2")
    assert post(server, "/wake_up?tags=weights").json()["status"] == "sleeping"
    assert (
        server.http.post("/update_weights_from_disk", json={"model_path": tiny(hidden_size=32)}).status_code
        == 400
    )
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": True}
    post(server, "/update_weights_from_disk", model_path=sets["new"])
    assert post(server, "/wake_up?tags=kv_cache").json()["status"] == "awake"
    assert_serves(server, answers["new"])
    stream, first = running(server)
    post(server, "/sleep?level=2&mode=keep")
    post(server, "/wake_up")
    assert tokens_of([first, *stream]) == answers["new"][0]


def test_a_trainers_weights_arrive_whole_or_not_at_all_and_outlive_a_rank(server, fresh):
    sets, answers = fresh
    named, before = load_file(Path(sets["newer"], "model.safetensors")), assert_serves(server, answers["new"])
    assert server.http.get("/get_world_size").json() == {"world_size": 4}
    assert server.http.post("/start_weight_update").status_code == 409
    trainer = GlooTrainer(server.http)
    refusal = trainer.update(named | {"model.norm.weight": named["model.norm.weight"][1:]})
    assert refusal.status_code == 400 and "model.norm.weight has the shape (63,)" in refusal.text
    post(server, "/start_weight_update")
    assert "broke off" in trainer.send(named, dies_after=20).text
    assert server.http.post("/finish_weight_update").status_code == 409
    assert assert_serves(server, answers["new"]) == before
    trainer = GlooTrainer(server.http)
    trainer.update(named).raise_for_status()
    assert (updated := assert_serves(server, answers["newer"])) != before
    trainer.update(named, lists=False).raise_for_status()
    adapted = server.ask(list(PROMPTS[0]), model="first", max_tokens=8, **SAMPLED)
    victims = [each["pid"] for each in server.stats()["actors"] if each["role"] == "target" and each["rank"]]
    stream, first = running(server)
    for pid in victims:
        os.kill(pid, signal.SIGKILL)
    assert tokens_of([first, *stream]) == answers["newer"][0]
    wait_for(lambda: len(set(server.pids("target")) - set(victims)) == 4, 120)
    assert assert_serves(server, answers["newer"]) == updated
    assert tokens_of([server.ask(list(PROMPTS[0]), model="first", max_tokens=8, **SAMPLED)]) == tokens_of(
        [adapted]
    )


def test_weights_that_were_lost_with_their_owner_are_not_replaced_by_the_original_ones(server, fresh):
    sets, answers = fresh
    os.kill(*server.replicas("Target"), signal.SIGKILL)
    refusal = wait_for(lambda: server.post("a").json().get("error"), 180)
    assert refusal["message"] == WEIGHTS_LOST
    assert not server.healthy()
    # Whoever is told to send the weights can do so at once, and the next request is served.
    post(server, "/update_weights_from_disk", model_path=sets["new"])
    assert_serves(server, answers["new"])
