"""Connections that break, and roles that go."""

import asyncio
from dataclasses import replace

import pytest

from engine.errors import RequestError
from engine.wire.remote_target import RemoteTarget
from engine.wire.router_client import RouterClient
from tests.support.engine import Engine, generation
from tests.support.wire import Answer, Replica, until

SAMPLING = {"temperature": 0.9, "seed": 2**64 - 1}


@pytest.fixture(scope="module")
def engines(tiny):
    return [Engine(tiny(), {"model": tiny(noise=0.1)}) for _ in range(2)]


@pytest.fixture(scope="module")
def expected(engines):
    return engines[0].tokens([[1]], 400, depth=0, **SAMPLING)[0]


async def under_way(client):
    answer = Answer(client, generation([1], 400, **SAMPLING))
    await until(lambda: len(answer.tokens) > 5)
    return answer


def test_a_draft_whose_connection_breaks_is_left_out_and_then_used_again(engines, expected):
    async def main():
        async with Replica(engines[0], slow=True) as replica:
            client, channel = await replica.ingress(), replica.rank.rank_server.runner.sessions
            answer = await under_way(client)
            replica.rank.call(lambda: channel["draft"].channel.release([7]))  # which its worker cannot read
            assert (await answer.whole()).tokens == expected
            assert replica.router.recorder.counts.get("fallbacks", "draft_lost") > 0
            await until(lambda: replica.router.target.can_draft("draft"))
            counts = (await (await under_way(client)).whole()).ending.acceptance
            assert 0 < counts.accepted_tokens < counts.draft_tokens
            await replica.idle()

    asyncio.run(main())


def test_ranks_that_a_new_router_has_taken_refuse_the_old_one(engines, expected):
    async def main():
        async with Replica(engines[0], slow=True) as replica:
            answer, target = await under_way(await replica.ingress()), replica.router.target
            await RemoteTarget("here").connect([replica.rank.address])
            await target.lost.wait()
            await target.connect([replica.rank.address])
            target.offer()
            assert (await answer.whole()).tokens == expected
            assert replica.router.recorder.counts.get("target_restarts") == 1
            await replica.idle()

    asyncio.run(main())


def test_a_request_moves_to_another_router_when_its_own_goes(engines, expected):
    async def main():
        async with Replica(engines[1], slow=True) as second:
            async with Replica(engines[0], slow=True) as first:
                client = await second.ingress(first)
                answer = await under_way(client)
                client.use([second.front.address])
            assert (await answer.whole()).tokens == expected
            assert 0 < second.router.recorder.counts.get("generation_tokens") < 400
            await second.idle()

    asyncio.run(main())


def test_a_router_that_drains_finishes_its_requests_and_gets_no_more(engines, expected):
    async def main():
        async with (
            Replica(engines[1], slow=True) as old,
            Replica(Engine(engines[0].spec.name, {"method": "ngram"})) as new,
        ):
            client = await old.ingress()
            answer = await under_way(client)
            client.use([old.front.address, new.front.address])
            await old.front.drain()
            assert answer.tokens == (await (await under_way(client)).whole()).tokens == expected
            assert [r.router.recorder.counts.get("generation_tokens") for r in (old, new)] == [400, 400]

    asyncio.run(main())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"top_k": 40.0}, "cannot read: Expected `int`, got `float`"),
        ({"temperature": None}, "cannot read"),
        ({"seed": 2**64}, "cannot be sent"),
        ({"cache_salt": "\ud800"}, "cannot be sent"),
        ({"logit_bias": object()}, "cannot be sent"),
        ({"repetition_penalty": float("nan")}, "out of range"),
    ],
)
@pytest.mark.parametrize("connected", [True, False])
def test_a_request_with_a_wrong_value_fails_alone(engines, expected, settings, cause, connected):
    good = generation([1], 400, **SAMPLING)
    bad = replace(good, id="bad", sampling=replace(good.sampling, **settings))

    async def main():
        async with Replica(engines[0], slow=True) as replica:
            client = await replica.ingress() if connected else RouterClient("here")
            before, wrong, after = (Answer(client, each) for each in (good, bad, replace(good, id="after")))
            client.use([replica.front.address])
            with pytest.raises(RequestError, match=cause) as refusal:
                await wrong.whole()
            assert refusal.value.status == 400
            assert (await before.whole()).tokens == (await after.whole()).tokens == expected
            counts = replica.router.recorder.counts
            assert (counts.get("finished", "abort"), counts.get("generation_tokens")) == (0, 800)
            client.close()
            await replica.idle()

    asyncio.run(main())


async def refused_with_503(answer, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        await answer.whole()
    assert refusal.value.status == 503


def test_requests_wait_for_a_restart_but_not_through_an_outage(engines, expected):
    async def main():
        async with Replica(engines[0], slow=True) as replica:
            client, target, listed = await replica.ingress(), replica.router.target, [replica.front.address]
            client.use(listed, "The weights have changed.")  # A replica that serves goes on regardless.
            running = await under_way(client)
            client.use(listed)
            target._lose("killed")
            replica.front.set_ready(False)
            await until(lambda: not client._serving())
            waiting = Answer(client, generation([2], 5))
            await until(lambda: waiting.items)
            assert not any(isinstance(item, RequestError) for item in running.items + waiting.items)

            client.use(listed, "The weights have changed.")
            for answer in (running, waiting, Answer(client, generation([3], 5))):
                await refused_with_503(answer, "failed to start again: The weights have changed.")
            assert not await client.ready()

            await target.connect([replica.rank.address])
            target.offer()
            replica.front.set_ready(True)
            client.use(listed)
            assert (await (await under_way(client)).whole()).tokens == expected
            await replica.idle()

    asyncio.run(main())


def test_an_ingress_that_is_stopping_ends_its_requests_with_an_error(engines):
    async def main():
        async with Replica(engines[0], slow=True) as replica:
            client = await replica.ingress()
            client.begin_stopping()
            running = await under_way(client)
            draining = asyncio.create_task(replica.front.drain())
            await until(lambda: not client._open())
            await refused_with_503(Answer(client, generation([2], 5)), "stopping")
            assert not isinstance(running.items[-1], RequestError)
            client.stop()
            await refused_with_503(running, "stopping")
            await draining
            await replica.idle()

    asyncio.run(main())


def test_an_ingress_knows_the_smallest_context_that_is_served(engines):
    async def main():
        short = Engine(engines[0].spec.name, {"method": "ngram"}, kv_cache_tokens=128)
        async with Replica(engines[0], slow=True) as first:
            assert RouterClient("here").max_model_len is None
            client, longest = await first.ingress(), first.router.target.info.max_model_len
            assert client.max_model_len == longest
            async with Replica(short) as second:
                client.use([first.front.address, second.front.address])
                await until(lambda: client.max_model_len == second.router.target.info.max_model_len < longest)
            await until(lambda: client.max_model_len == longest)

    asyncio.run(main())


def test_a_refusal_keeps_its_status_and_its_field(engines):
    async def main():
        async with Replica(engines[1], slow=True) as replica:
            with pytest.raises(RequestError, match="maximum context length") as refusal:
                await Answer(await replica.ingress(), generation([1], 10**6)).whole()
            assert (refusal.value.status, refusal.value.param) == (400, "max_tokens")
            assert refusal.value.code == "context_length_exceeded"

    asyncio.run(main())
