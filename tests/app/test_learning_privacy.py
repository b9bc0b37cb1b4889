"""Every API can keep a request out of learning, and none shows that a request was recorded."""

import asyncio

import pytest

from tests.support.engine import Engine
from tests.support.local import LocalServer
from tests.support.server import wait_for
from tests.support.wire import Trainer

MESSAGES = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 16},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 16},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 16},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 16},
}
SHARED = {"model": "tiny", "ignore_eos": True, "temperature": 0.9}


@pytest.fixture(scope="module")
def served(tiny):
    with LocalServer(Engine(tiny())) as server:
        server.ask("Hello", max_tokens=1)  # which starts its router
        loop, trainer = server._loops[0].get_loop(), Trainer()
        asyncio.run_coroutine_threadsafe(trainer.__aenter__(), loop).result()
        loop.call_soon_threadsafe(setattr, server.engine.router, "trainers", {"drafter": trainer.teacher})
        yield server, trainer.samples
        asyncio.run_coroutine_threadsafe(trainer.__aexit__(), loop).result()


@pytest.mark.parametrize("route", BODIES)
def test_learn_false_and_a_salt_keep_a_request_from_the_trainer(served, route):
    server, samples = served
    samples.clear()
    wishes = [{"speculation": {"learn": False}}, {"cache_salt": "a"}, {"speculation": {"learn": True}}, {}]
    for seed, wish in enumerate(wishes):
        server.http.post(route, json=BODIES[route] | SHARED | wish | {"seed": seed}).raise_for_status()
    wait_for(lambda: len(samples) >= 2)
    assert [sample.sampling.seed for sample in samples] == [2, 3]


@pytest.mark.parametrize("logprobs", [None, 0, 2])
def test_a_recorded_request_gets_the_same_reply(served, logprobs):
    server, samples = served
    samples.clear()
    body = BODIES["/v1/completions"] | SHARED | {"seed": 1, "logprobs": logprobs}
    private, recorded = (
        server.http.post("/v1/completions", json=body | {"speculation": {"learn": learn}}).json()
        for learn in (False, True)
    )
    wait_for(lambda: samples)
    assert (recorded["choices"], recorded["usage"]) == (private["choices"], private["usage"])


def test_the_schema_has_it(served):
    assert "no drafter learns from this request" in served[0].http.get("/openapi.json").text
