"""What the real router counts, on a scripted target and clock."""

import pytest

from engine.stats.counts import Counts
from engine.stats.kinds import KindLimit, TrafficKind
from tests.support.traffic import Deployment, Wave

MAX_KINDS = 449  # the last limit, and the kind with no fields


def rows(deployment):
    return deployment.stats()["breakdowns"]["proposer"]


def test_a_proposers_row_has_only_its_own_tokens_and_cost():
    both, alone = Deployment().draft(slowness=0.2).lookup(), Deployment().draft(slowness=0.2)
    for deployment in (both, alone):
        deployment.serve(Wave(0.9, tokens=200, times=5))
    lookup, draft, total = rows(both)["suffix"], rows(both)["draft"], both.stats()["speculation"]
    assert 0 < draft["num_accepted_tokens"] < draft["num_draft_tokens"]
    assert lookup["num_rounds"] == draft["num_rounds"] == total["num_rounds"] > 4 * lookup["num_drafts"] > 0
    assert lookup["num_emitted_tokens"] == lookup["num_rounds"] + lookup["num_accepted_tokens"]
    # One token more in every fifth round, on a row that is free; the draft's passes are not its cost.
    assert (lookup["tokens_per_round"], lookup["speedup"]) == pytest.approx((1.2, 1.2), abs=0.04)
    assert draft["speedup"] == pytest.approx(rows(alone)["draft"]["speedup"], rel=0.1)
    assert draft["speedup"] > 1.8


@pytest.mark.parametrize("batch", [1, 3])
def test_the_row_of_a_lone_proposer_is_the_total(batch):
    deployment = Deployment().draft()
    deployment.serve(Wave(batch=batch), Wave(depth=8, batch=batch))
    row, total = rows(deployment)["draft"], deployment.stats()["speculation"]
    assert row == {key: pytest.approx(value) for key, value in total.items()}


@pytest.mark.parametrize("batch", [1, 4])
def test_two_drafts_with_shares_are_compared_each_at_its_own_cost(batch):
    deployment = Deployment().draft("quick", 0.02, share=(0, 0.5), depth=2)
    deployment.draft("slow", 0.5, share=(0.5, 1), depth=2).serve(Wave(batch=batch, times=24 // batch))
    quick, slow = rows(deployment)["quick"], rows(deployment)["slow"]
    assert quick["num_rounds"] + slow["num_rounds"] == deployment.stats()["speculation"]["num_rounds"]
    assert quick["tokens_per_round"] == pytest.approx(slow["tokens_per_round"], rel=0.1)
    assert quick["speedup"] > 1.3 * slow["speedup"]


def test_a_draft_that_the_controller_does_without_is_shown_as_switched_off():
    deployment = Deployment().draft("good").draft("slow", 0.9).lookup()
    deployment.serve(Wave(method="good"), Wave(method="slow", tokens=150))
    shown = {name: each["switched_off"] for name, each in deployment.stats()["proposers"].items()}
    assert shown == {"good": False, "slow": True}


def test_the_guesses_of_a_lookup_count_for_requests_that_no_model_serves():
    deployment = Deployment().draft().lookup()
    deployment.serve(Wave(method="suffix"))
    assert deployment.stats()["speculation"]["guesses"] == rows(deployment)["suffix"]["guesses"] > 5


def test_untagged_traffic_and_speed():
    deployment = Deployment().draft()
    idle = deployment.stats()["speed"]
    assert idle["tokens_per_second"] is idle["time_to_first_token"]["p95"] is None
    seconds = deployment.serve(Wave(tag="code", tokens=41), Wave(tokens=21, times=2))
    deployment.idle(1000)
    stats = deployment.stats()
    assert (
        stats["untagged"]["num_emitted_tokens"]
        == stats["breakdowns"]["tag"]["code"]["num_emitted_tokens"]
        == 40
    )
    assert stats["speed"]["busy_tokens_per_second"] == pytest.approx(83 / seconds)
    assert stats["speed"]["time_to_first_token"]["count"] == 3


def test_quantiles_of_a_histogram():
    counts = Counts()
    counts.observe("wait", 0.07, 9)
    counts.observe("wait", 1.5)
    assert [counts.quantile("wait", share) for share in (0.45, 0.95)] == pytest.approx([0.075, 1.75])


def test_kinds_are_bounded_and_lose_no_round():
    deployment = Deployment().draft()
    waves = [Wave(depth=1 + n % 61, tag=str(n % 37), temperature=n % 5 / 2, tokens=3) for n in range(700)]
    deployment.serve(*waves)
    stats = deployment.stats()
    assert 256 < len(stats["kinds"]) <= MAX_KINDS
    assert sum(kind["num_rounds"] for kind in stats["kinds"]) == stats["speculation"]["num_rounds"]
    limit, kinds = KindLimit(), [TrafficKind(str(n), "1", tag="a") for n in range(1000)]
    admitted = list(map(limit.admit, kinds))
    assert (len(set(admitted)), list(map(limit.admit, kinds))) == (MAX_KINDS, admitted)
