"""What a response sends, and when, however its reader keeps up."""

import asyncio
import json

import pytest

from app.api.stream_throttle import StreamThrottle
from app.chat.chat_format import ChatFormat
from app.chat.prompt_tokenizer import PromptTokenizer
from app.config.server import ServerConfig
from app.protocol.requests import CompletionBody
from tests.support.engine import Engine, generation
from tests.support.local import LocalServer, service_of
from tests.support.server import accepted
from tests.support.wire import Answer, Replica


@pytest.fixture(scope="module")
def engine(tiny):
    return Engine(tiny(), {"model": tiny(noise=0.1), "num_speculative_tokens": 3})


class NoTurn(StreamThrottle):
    def gap(self):
        return 3600


@pytest.mark.parametrize("slow", ["reader", "pace"])
def test_waiting_tokens_are_joined_and_the_last_chunk_waits_for_nothing(engine, slow):
    body = CompletionBody(
        prompt=[1], max_tokens=200, ignore_eos=True, stream=True, return_token_ids=True, temperature=0
    )
    chat_format = ChatFormat.of(engine.tokenizer, ServerConfig(model="tiny"), {})
    prompts = PromptTokenizer(engine.tokenizer.backend_tokenizer, chat_format, engine.spec)

    async def main():
        async with Replica(engine) as replica:
            service = service_of(prompts, await replica.ingress())
            reply = service.complete(body)
            async with reply.generating(service.engine):
                events = reply.events(NoTurn() if slow == "pace" else StreamThrottle())
                first = await anext(events)
                if slow == "reader":
                    await replica.idle()
                    await Answer(service.engine, generation([2], 1)).whole()  # it comes after the rest
                rest = [piece async for piece in events]
                await replica.idle()
                return [first, *rest]

    lines = "".join(asyncio.run(main())).split("\n\n")
    assert lines[2:] == ["data: [DONE]", ""]
    tokens = [json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"] for line in lines[:2]]
    assert [(*tokens[0], *tokens[1])] == engine.tokens([[1]], 200, depth=0)


def test_numbers_too_large_for_the_wire_are_served_or_named(tiny):
    with LocalServer(Engine(tiny(), {"model": tiny(noise=0.1), "num_speculative_tokens": 3})) as server:
        fields = {"max_tokens": 30, "ignore_eos": True, "temperature": 1}
        first, second = server.ask("a", **fields, seed=2**64 - 1, n=2)["choices"]
        assert first["text"] != second["text"]
        response = server.ask("a", **fields, seed=2**64 - 1, top_k=10**30)
        assert (response["choices"][0]["text"], accepted(response) > 0) == (first["text"], True)
        for name in ("max_tokens", "min_tokens", "seed", "n", "logprobs"):
            refusal = server.post("a", **{"max_tokens": None, name: 10**30})
            assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, name)
