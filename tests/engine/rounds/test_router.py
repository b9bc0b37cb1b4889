import asyncio
from dataclasses import replace

import pytest

from engine.errors import RequestError
from engine.rounds.affinity import PrefixAffinity
from tests.support.engine import FixedCosts, Inbox, generation, proposer_of, run_all, run_rounds, speculated
from tests.support.scripted import memory_bound, scripted_router, truth


def expected(prompt, count):
    return tuple(truth(prompt[0], len(prompt) + i) for i in range(count))


async def turns_until(condition):
    for _ in range(10_000):
        if condition():
            return
        await asyncio.sleep(0)
    pytest.fail("The rounds never got there.")


async def whole(inbox, request):
    await turns_until(lambda: inbox.ended(request))
    return inbox.whole(request)


def steps_sent(router):
    steps, send = [], router.target.send
    router.target.send = lambda step: (steps.append(step), send(step))
    return steps


def test_past_the_queue_limit_a_request_is_refused_and_the_rest_finish():
    router, _ = scripted_router(max_waiting=3, max_running=2)
    requests = [router.submit(generation([i], 10)) for i in range(5)]
    with pytest.raises(RequestError, match="max_waiting_requests") as refusal:
        router.submit(generation([9], 10))
    assert refusal.value.status == 429
    run_all(router, [])
    assert [tuple(request.tokens[1:]) for request in requests] == [expected([i], 10) for i in range(5)]
    assert speculated(requests)
    assert run_all(router, [generation([9], 10)])[0].tokens == expected([9], 10)


def test_admission_goes_by_the_prompt_and_not_by_max_tokens():
    router, _ = scripted_router(blocks=16)
    for i in range(10):
        router.submit(generation([i], 500))
    asyncio.run(router.run_round())
    assert router.occupancy.running == 10


def test_plain_decoding_needs_few_plans_and_no_pass_past_its_end():
    router, clock = scripted_router()
    steps = steps_sent(router)
    (output,) = run_all(router, [generation([1], 200, 0)])
    assert output.tokens == expected([1], 200)
    assert [plan.revises for plan in steps].count(False) == 3  # to prefill, to decode and to drop
    assert len(steps) < 10
    assert clock.now == pytest.approx(200 * memory_bound(1))


def test_a_target_that_runs_on_stops_at_a_stop_token():
    router, clock = scripted_router()
    text = expected([1], 30)
    place = max(map(text.index, text))
    (output,) = run_all(router, [generation([1], 200, 0, stop_token_ids=frozenset({text[place]}))])
    assert output.tokens == text[: place + 1]
    assert clock.now == pytest.approx((place + 1) * memory_bound(1))


def test_a_newcomer_waits_one_pass_for_a_target_that_runs_on_and_then_speculates():
    router, _ = scripted_router()
    inbox, plain = Inbox(router), router.submit(generation([1], 200, 0))
    for _ in range(5):
        asyncio.run(router.run_round())
    newcomer = router.submit(generation([2], 40, 3))
    for _ in range(2):
        asyncio.run(router.run_round())
    assert newcomer.decoding
    run_rounds(router)
    assert [inbox.whole(r).tokens for r in (plain, newcomer)] == [expected([1], 200), expected([2], 40)]
    assert speculated([newcomer])


def test_text_leaves_once_a_round_and_after_the_next_plan():
    router, _ = scripted_router()
    events = steps_sent(router)
    router.deliver = lambda news: events.append(len(news))
    router.handles[0].pass_seconds = FixedCosts(0.001, 0)
    requests = [router.submit(generation([first], 200, 2)) for first in range(4)]
    for _ in range(4):
        asyncio.run(router.run_round())
    # These rounds are slow enough for each to have a plan of its own.
    assert [event if isinstance(event, int) else "plan" for event in events] == ["plan", *["plan", 4] * 3]
    assert speculated(requests)


@pytest.mark.parametrize("turns", range(12))
def test_a_request_can_leave_at_any_point_of_a_round(turns):
    async def main():
        router, _ = scripted_router(max_running=2)
        inbox, rounds = Inbox(router), asyncio.create_task(router.run())
        staying, *leaving = (router.submit(generation([i] * n, 150, 3)) for i, n in enumerate([5, 1100, 5]))
        for _ in range(3 * turns):
            await asyncio.sleep(0)
        for request in leaving:
            router.cancel(request.id)
        lengths = [len(request.tokens) for request in leaving]
        assert (await whole(inbox, staying)).tokens == expected([0] * 5, 150)
        assert speculated([staying])
        await turns_until(lambda: not (router.busy or router.occupancy.held_blocks))
        assert [len(request.tokens) for request in leaving] == lengths
        assert router.target.scheduler.pool.held == 0
        assert not proposer_of(router)._first
        rounds.cancel()

    asyncio.run(main())


def test_a_request_that_crashes_the_target_fails_alone():
    def crashes(works):
        return any(work.request.tokens[0] == 13 and len(work.request.tokens) > 9 for work in works)

    async def main():
        router, _ = scripted_router(crashes=crashes)
        inbox, rounds = Inbox(router), asyncio.create_task(router.run())
        before, poison, after = (router.submit(generation([first], 60)) for first in (1, 13, 2))
        with pytest.raises(RequestError, match="crashed the target"):
            await whole(inbox, poison)
        others = [(await whole(inbox, request)).tokens for request in (before, after)]
        assert others == [expected([1], 60), expected([2], 60)]
        assert speculated([before]) and speculated([after])
        rounds.cancel()

    asyncio.run(main())


def test_a_resumed_request_goes_on_with_the_text_that_was_held_back():
    router, _ = scripted_router()
    (unstopped,) = run_all(router, [generation([1], 30)])
    stopping = replace(generation([1], 30), stop=(unstopped.text[9:12] + "never", unstopped.text[20:23]))
    (rest,) = run_all(router, [replace(stopping, resumed=unstopped.tokens[:11])])
    assert (rest.text, rest.ending.reason) == (unstopped.text[9:20], "stop")
    assert speculated([rest])


def test_an_unknown_method_is_named():
    with pytest.raises(RequestError, match=r"'medusa'.*scripted"):
        scripted_router()[0].submit(generation([1], 5, method="medusa"))


def test_replicas_are_chosen_by_prefix_until_load_outweighs_it():
    affinity, prompt = PrefixAffinity(), list(range(400))
    assert affinity.rank(prompt, {"a": 1, "b": 0})[0] == "b"
    assert affinity.rank([*prompt[:350], 0, 0], {"a": 0, "b": 2})[0] == "b"
    assert affinity.rank(prompt[::-1], {"a": 0, "b": 1})[0] == "a"
    assert affinity.rank(prompt, {"a": 0, "b": 9})[0] == "a"


def test_a_request_that_keeps_crashing_the_draft_goes_on_without_it():
    router, _ = scripted_router()
    proposer, crashes = proposer_of(router), []
    propose = proposer.propose

    def fragile(asks):
        if any(ask.id == poison.id for ask in asks):
            crashes.append(1)
            raise RuntimeError("scripted")
        return propose(asks)

    proposer.propose = fragile
    poison = generation([13], 60, 3)
    (output,) = run_all(router, [poison])
    assert (len(output.tokens), len(crashes), output.ending.acceptance.drafts) == (60, 3, 0)
    assert speculated(run_all(router, [generation([1], 60, 3)]))
