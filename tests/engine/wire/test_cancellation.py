"""A request ends and frees its blocks whenever its client leaves. Each order is forced, not waited for."""

import asyncio
import itertools
import json
import threading
from dataclasses import replace

import pytest

from app.chat import output_grammar
from app.chat.chat_format import ChatFormat
from app.chat.prompt_tokenizer import PromptTokenizer
from app.config.server import ServerConfig
from app.grammar import schema_rules
from app.protocol.requests import StructuredOutputs
from tests.support.engine import Engine, generation
from tests.support.local import api_of, service_of
from tests.support.wire import Answer, Replica, until

ENDLESS = 500


@pytest.fixture(scope="module")
def engine(tiny):
    engine = Engine(tiny(), {"model": tiny(noise=0.1)}, max_num_batched_tokens=16, max_num_seqs=2)
    engine.target.rank.decoder.sampler.asynchronous = True  # as on a GPU, which queues passes early
    return engine


def before_call(owner, method, action, when=lambda *args: True):
    """Runs `action` just before the first such call."""
    original = getattr(owner, method)

    def hooked(*args):
        if when(*args):
            setattr(owner, method, original)
            action()
        return original(*args)

    setattr(owner, method, hooked)


async def assert_gone(replica, client, aborted):
    """The answer to a later request shows that the router has read all that came before."""
    counts = (await Answer(client, generation([9], 40, temperature=0.9)).whole()).ending.acceptance
    assert 0 < counts.accepted_tokens < counts.draft_tokens
    await replica.idle()
    finished = replica.router.recorder.counts
    assert (finished.get("finished", "abort"), finished.get("finished", "length")) == (aborted, 1)


MOMENTS = {
    "before its admission": lambda r: (r.router, "submit"),
    "before the target has it": lambda r: (r.router.target, "send", lambda plan: plan.step.added),
    "in prefill": lambda r: (r.router.target, "send", lambda plan: not (plan.step.added or plan.step.trees)),
    "before it is drafted for": lambda r: (
        r.router.target,
        "send",
        lambda plan: plan.orders and r.router._tracker.decoding,
    ),
    "while its plan is revised": lambda r: (r.router.target, "send", lambda plan: plan.revises),
    "while the target runs on": lambda r: (r.router.target, "send", lambda plan: plan.step.trees),
    "between a verdict and its text": lambda r: (r.router, "deliver"),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_cancellation_at_any_moment_ends_its_request(engine, moment):
    async def main():
        async with Replica(engine) as replica:
            client, left = await replica.ingress(), asyncio.Event()
            leaving = generation([1] * 60, ENDLESS, 0 if "runs on" in moment else 3, cache_salt=moment)
            owner, method, *when = MOMENTS[moment](replica)
            before_call(owner, method, lambda: (client.cancel(leaving.id), left.set()), *when)
            Answer(client, leaving)
            await left.wait()
            await assert_gone(replica, client, 1)

    asyncio.run(main())


@pytest.mark.parametrize(
    "order", [o for o in itertools.permutations("ABCabc") if o[0] == "A"][::4], ids="".join
)
def test_admissions_and_cancellations_in_any_order(engine, order):
    """A capital starts a request, and its small letter cancels it. Only two have seats."""

    async def main():
        async with Replica(engine) as replica:
            client = await replica.ingress()
            for letter in (*order, *"abc"):
                if letter.isupper():
                    Answer(client, replace(generation([1], ENDLESS), id=letter))
                else:
                    client.cancel(letter.upper())
            await assert_gone(replica, client, 3)

    asyncio.run(main())


def test_a_request_is_cancelled_while_its_grammar_compiles(engine):
    grammar = output_grammar.grammar(schema_rules.structure_rules(StructuredOutputs(regex="a+"), []))

    async def main():
        async with Replica(engine) as replica:
            client, compiling, go_on = await replica.ingress(), threading.Event(), threading.Event()
            before_call(replica.router._grammars, "_begin", lambda: (compiling.set(), go_on.wait()))
            before_call(replica.router, "cancel", go_on.set)
            answer = Answer(client, generation([1], ENDLESS, grammar=grammar))
            await asyncio.to_thread(compiling.wait)
            client.cancel(answer.id)
            await assert_gone(replica, client, 0)

    asyncio.run(main())


def test_the_requests_of_an_ingress_that_is_gone_are_dropped_and_no_others(engine):
    async def main():
        async with Replica(engine) as replica:
            dying, living = await replica.ingress(), await replica.ingress()
            paused, result = asyncio.Event(), replica.router.target.result
            replica.router.target.result = lambda: after(paused.wait(), result)
            staying = Answer(living, generation([2], 30))
            lost = [Answer(dying, generation([1], ENDLESS)) for _ in range(3)]
            await until(lambda: all(answer.items for answer in (staying, *lost)))
            dying.close()
            await until(lambda: list(replica.router.requests) == [staying.id])
            paused.set()
            assert len((await staying.whole()).tokens) == 30
            await replica.idle()

    async def after(event, call):
        await event
        return await call()

    asyncio.run(main())


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("how", ["disconnect", "cancelled"])
@pytest.mark.parametrize("moment", ["start", "submit", "deliver"])
def test_an_http_client_that_leaves_takes_all_of_its_choices_with_it(engine, moment, how, stream):
    """Serve tells of a client's leaving in two ways: by a message, and by cancelling the call."""
    body = {"prompt": [1], "max_tokens": ENDLESS, "ignore_eos": True, "stream": stream, "n": 3}
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b"", "headers": []}
    chat_format = ChatFormat.of(engine.tokenizer, ServerConfig(model="tiny"), {})
    prompts = PromptTokenizer(engine.tokenizer.backend_tokenizer, chat_format, engine.spec)

    async def main():
        async with Replica(engine) as replica:
            client, received, sent = await replica.ingress(), asyncio.Queue(), asyncio.Queue()
            received.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
            api = api_of(service_of(prompts, client))
            call = asyncio.create_task(api(scope, received.get, sent.put))
            leave = (
                call.cancel
                if how == "cancelled"
                else lambda: received.put_nowait({"type": "http.disconnect"})
            )
            before_call(client if moment == "start" else replica.router, moment, leave)
            await asyncio.wait([call])
            await assert_gone(replica, client, 3)

    asyncio.run(main())
