"""The controller against a scripted target. Time is simulated, so these are exact."""

import asyncio

import pytest

from engine.controller.costs import PassTimeCurve, rising_steps
from engine.controller.proposer_handle import HandleOptions, ProposerHandle
from engine.stats.summary import counts_json
from proposers.ngram import NgramProposer
from tests.support.engine import generation, proposer_of, run_all
from tests.support.scripted import gpu_pass, memory_bound, scripted_router


def throughput(router, clock, concurrency, depth=None, tokens=200, prompt=4):
    began = clock.now
    outputs = run_all(router, [generation([i % 90] * prompt, tokens, depth) for i in range(concurrency)])
    return sum(len(output.tokens) for output in outputs) / (clock.now - began)


def test_never_slower_than_plain_at_any_load_and_back_when_it_drops():
    router, clock = scripted_router()
    speedups = [
        throughput(router, clock, n) / throughput(router, clock, n, depth=0) for n in (1, 4, 16, 64, 1)
    ]
    assert min(speedups) >= 0.97
    assert min(speedups[0], speedups[-1]) > 2
    assert router.recorder.counts.get("fallbacks", "load") > 0


# A pass of 6 ms and a draft step of 1 ms, beside which the trips to them are far from free.
GPU, DISTANT_GPU = ({"cost": gpu_pass, "slowness": 1 / 6, "trip": trip} for trip in (0.0005, 0.003))
BEST_DEPTHS = {0.3: (1, 2, 4), 0.6: (2, 3, 4), 0.9: (4, 6, 8, 10, 12)}  # by accuracy, on any of these


@pytest.mark.parametrize("accuracy", BEST_DEPTHS)
@pytest.mark.parametrize(
    ("device", "share"), [({}, 0.95), (GPU, 0.97), (DISTANT_GPU, 0.97)], ids=["cpu", "gpu", "distant"]
)
def test_auto_matches_the_best_fixed_depth_and_plain_decoding(accuracy, device, share):
    def speed(depth):
        return throughput(*scripted_router(lambda _: accuracy, **device), 1, depth, tokens=3000)

    auto = speed("auto")
    assert auto >= share * max(map(speed, BEST_DEPTHS[accuracy]))
    assert auto >= 0.97 * speed(0)


def test_a_short_pass_is_learned_apart_from_the_trip_to_it():
    router, clock = scripted_router(**DISTANT_GPU)
    router.handles.append(ProposerHandle(HandleOptions("ngram", "ngram"), NgramProposer(range(9, 10))))
    throughput(router, clock, 1, 3, tokens=500)  # With a lookup at a fixed depth, every round has a trip.
    timing = router.controller.timing
    assert (timing.pass_seconds(4), timing.round_trip(1)) == pytest.approx((gpu_pass(4), 0.003), rel=0.02)
    assert router.handles[0].overhead(1) == pytest.approx(0.003, rel=0.02)


def test_only_requests_whose_context_is_long_back_off():
    router, _ = scripted_router(
        lambda position: 0.85 if position <= 512 else 0.02, cost=lambda n: 0.1 + 0.01 * n
    )
    short, long = run_all(router, [generation([1] * 10, 450), generation([2] * 600, 450)])
    assert short.ending.acceptance.drafts > 0.9 * short.ending.acceptance.rounds
    assert short.ending.acceptance.mean_acceptance_length > 2.5
    assert long.ending.acceptance.drafts < 0.1 * long.ending.acceptance.rounds
    by_context = counts_json(router.recorder.counts)["breakdowns"]["context_length"]
    assert by_context["<=512"]["tokens_per_round"] > 2.5
    assert by_context["<=2048"]["tokens_per_round"] < 1.05


@pytest.mark.parametrize(
    ("accuracy", "slowness", "cause"),
    [(0.0, 0.05, "not_paying"), (0.0, 0.5, "not_paying"), (0.8, 1.0, "draft_too_slow")],
)
def test_a_useless_or_slow_draft_costs_almost_nothing(accuracy, slowness, cause):
    router, clock = scripted_router(lambda _: accuracy, slowness)
    throughput(router, clock, 1, 0, prompt=100)  # from here on the prompt is cached for both
    speeds = [throughput(router, clock, 1, prompt=100) for _ in range(5)]
    assert sum(speeds) / 5 >= 0.97 * throughput(router, clock, 1, 0, prompt=100)
    assert router.recorder.counts.get("fallbacks", cause) > 900


