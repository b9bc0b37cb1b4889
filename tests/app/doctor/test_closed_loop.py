"""Follows the doctor's advice on simulated hardware, and measures whether the promise comes true."""

import random
import statistics
from dataclasses import dataclass, replace

import pytest

from app.doctor.server import diagnose_server
from tests.support.world import CPU, GPU, Traffic, World

pytestmark = pytest.mark.xdist_group("closed_loop")
WORKLOADS = 200


@dataclass(frozen=True)
class Followed:
    seed: int
    setting: dict
    promised: float | None
    gained: float
    advised_next: list
    throughput_over_promise: float | None


def workload(seed):
    chance = random.Random(seed)
    pick, world = chance.choice, World(chance.choice([CPU, GPU]), seed)
    world.draft(slowness=pick([0.3, 1, 1, 4]))
    traffic = Traffic(
        clients=pick([1, 1, 1, 2, 4, 8]),
        prompt=pick([20, 100, 400]),
        answer=pick([60, 100]),
        rate=pick([0.1, 0.4, 0.6, 0.75, 0.85]),
        depth=pick(["auto", 1, 2, 4, 8, 16]),
    )
    rival = pick([None, None, "suffix", "stranger"])
    if rival == "suffix":
        world.lookup(pick([0.05, 0.3]), pick([0.3, 0.7]))
    elif rival:
        world.draft(rival, pick([0.5, 2]), pick([0.3, 0.7]))
    if rival:  # Some other requests have shown how the first draft does.
        world.serve(replace(traffic, depth="auto", method="draft"), requests(traffic))
    return world, replace(traffic, method=rival)


def requests(traffic):
    return max(8, 3 * traffic.clients)


def advice(stats, earlier=None):
    return [
        finding
        for finding in diagnose_server(stats, earlier).findings
        if "num_speculative_tokens" in finding.setting
    ]


def follow(seed):
    world, traffic = workload(seed)
    before = world.serve(traffic, requests(traffic))
    stats = world.stats()
    for finding in advice(stats):
        if (
            traffic.method
            and traffic.method not in finding.message.partition(" than ")[2] + finding.message[:30]
        ):
            continue  # This is about the other requests.
        setting = finding.setting
        changed = replace(
            traffic, depth=setting["num_speculative_tokens"], method=setting.get("method", traffic.method)
        )
        after = [world.serve(changed, requests(traffic)) for _ in range(2)]
        gained = statistics.harmonic_mean([each.decoding for each in after]) / before.decoding
        throughput = statistics.harmonic_mean([each.overall for each in after]) / before.overall
        # With a rival, the period also has requests that the change leaves as they are.
        promise = not traffic.method and finding.throughput_gain
        again = [each.setting for each in advice(world.stats(), stats)]
        yield Followed(
            seed, setting, finding.predicted_gain, gained, again, throughput / promise if promise else None
        )


@pytest.fixture(scope="module")
def followed():
    return [each for seed in range(WORKLOADS) for each in follow(seed)]


def test_the_gain_is_within_a_tenth_of_the_promise(followed):
    ratios = [each.gained / each.promised for each in followed if each.promised]
    assert len(ratios) > WORKLOADS / 2
    assert sum(abs(ratio - 1) <= 0.1 for ratio in ratios) >= 0.95 * len(ratios)


def test_the_throughput_with_prefill_is_within_a_tenth_of_its_promise(followed):
    ratios = [each.throughput_over_promise for each in followed if each.throughput_over_promise]
    assert len(ratios) > WORKLOADS / 5
    assert sum(abs(ratio - 1) <= 0.1 for ratio in ratios) >= 0.9 * len(ratios)


def test_every_kind_of_advice_is_given_and_none_loses(followed):
    kinds = {(each.setting["num_speculative_tokens"], "method" in each.setting) for each in followed}
    assert kinds == {(0, False), ("auto", False), ("auto", True)}
    assert [each for each in followed if each.gained < 1] == []


def test_asking_again_gives_no_new_advice(followed):
    assert [each for each in followed if each.advised_next] == []
