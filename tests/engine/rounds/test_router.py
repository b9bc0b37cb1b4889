import asyncio
from dataclasses import replace

import pytest

from engine.errors import DraftLostError, RequestError
from engine.rounds.affinity import Affinity
from engine.rounds.link import LocalChannel
from engine.rounds.request import Output
from tests.support.engine import generation, run_all
from tests.support.scripted import Clock, ScriptedProposer, scripted_router, truth


def expected(prompt, count):
    return tuple(truth(prompt[0], len(prompt) + i) for i in range(count))


async def whole(request):
    return Output.join([output async for output in request.outputs()])


def test_past_the_queue_limit_a_request_is_refused_and_the_rest_finish():
    router, _ = scripted_router(max_waiting=3, max_running=2)
    requests = [router.submit(generation([i], 10)) for i in range(5)]
    with pytest.raises(RequestError, match="max_waiting_requests") as refusal:
        router.submit(generation([9], 10))
    assert refusal.value.status == 429
    run_all(router, [])
    assert [tuple(request.tokens[1:]) for request in requests] == [expected([i], 10) for i in range(5)]
    assert run_all(router, [generation([9], 10)])[0].tokens == expected([9], 10)


def test_admission_goes_by_the_prompt_and_not_by_max_tokens():
    router, _ = scripted_router(blocks=16)
    for i in range(10):
        router.submit(generation([i], 500))
    asyncio.run(router.run_round())
    assert router.occupancy.running == 10


def test_a_reader_that_never_reads_holds_up_nobody_and_loses_nothing():
    async def main():
        router, _ = scripted_router()
        rounds = asyncio.create_task(router.run())
        slow, quick = router.submit(generation([1], 50)), router.submit(generation([2], 300))
        assert (await whole(quick)).tokens == expected([2], 300)
        assert (await whole(slow)).tokens == expected([1], 50)
        rounds.cancel()

    asyncio.run(main())


@pytest.mark.parametrize("turns", range(12))
def test_a_request_can_leave_at_any_point_of_a_round(turns):
    async def main():
        router, _ = scripted_router(max_running=2)
        rounds = asyncio.create_task(router.run())
        staying, *leaving = (router.submit(generation([i] * n, 40, 3)) for i, n in enumerate([5, 1100, 5]))
        for _ in range(3 * turns):
            await asyncio.sleep(0)
        for request in leaving:
            router.cancel(request.id)
        assert (await whole(staying)).tokens == expected([0] * 5, 40)
        while router.busy or router.occupancy.held_blocks:
            await asyncio.sleep(0)
        assert router.target.scheduler.pool.held == 0
        assert not router.links[0].channel.proposer._first
        rounds.cancel()

    asyncio.run(main())


def test_a_request_that_crashes_the_target_fails_alone():
    def crashes(works):
        return any(work.entry.tokens[0] == 13 and len(work.entry.tokens) > 9 for work in works)

    async def main():
        router, _ = scripted_router(crashes=crashes)
        rounds = asyncio.create_task(router.run())
        before, poison, after = (router.submit(generation([first], 60)) for first in (1, 13, 2))
        with pytest.raises(RequestError, match="crashed the target"):
            await whole(poison)
        assert [(await whole(r)).tokens for r in (before, after)] == [expected([1], 60), expected([2], 60)]
        rounds.cancel()

    asyncio.run(main())


def test_a_resumed_request_goes_on_with_the_text_that_was_held_back():
    router, _ = scripted_router()
    (unstopped,) = run_all(router, [generation([1], 30)])
    stopping = replace(generation([1], 30), stop=(unstopped.text[9:12] + "never", unstopped.text[20:23]))
    (rest,) = run_all(router, [replace(stopping, resumed=unstopped.tokens[:11])])
    assert (rest.text, rest.ending.reason) == (unstopped.text[9:20], "stop")


def test_an_unknown_method_is_named():
    with pytest.raises(RequestError, match=r"'medusa'.*scripted"):
        scripted_router()[0].submit(generation([1], 5, method="medusa"))


def test_replicas_are_chosen_by_prefix_until_load_outweighs_it():
    affinity, prompt = Affinity(), list(range(400))
    assert affinity.rank(prompt, {"a": 1, "b": 0})[0] == "b"
    assert affinity.rank([*prompt[:350], 0, 0], {"a": 0, "b": 2})[0] == "b"
    assert affinity.rank(prompt[::-1], {"a": 0, "b": 1})[0] == "a"
    assert affinity.rank(prompt, {"a": 0, "b": 9})[0] == "a"


def test_a_request_that_keeps_crashing_the_draft_goes_on_without_it():
    router, _ = scripted_router()
    link, crashes = router.links[0], []

    class Fragile(LocalChannel):
        async def propose(self, asks, deadline):
            if any(ask.id == poison.id for ask in asks):
                crashes.append(link.connect(Fragile(ScriptedProposer(Clock(), lambda _: 0.75))))
                raise DraftLostError
            return await super().propose(asks, deadline)

    link.connect(Fragile(link.channel.proposer))
    poison = generation([13], 60, 3)
    (output,) = run_all(router, [poison])
    assert (len(output.tokens), len(crashes), output.ending.acceptance.drafts) == (60, 3, 0)
    assert run_all(router, [generation([1], 60, 3)])[0].ending.acceptance.accepted_tokens > 0