def test_a_request_does_not_pay_for_the_probes_that_others_went_without():
    router, clock = scripted_router(lambda _: 0.0, **DISTANT_GPU)
    throughput(router, clock, 1, tokens=300)
    plain = [throughput(router, clock, 1, 0, tokens=1500) for _ in range(4)]
    assert throughput(router, clock, 1, tokens=1500) >= 0.97 * max(plain)


def test_a_quick_draft_that_is_slow_to_reach_is_not_used():
    router, clock = scripted_router(lambda _: 0.4)
    proposer = proposer_of(router)
    propose = proposer.propose

    def far_away(asks):
        clock.now += 0.08
        return propose(asks)

    proposer.propose = far_away
    throughput(router, clock, 1)
    assert throughput(router, clock, 1, tokens=1000) >= 0.96 * throughput(router, clock, 1, 0, tokens=1000)


def test_a_few_unlucky_guesses_at_the_start_do_not_switch_a_good_draft_off():
    router, _ = scripted_router(lambda position: 0.0 if position < 10 else 0.7, **GPU)
    (output,) = run_all(router, [generation([1] * 4, 500)])
    assert output.ending.acceptance.tokens > 2 * output.ending.acceptance.rounds


def test_a_draft_whose_calls_grow_with_the_batch_serves_one_request_and_not_many():
    router, clock = scripted_router(**GPU)
    proposer = proposer_of(router)
    propose = proposer.propose

    def slow_host(asks):
        clock.now += 0.0006 * len(asks)
        return propose(asks)

    proposer.propose = slow_host
    many, one = (throughput(router, clock, n, tokens=800) / throughput(router, clock, n, 0) for n in (32, 1))
    assert (many >= 0.97, one > 1.4) == (True, True)


def test_costs_come_as_a_list_too():
    costs = PassTimeCurve({1: 0.1, 4: 0.12, 8: 0.2}, 64)
    assert costs.seconds_for_range(2, 20, 3) == pytest.approx([costs(rows) for rows in range(2, 63, 3)])


def test_probing_finds_a_draft_that_has_become_good():
    router, _ = scripted_router(lambda position: 0.0 if position < 250 else 0.9)
    (output,) = run_all(router, [generation([1], 500)])
    assert output.ending.acceptance.accepted_tokens > 140


def test_a_draft_that_was_timed_on_a_busy_machine_comes_into_use():
    router, clock = scripted_router()
    router.handles[0].pass_seconds = PassTimeCurve({1: 0.15, 8: 0.2}, 512)
    throughput(router, clock, 1, tokens=100)
    assert throughput(router, clock, 1) > 2 * throughput(router, clock, 1, depth=0)


@pytest.mark.parametrize(("tokens", "repays"), [(64, True), (8, False)])
def test_a_long_prompt_is_read_only_if_the_answer_can_repay_it(tokens, repays):
    router, clock = scripted_router()
    throughput(router, clock, 1)
    (output,) = run_all(router, [generation([7] * 1100, tokens)])
    assert (output.ending.acceptance.tokens > 2 * output.ending.acceptance.rounds) == repays


def test_a_stream_does_not_wait_after_its_first_token_for_the_draft_to_read_the_prompt():
    router, _ = scripted_router()
    request = router.submit(generation([7] * 1100, 200))
    while not request.decoding:
        asyncio.run(router.run_round())
    assert router.handles[0].num_uncomputed(request) == 1


def test_the_reported_speedup_is_the_real_one():
    router, clock = scripted_router()
    real = throughput(router, clock, 1, 3, tokens=1000) / throughput(router, clock, 1, 0, tokens=1000)
    assert router.recorder.counts.total.speedup == pytest.approx(real, rel=0.02)


def test_costs_recover_from_a_bad_start():
    costs = PassTimeCurve({1: 0.3, 2: 0.1, 4: 0.25, 8: 0.3}, 64)
    for _ in range(40):
        for rows in (1, 4, 8, 64):
            costs.observe(rows, memory_bound(rows))
    assert [costs(rows) for rows in (1, 4, 8, 64)] == pytest.approx([0.1, 0.1, 0.16, 1.28], rel=0.1)


def test_steps_are_evened_out():
    assert rising_steps([10, 10, 16, 18, 19, 24]) == [0, 3, 3, 3, 5]
