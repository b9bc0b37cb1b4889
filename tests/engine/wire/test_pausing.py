"""A replica on the real wire that is drained, paused and given other weights."""

import asyncio
from dataclasses import replace

import pytest
from msgspec import structs

from engine.errors import RequestError
from engine.serving_state import WEIGHTS_CHANGED, WeightsVersion
from tests.support.engine import Engine, generation
from tests.support.models import random_prompts, stock_greedy
from tests.support.wire import Answer, Replica, Trainer, until

(PROMPT,) = random_prompts(1, 40, 40)


@pytest.fixture(scope="module")
def engine(tiny):
    return Engine(tiny(), {"model": tiny(noise=0.05)})


async def change(replica, **changes):
    state = replica.router.state
    replica.front.set_state(structs.replace(state, sequence=state.sequence + 1, **changes))
    await replica.front.settle()


async def begun(client, count=200, **options):
    answer = Answer(client, generation(PROMPT, count, **options))
    await until(lambda: answer.tokens)
    return answer


@pytest.mark.parametrize("depth", [0, 3, "auto"])
@pytest.mark.parametrize("kv_epoch", [0, 1])
def test_a_kept_request_stands_still_in_idle_time_and_then_goes_on(engine, tiny, depth, kv_epoch):
    async def main():
        async with Replica(engine, slow=True) as replica, Trainer() as trainer:
            replica.router.trainers, client = {"draft": trainer.teacher}, await replica.ingress()
            kept = await begun(client, depth=depth)
            await change(replica, pause_mode="keep", kv_epoch=kv_epoch)
            late, (request,) = Answer(client, generation(PROMPT, 4)), replica.router.requests.values()
            length = len(request.tokens)
            await until(lambda: trainer.classroom.idle_seconds() > 0.1 and len(kept.tokens) == length - 40)
            assert len(request.tokens) == length < 240 and not late.items
            await change(replica, weights=WeightsVersion("other"))
            await change(replica, pause_mode=None)
            whole, (expected,) = await kept.whole(), stock_greedy(tiny(), (PROMPT,), 200)
            assert (whole.tokens, (await late.whole()).tokens) == (expected, expected[:4])
            assert len({each.weights for each in kept.items if each.weights}) == 2
            await replica.idle()

    asyncio.run(main())


def test_a_drain_finishes_the_replies_that_have_begun_and_holds_the_others(engine):
    async def main():
        async with Replica(engine, slow=True) as replica:
            client = await replica.ingress()
            first = Answer(client, replace(generation(PROMPT, 200), group="reply"))
            await until(lambda: first.tokens)
            draining = asyncio.create_task(change(replica, transition="draining"))
            await asyncio.sleep(0)
            sibling = Answer(client, replace(generation(PROMPT, 4), group="reply"))
            held, left = (Answer(client, generation(PROMPT, 4)) for _ in range(2))
            client.cancel(left.id)
            await draining
            old = [(await each.whole()).weights for each in (first, sibling)]
            await change(replica, transition="frozen", weights=WeightsVersion("new", "new"), cache_epoch=1)
            assert not held.items
            await change(replica, transition="")
            output = await held.whole()
            assert old[0] == old[1] != output.weights and not output.cached_tokens and not left.items
            await replica.idle()

    asyncio.run(main())


def test_an_abort_ends_running_and_waiting_requests_with_what_they_have(engine, tiny):
    async def main():
        async with Replica(engine, slow=True) as replica:
            client = await replica.ingress()
            running = await begun(client)
            waiting = [Answer(client, replace(generation(PROMPT, 200), stream=False)) for _ in range(70)]
            await until(lambda: all(each.items for each in waiting))
            await change(replica, pause_mode="abort")
            outputs, (expected,) = (
                [await each.whole() for each in (running, *waiting)],
                stock_greedy(tiny(), (PROMPT,), 200),
            )
            assert {each.ending.reason for each in outputs} == {"abort"} and not outputs[-1].tokens
            assert all(each.tokens == expected[: len(each.tokens)] for each in outputs)
            await change(replica, pause_mode=None)
            await replica.idle()

    asyncio.run(main())


def test_an_answer_is_not_resumed_on_other_weights(engine):
    async def main():
        async with Replica(engine, slow=True) as replica:
            answer = await begun(client := await replica.ingress())
            await change(replica, transition="frozen")
            replica.front._listener.dismiss(*replica.front._ingresses)
            replica.router.cancel(answer.id)
            await change(replica, weights=WeightsVersion("new", "new"), transition="")
            with pytest.raises(RequestError) as raised:
                await answer.whole()
            assert raised.value.code == WEIGHTS_CHANGED and client.state.weights.lineage == "new"
            await replica.idle()

    asyncio.run(main())
