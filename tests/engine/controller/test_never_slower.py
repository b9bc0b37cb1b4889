"""`auto` against plain decoding on simulated hardware, with prefill and from a cold start."""

import statistics
from dataclasses import replace

import pytest

from engine.controller.calibration import CONFIDENCE_LEVELS
from engine.controller.costs import PassTimeCurve
from engine.controller.pruning import paying_nodes
from engine.controller.timing import TimingEstimator
from engine.messages import Budget
from engine.tree import Tree
from tests.support.engine import generation, run_all
from tests.support.scripted import gpu_pass, scripted_router
from tests.support.world import CPU, GPU, Traffic, World


@pytest.mark.parametrize("rate", [0.75, 0.02], ids=["good draft", "useless draft"])
@pytest.mark.parametrize("prompt", [50, 2000])
@pytest.mark.parametrize("clients", [1, 4, 8, 32, 256])
@pytest.mark.parametrize("machine", [CPU, GPU], ids=["cpu", "gpu"])
def test_auto_keeps_the_throughput_of_plain_decoding(machine, clients, prompt, rate):
    traffic, requests = Traffic(clients, prompt, rate=rate), max(24, 3 * clients // 2)
    drafted = World(machine).draft()
    speedup = drafted.serve(traffic, requests).overall / World(machine).serve(traffic, requests).overall
    assert speedup >= 0.97
    if (clients, prompt, rate) == (1, 50, 0.75):
        total = drafted.router.recorder.counts.total
        assert speedup > 1.4 and 0 < total.accepted_tokens < total.draft_tokens


def test_requests_without_speculation_do_not_make_the_others_pay_for_more_probes():
    traffic, slowness = Traffic(rate=0.02, answer=60), []
    world, plain = World(CPU).draft(), World(CPU).serve(traffic, 1).overall
    for _ in range(30):
        world.serve(replace(traffic, depth=0), 4)
        slowness.append(plain / world.serve(traffic, 1).overall)
    assert 1 / statistics.mean(slowness) > 0.98
    assert world.router.recorder.counts.total.draft_tokens


@pytest.mark.parametrize("clients", [1, 8])
def test_where_the_cost_model_is_wrong_the_measurement_wins(clients):
    """Each call to this draft slows the next pass by far more than its rows explain."""
    machine, traffic = replace(GPU, interference=2.5), Traffic(clients)
    world, plain = World(machine).draft(), World(machine).serve(traffic, 20 * clients).overall
    first, later = (world.serve(traffic, 20 * clients).overall / plain for _ in range(2))
    assert first >= 0.85 and later >= 0.96


def test_auto_drafts_beside_a_request_whose_fixed_depth_allows_no_plain_round():
    router, _ = scripted_router(cost=gpu_pass)
    _, auto = run_all(router, [generation([1] * 4, 2000, 1), generation([2] * 4, 2000)])
    assert auto.ending.acceptance.drafts > 0.9 * auto.ending.acceptance.rounds


def test_requests_with_a_fixed_depth_leave_no_debt_to_those_with_auto():
    world, traffic = World(CPU).draft(), Traffic(prompt=400)
    world.serve(replace(traffic, depth=16), 8)
    assert world.serve(traffic, 8).decoding > 1.3 * World(CPU).serve(traffic, 8).decoding


def test_a_server_with_a_fixed_depth_learns_what_a_plain_round_costs():
    """Every pass has a cost that the start did not time, and it hardly shows in the large ones."""
    machine, traffic = replace(CPU, request=0.006), Traffic(8, answer=300)
    world, estimates = World(machine).draft(depth=8), []
    timing = world.router.controller.timing

    def observe(measured, may_speculate):
        TimingEstimator.observe(timing, measured, may_speculate)
        estimates.extend([timing.plain_seconds(8)] * (measured.batch == 8))

    timing.observe = observe
    world.serve(traffic, 36)
    real = machine.target.seconds([(1, 200)] * 8) + 8 * machine.request
    assert statistics.mean(estimates) == pytest.approx(real, rel=0.05)
    total = world.router.recorder.counts.total
    assert 0.94 * total.rounds < total.drafts < total.rounds


def test_the_reported_speedup_of_a_short_run_counts_what_each_request_costs():
    machine, traffic = replace(CPU, request=0.008), Traffic(8, prompt=20, answer=96)
    world = World(machine).draft(depth=8)
    real = world.serve(traffic, 48).decoding / World(machine).serve(traffic, 48).decoding
    counts = world.stats()["speculation"]
    assert counts["plain_equivalent_seconds"] / counts["speculative_seconds"] == pytest.approx(real, rel=0.1)


def test_the_reported_speedup_counts_the_drafts_prefill():
    world, traffic = World(CPU).draft(slowness=3), Traffic(prompt=400, answer=60, depth=2)
    real = world.serve(traffic, 8).decoding / World(CPU).serve(traffic, 8).decoding
    speculation = world.stats()["speculation"]
    assert speculation["speedup"] == pytest.approx(real, rel=0.05)
    assert speculation["draft_prefill_seconds"] > 0.3 * speculation["speculative_seconds"]


def test_a_draft_reads_no_prompts_for_a_small_batch_that_queued_requests_will_soon_fill():
    machine = replace(CPU, target=replace(CPU.target, read=0.1, row=0.007))
    world, burst = World(machine).draft(), Traffic(32, prompt=80, answer=32)
    world.serve(Traffic(prompt=80), 4)
    assert world.router.recorder.counts.total.speedup > 1.5
    assert world.serve(burst, 32).overall >= 0.97 * World(machine).serve(burst, 32).overall


def test_passes_that_drafts_have_slowed_do_not_build_up_in_the_cost_of_a_plain_pass():
    costs = PassTimeCurve({1: 0.006, 64: 0.007}, 64)
    for _ in range(5000):
        for _ in range(10):
            costs.observe(4, 0.02)
        costs.observe(1, 0.006, is_first_plain_pass=True)
    assert costs(1) == pytest.approx(0.006)


@pytest.mark.parametrize(("draft", "target"), [(40, 1), (1, 1.5), (40, 1.5)])
def test_timings_from_a_busy_start_do_not_keep_speculation_off(draft, target):
    """The draft was timed `draft` times too slow, and the target `target` times more with each row."""
    world, traffic = World(CPU).draft(), Traffic()
    (handle,), timed = world.router.handles, world.router.target.info.pass_seconds
    handle.pass_seconds = PassTimeCurve(
        {n: draft * each for n, each in handle.info.pass_seconds.items()}, CPU.max_rows
    )
    slowed = {n: target ** min(n, 5) * each for n, each in timed.items() if n <= 8}
    world.router.controller.timing.pass_seconds = PassTimeCurve(slowed, CPU.max_rows)
    world.serve(traffic, 6)
    assert world.serve(traffic, 8).overall > 0.95 * World(CPU).draft().serve(traffic, 8).overall


def test_requests_without_speculation_do_not_lower_the_price_of_time():
    world = World(CPU).draft()
    world.serve(Traffic(), 4)
    world.serve(Traffic(depth=0), 2)
    assert world.router.controller.timing.speedup(1) > 1.5


def test_a_plain_round_is_timed_when_short_answers_come_one_at_a_time():
    """The round that drops an ended request computes nothing, and must not pass for a plain one."""
    world, kinds = World(CPU).draft(depth=12), []
    world.router.controller.time_round = lambda _, measured: kinds.append("P" if measured.is_plain else "d")
    for _ in range(40):
        world.serve(Traffic(answer=30, rate=0.9), 1)
    assert len(kinds) > 150 and max(map(len, "".join(kinds).split("P"))) < 45


@pytest.mark.parametrize(("confidence", "drafted", "verified"), [(0.75, 4, 3), (0.95, 7, 7)])
def test_a_tree_does_not_end_just_past_a_step_in_the_cost_of_a_pass(confidence, drafted, verified):
    """The fourth node begins a new tile, and the next three are then almost free."""
    budget = Budget(8, (0.05,) * 3 + (0.25,) * 4, stepped_prices=(0.05, 0.05, 0.05, 0.85, 0.05, 0.05, 0.05))
    tree = Tree.chain(range(drafted), [confidence] * drafted)
    assert len(paying_nodes(tree, budget, [0.0] * CONFIDENCE_LEVELS, round_number=1)) == verified
