"""Requests share the seats, however many choices each has."""

import asyncio
import random
from dataclasses import replace

import pytest

from engine.errors import RequestError
from engine.native.request_queue import GRACE_PASSES
from engine.rounds import admission
from tests.support.engine import Engine, Inbox, generation, run_all, run_rounds
from tests.support.scripted import scripted_router, truth


def choices(group, count, max_tokens, prompt=(1,), depth=0, **sampling):
    return [
        replace(generation(prompt, max_tokens, depth, seed=n, **sampling), group=group) for n in range(count)
    ]


def advance(router, rounds=10**4, until=lambda: False):
    async def main():
        for count in range(rounds):
            if until() or not router.busy:
                return count
            await router.run_round()
        return rounds

    return asyncio.run(main())


def assert_whole(inbox, requests):
    for request in requests:
        places = range(request.prompt_length, len(request.tokens))
        assert not request.remaining
        assert inbox.whole(request).tokens == tuple(truth(request.tokens[0], place) for place in places)


@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize(
    ("limit", "prompt", "passes"),
    [({"max_running": 8}, 5, 4), ({"blocks": 24}, 5, 5), ({"blocks": 64}, 500, 16)],
    ids=["seats", "memory", "much memory"],
)
def test_a_short_request_starts_within_a_few_passes_behind_many_long_choices(limit, prompt, passes, depth):
    router, _ = scripted_router(**limit)
    inbox, crowd = Inbox(router), list(map(router.submit, choices("crowd", 128, 60, depth=depth)))
    advance(router, 5)
    assert router.occupancy.waiting > 60
    short = router.submit(generation([2] * prompt, 8, depth))
    assert advance(router, until=lambda: short.decoding) <= passes
    assert advance(router, until=lambda: short.ending) <= 12
    run_rounds(router)
    assert_whole(inbox, [short, *crowd])
    assert router.target.scheduler.pool.held == 0


def test_a_short_request_does_not_wait_for_every_prompt_of_a_batch():
    router, _ = scripted_router()
    for first in range(40):
        router.submit(replace(generation([first] * 1000, 1), group="batch"))
    advance(router, 3)
    short = router.submit(generation([99], 5))
    assert advance(router, until=lambda: short.decoding) <= 3


