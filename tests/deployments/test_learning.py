"""A tiny draft learns from its traffic and takes over, while the text stays the same."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import pytest
import yaml

from tests.support.files import open_to_others
from tests.support.learning import learning_pair, narrow_prompts
from tests.support.server import Server, speculation, wait_for

FIELDS = {"max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
UNSEEN = narrow_prompts(16, seed=1000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("learned")


@pytest.fixture(scope="module")
def server(tiny, folder):
    target, draft = learning_pair(tiny)
    proposer = {"model": draft, "name": "own", "num_speculative_tokens": 4, "learn": {"folder": str(folder)}}
    with Server({"model": target, "dtype": "float32", "speculative_config": proposer}).ready() as server:
        wait_for(lambda: server.pids("trainer"))
        yield server


def ask(server, prompts, **fields):
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda prompt: server.ask(list(prompt), **FIELDS, **fields), prompts))


def probe(server):
    """The answers to unseen prompts, greedy and seeded, and the draft tokens accepted in the greedy ones."""
    greedy = ask(server, UNSEEN, speculation={"learn": False})
    seeded = ask(server, UNSEEN[:4], temperature=0.8, seed=3, speculation={"learn": False})
    accepted, drafted = (
        sum(speculation(each)[key] for each in greedy)
        for key in ("num_accepted_draft_tokens", "num_draft_tokens")
    )
    return [each["choices"][0]["token_ids"] for each in greedy + seeded], accepted, drafted


def learning(server):
    return server.stats()["learning"]["proposers"]["own"]


def depth(server):
    return server.stats()["replicas"][0]["proposers"][0]["num_speculative_tokens"]


@pytest.fixture(scope="module")
def untrained(server):
    texts, accepted, drafted = probe(server)
    assert 0 < accepted < drafted
    return texts, accepted


def has_learned(server, untrained):
    (texts, accepted, _), (expected, at_first) = probe(server), untrained
    assert texts == expected
    return accepted > 1.5 * at_first


def test_private_requests_are_not_learned_from(server, untrained):
    ask(server, narrow_prompts(8), cache_salt="private")
    ask(server, narrow_prompts(1, seed=1))
    assert wait_for(lambda: learning(server)["buffered"]) == 1


def teach(server):
    batches = count(2)
    wait_for(
        lambda: ask(server, narrow_prompts(48, next(batches))) and learning(server)["buffered"] >= 100, 120
    )
    wait_for(lambda: server.stats()["learning"]["promotions"] or learning(server)["state"] == "down", 120)
    assert learning(server)["error"] is None


def test_it_learns_and_takes_over(server, untrained, folder):
    teach(server)
    wait_for(lambda: has_learned(server, untrained))
    assert "outrider_learning_promotions_total" in server.http.get("/metrics").text
    assert not open_to_others(folder)


@pytest.mark.soak
def test_what_it_has_learned_outlives_its_trainer_and_its_supervisor(server, untrained, folder):
    (texts, at_first), learned = untrained, partial(has_learned, server, untrained)
    teach(server)
    wait_for(learned)
    (trainer,), promotions = server.pids("trainer"), server.stats()["learning"]["promotions"]
    os.kill(trainer, signal.SIGKILL)
    assert learned()
    wait_for(lambda: learned() and server.pids("trainer") not in ([], [trainer]), 120)

    config = yaml.safe_load((server.home / "config.yaml").read_text())
    args = config["applications"][0]["args"]
    args["speculative_config"]["num_speculative_tokens"] = 5
    (server.home / "new.yaml").write_text(yaml.safe_dump(config))
    refused = server.update("new.yaml", "--max-num-seqs", 3, "--dtype", "half")
    assert refused.returncode == 1 and "in: dtype, max_num_seqs." in refused.stderr and depth(server) == 4
    assert server.update("new.yaml").returncode == 0 and depth(server) == 5

    # A new supervisor keeps that update, and finds the best version in the folder, as a new server does.
    drafts = server.pids("draft")
    os.kill(*server.replicas("Draft"), signal.SIGKILL)
    wait_for(lambda: set(server.pids("draft")) - set(drafts) and learned(), 120)
    assert server.stats()["learning"]["promotions"] >= promotions > 0
    assert {path.name for path in folder.rglob("*") if path.is_file()} == {
        "learning.json",
        "lock",
        "overlay.safetensors",
    }
    assert depth(server) == 5 and not open_to_others(folder)

    # The trainer is held, as requests would hold it, so the draft's failed restart must show the loss.
    (trainer,), (draft,) = wait_for(lambda: server.pids("trainer")), wait_for(lambda: server.pids("draft"))
    os.kill(trainer, signal.SIGSTOP)
    shutil.rmtree(folder)
    os.kill(draft, signal.SIGKILL)
    wait_for(lambda: server.pids("draft") not in ([], [draft]) and learning(server)["version"] == 0, 120)
    now, accepted, drafted = probe(server)
    assert now == texts and 0 < accepted < min(drafted, 1.5 * at_first)
    assert "version " not in server.http.get("/doctor").text
