"""Connections that break, and roles that go."""

import asyncio

import pytest

from engine.errors import RequestError
from engine.wire.remote_target import RemoteTarget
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
        async with Replica(engines[0]) as replica:
            client, channel = await replica.ingress(), replica.router.links[0].channel
            answer = await under_way(client)
            channel.release([7])  # which its worker cannot read
            assert (await answer.whole()).tokens == expected
            assert replica.router.recorder.counts.get("fallbacks", "draft_lost") > 0
            await until(lambda: channel.available)
            counts = (await (await under_way(client)).whole()).ending.acceptance
            assert 0 < counts.accepted_tokens < counts.draft_tokens
            await replica.idle()

    asyncio.run(main())


def test_ranks_that_a_new_router_has_taken_refuse_the_old_one(engines, expected):
    async def main():
        async with Replica(engines[0]) as replica:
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
        async with Replica(engines[1]) as second:
            async with Replica(engines[0]) as first:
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
            Replica(engines[1]) as old,
            Replica(Engine(engines[0].spec.name, {"method": "ngram"})) as new,
        ):
            client = await old.ingress()
            answer = await under_way(client)
            client.use([old.front.address, new.front.address])
            await old.front.drain()
            assert answer.tokens == (await (await under_way(client)).whole()).tokens == expected
            assert [r.router.recorder.counts.get("generation_tokens") for r in (old, new)] == [400, 400]

    asyncio.run(main())


def test_a_refusal_keeps_its_status_and_its_field(engines):
    async def main():
        async with Replica(engines[1]) as replica:
            with pytest.raises(RequestError, match="maximum context length") as refusal:
                await Answer(await replica.ingress(), generation([1], 10**6)).whole()
            assert (refusal.value.status, refusal.value.param) == (400, "max_tokens")
            assert refusal.value.code == "context_length_exceeded"

    asyncio.run(main())