def test_crowds_end_up_with_equal_shares_and_then_leave_each_other_alone():
    router, _ = scripted_router(max_running=12)
    inbox, crowds = Inbox(router), []
    for name in "abc":
        crowds.append(list(map(router.submit, choices(name, 20, 150))))
        advance(router, 10)
        assert [sum(r.decoding for r in crowd) for crowd in crowds] == [12 // len(crowds)] * len(crowds)
    run_rounds(router)
    assert router.recorder.counts.get("preemptions") == 6 + 4
    assert_whole(inbox, [request for crowd in crowds for request in crowd])


def test_a_run_of_short_requests_takes_a_seat_away_only_now_and_then():
    router, _ = scripted_router(max_running=4)
    crowd, rounds = list(map(router.submit, choices("crowd", 8, 2000))), 0
    for _ in range(40):
        rounds += advance(router, 3)
        short = router.submit(generation([2], 2, 0))
        rounds += advance(router, until=lambda short=short: short.ending)
    assert 0 < router.recorder.counts.get("preemptions") <= 1 + rounds // 32
    advance(router, 35)
    assert sum(request.decoding for request in crowd) == 4


def test_a_queue_behind_a_long_prompt_costs_nobody_a_seat():
    router, _ = scripted_router()
    list(map(router.submit, choices("crowd", 4, 100)))
    advance(router, 1)
    assert router.occupancy.running == 4
    run_all(router, [generation([first] * 3000, 2) for first in (2, 3)])
    assert router.recorder.counts.get("preemptions") == 0


@pytest.mark.parametrize("waiting_choices", [1, 3])
@pytest.mark.parametrize("count", [1, 6])
def test_no_choice_is_held_up_by_a_request_that_waits_for_memory(count, waiting_choices):
    router, _ = scripted_router(blocks=256)
    inbox, decoding = Inbox(router), router.submit(generation([1] * 4200, 300, 0))
    waiting = list(map(router.submit, choices("waiting", waiting_choices, 5, [2] * 4200)))
    advance(router, 20)
    added, send = [], router.target.send
    router.target.send = lambda step: (added.extend(each.id for each in step.step.added), send(step))
    short = list(map(router.submit, choices("short", count, 100, [3] * 10)))
    assert advance(router, until=lambda: all(request.ending for request in short)) <= 103
    assert decoding.decoding and not waiting[0].decoding
    assert router.recorder.counts.get("preemptions") == 0 and len(added) == len(set(added))
    advance(router, until=lambda: decoding.ending)
    assert advance(router, until=lambda: waiting[0].decoding) <= 10
    run_rounds(router)
    assert_whole(inbox, [decoding, *waiting, *short])


def test_endless_choices_do_not_starve_a_request_that_they_overtook():
    router, _ = scripted_router(blocks=256)
    inbox, decoding = Inbox(router), router.submit(generation([1] * 4200, 60, 0))
    waiting = router.submit(generation([2] * 7800, 5, 0))
    advance(router, 15)
    crowd = list(map(router.submit, choices("crowd", 64, 200, [3] * 10)))
    advance(router, until=lambda: decoding.ending)
    assert sum(request.decoding for request in crowd) > 16
    assert advance(router, until=lambda: waiting.decoding) <= GRACE_PASSES + 18
    run_rounds(router)
    assert_whole(inbox, [decoding, waiting, *crowd])


def test_one_request_cannot_fill_the_queue_for_the_others():
    router, _ = scripted_router(max_running=2, max_waiting=6)
    *fitting, extra = choices("crowd", 9, 5)
    list(map(router.submit, fitting))
    with pytest.raises(RequestError, match="max_waiting_requests"):
        router.submit(extra)
    list(map(router.submit, [*choices("pair", 2, 5), *choices(None, 6, 5)]))
    with pytest.raises(RequestError, match="max_waiting_requests"):
        router.submit(generation([1], 5))


@pytest.mark.parametrize("group", ["crowd", None])
def test_a_step_adds_only_so_many_tokens(monkeypatch, group):
    monkeypatch.setattr(admission, "STEP_TOKENS", 2000)
    router, _ = scripted_router()
    added, send = [], router.target.send
    router.target.send = lambda step: (added.append(len(step.step.added)), send(step))
    assert len(run_all(router, choices(group, 20, 3, [1] * 1000))) == sum(added) == 20
    assert max(added) == 2


def test_a_prompt_that_does_not_fit_is_not_looked_up_in_every_pass():
    router, _ = scripted_router(blocks=12)
    pool, tries = router.target.scheduler.pool, []
    admit, pool.admit = pool.admit, lambda *args: (tries.append(1), admit(*args))[1]
    run_all(router, [generation([1] * 100, 200, 0), generation([2] * 300, 2, 0)])
    assert len(tries) <= 4


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_arrivals_departures_and_crashes_ends_whole(seed):
    async def main():
        router, _ = scripted_router(max_running=6, blocks=luck.choice([10, 99]), crashes=crashes)
        inbox, rounds, requests = Inbox(router), asyncio.create_task(router.run()), []
        for name in range(25):
            prompt, count = [name] * luck.choice([1, 40, 150]), luck.choice([1, 1, 2, 9])
            requests += map(router.submit, choices(str(name), count, luck.randint(1, 60), prompt, name % 3))
            for _ in range(luck.randrange(12)):
                await asyncio.sleep(0)
            if not (leaving := luck.choice(requests)).ending and name % 2:
                router.cancel(leaving.id)
                requests.remove(leaving)
        for _ in range(20000):
            if (router.busy or router.occupancy.held_blocks) and not rounds.done():
                await asyncio.sleep(0)
        assert_whole(inbox, requests)
        assert router.target.scheduler.pool.held == 0
        rounds.cancel()

    def crashes(works):
        return next(passes) in (20, 21, 70)

    luck, passes = random.Random(seed), iter(range(10**6))
    asyncio.run(main())


def test_a_choice_that_gave_up_its_seat_goes_on_with_the_same_text(tiny):
    crowd = choices("crowd", 6, 60, (5, 6, 7), 3, temperature=0.9, frequency_penalty=0.2)
    expected = [output.tokens for output in run_all(Engine(tiny()).router, crowd)]
    engine = Engine(tiny(), {"model": tiny(noise=0.1)}, max_num_seqs=4)
    inbox, requests = Inbox(engine.router), list(map(engine.router.submit, crowd))
    advance(engine.router, 5)
    list(map(engine.router.submit, choices(None, 2, 5)))
    run_rounds(engine.router)
    assert [inbox.whole(request).tokens for request in requests] == expected
    assert (engine.counts.get("preemptions"), engine.held_blocks) == (2, 0)
    assert 0 < engine.counts.total.accepted_tokens < engine.counts.total.draft_tokens
