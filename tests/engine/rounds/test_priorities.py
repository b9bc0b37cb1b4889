"""Priorities through the real router, controller and scheduler, on a simulated clock."""

import asyncio
import random
from dataclasses import replace

import pytest

from engine.errors import RequestError
from engine.native.request_queue import PATIENCE_PASSES
from tests.support.engine import generation
from tests.support.scripted import scripted_router, truth
from tests.support.world import CPU, GPU, World


def submit(router, priority, prompt=20, answer=400, group=None):
    text = [random.Random(len(router.requests)).randrange(90) for _ in range(prompt)]
    return router.submit(
        replace(generation([len(router.requests) % 90, *text], answer), priority=priority, group=group)
    )


def rounds_until(router, condition):
    async def main():
        for count in range(20_000):
            if condition():
                return count
            await router.run_round()
        raise AssertionError("It never happened.")

    return asyncio.run(main())


def answered(request):
    return len(request.tokens) - request.prompt_length


@pytest.mark.parametrize(
    "target, prompt, group",
    [({}, 20, None), ({}, 20, "choices"), ({}, 2000, None), ({"blocks": 70}, 100, None)],
    ids=["slots", "one request's choices", "prefill", "memory"],
)
def test_an_urgent_request_starts_within_three_passes_beside_64_others(target, prompt, group):
    router, _ = scripted_router(max_running=64, **target)
    batch = [submit(router, 1, prompt, group=group) for _ in range(70)]
    rounds_until(router, lambda: answered(batch[0]) > 8)
    urgent = [submit(router, 0, 60, 30, group="urgent") for _ in range(3)]
    assert rounds_until(router, lambda: all(map(answered, urgent))) <= 3
    rounds_until(router, lambda: not router.busy)
    for each in (*urgent, *batch):  # Those that were preempted go on with the same text.
        assert each.tokens[-1] == truth(each.tokens[0], len(each.tokens) - 1) and not each.remaining


@pytest.mark.parametrize("machine, others", [(CPU, 64), (GPU, 250)], ids=["cpu", "gpu"])
def test_an_urgent_request_keeps_its_speedup_and_the_batch_most_of_its_own(machine, others):
    def speeds(priority):
        world = World(machine).draft()
        world._rates = type("Rates", (dict,), {"__missing__": lambda *_: 0.75})()
        batch = [submit(world.router, 1, answer=4000) for _ in range(others)]
        rounds_until(world.router, lambda: answered(batch[-1]) > 60)
        own = submit(world.router, priority, answer=300)
        rounds_until(world.router, lambda: answered(own))
        began, before = world.clock.steady, sum(map(answered, batch))
        rounds_until(world.router, lambda: own.ending)
        assert priority or 0 < own.acceptance.accepted_tokens < own.acceptance.draft_tokens
        return [tokens / (world.clock.steady - began) for tokens in (300, sum(map(answered, batch)) - before)]

    (urgent, beside_it), (alike, beside_that) = speeds(0), speeds(1)
    assert urgent > (2 if machine is CPU else 1.4) * alike and beside_it > 0.6 * beside_that


def test_an_endless_stream_of_urgent_requests_does_not_starve_the_others():
    router, _ = scripted_router(max_running=2)
    urgent = [submit(router, 0, answer=20) for _ in range(4)]
    batch = [submit(router, 5, answer=20) for _ in range(2)]

    def refill():
        while sum(not each.ending for each in urgent) < 4:
            urgent.append(submit(router, 0, answer=20))
        return all(each.ending for each in batch)

    assert 2 * PATIENCE_PASSES < rounds_until(router, refill) < 3 * PATIENCE_PASSES


def test_requests_go_by_priority_and_then_by_arrival():
    router, _ = scripted_router(max_running=1)
    requests, ended = [submit(router, priority, answer=3) for priority in (3, -1, 3, 0, -1)], []
    router.deliver = lambda news: ended.extend(name for name, output in news if output.ending)
    rounds_until(router, lambda: not router.busy)
    assert ended == [requests[index].id for index in (1, 4, 3, 0, 2)]


def test_a_queue_that_is_full_of_batch_work_takes_urgent_requests_up_to_a_limit():
    router, _ = scripted_router(max_running=2, max_waiting=2)
    for priority in (9, 8):
        for _ in range(4):
            submit(router, priority)
        with pytest.raises(RequestError, match="busy"):
            submit(router, priority)
    with pytest.raises(RequestError, match="busy"):
        submit(router, 0)
