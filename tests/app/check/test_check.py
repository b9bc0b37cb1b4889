"""`outrider check` against a verifier that is sound, and against ones made lossy on purpose."""

import json

import pytest
from click.testing import CliRunner

from app.check.speculation_check import CheckedAnswer, SpeculationCheck
from app.cli.main import main
from app.server_client import ServerClient
from tests.support.engine import Engine
from tests.support.local import LocalServer


@pytest.fixture
def server(tiny):
    with LocalServer(Engine(tiny(), {"model": tiny(noise=0.2)}).favour_speculation()) as server:
        yield server


def check(server, *more):
    return CliRunner().invoke(main, ["check", "--url", server.url, "--num-prompts", "3", *more])


def test_a_sound_verifier_passes(server):
    result = check(server, "--json")
    comparisons = json.loads(result.stdout)["comparisons"]
    assert (result.exit_code, len(comparisons), {each["outcome"] for each in comparisons}) == (
        0,
        12,
        {"same"},
    )
    assert sum(each["accepted"] for each in comparisons) > 50


@pytest.mark.parametrize("only_when_sampling", [False, True])
def test_a_verifier_that_also_takes_a_runner_up_fails(server, only_when_sampling):
    sampler = server.engine.target.rank.decoder.sampler
    strict = sampler.best

    def lenient(logits, places, count):
        tokens, scores = strict(logits, places, 2)
        nodes = {(id(place.text), *place.path) for place in places}
        for row, place in zip(tokens, places, strict=True):
            lax = place.sampling.temperature > 0 or not only_when_sampling
            if lax and (id(place.text), *place.path, int(row[1])) in nodes:
                row[0] = row[1]
        return tokens[:, :1], scores[:, :1]

    sampler.best = lenient
    result = check(server)
    assert result.exit_code == 1
    assert "by more than rounding explains" in result.stderr
    faults = [line for line in result.stdout.splitlines() if "fault" in line]
    assert any("temperature 0," in line for line in faults) != only_when_sampling


def test_a_verifier_that_leaves_a_branchs_keys_out_of_place_fails(server):
    server.engine.target.rank.decoder.cache.move = lambda moves: None
    assert check(server).exit_code == 1


def test_a_near_tie_is_told_from_a_fault(server):
    def outcome(tokens, logprobs):
        plain = CheckedAnswer(3, [5, 6, 7], [-1.0, -0.7, -2.0], 0)
        return SpeculationCheck(ServerClient(server.url, None), 3)._compare(
            plain, CheckedAnswer(3, tokens, logprobs, 1), 0.0, 0
        )[:2]

    assert outcome([5, 9, 1], [-1.0, -0.7001, -5.0]) == ("near_tie", 1)
    assert outcome([5, 9, 1], [-1.0, -0.9, -5.0]) == ("fault", 1)
    assert outcome([5, 6], [-1.0, -0.7]) == ("fault", 2)


def test_it_does_not_pass_without_evidence(tiny):
    with LocalServer(Engine(tiny(), {"method": "ngram", "prompt_lookup_min": 32})) as server:
        result = check(server, "--max-tokens", "4")
    assert (result.exit_code, "No drafted token was accepted" in result.stderr) == (1, True)
    assert "Cannot reach" in check(server).stderr
