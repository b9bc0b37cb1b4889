"""What a request may hold, and how the work that it may cause is kept from the other requests."""

import asyncio
import gc
import json
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.api.lazy_json import LazyList, json_pieces, next_slice
from app.http.gc_tuning import MemoryTrimmer
from app.http.preprocess_pools import MAX_BODY_BYTES, PreprocessPools
from app.protocol import body as bodies
from app.protocol.body_parsing import read_body
from app.protocol.requests import ChatBody, CompletionBody
from engine.errors import RequestError
from tests.support.engine import Engine
from tests.support.local import LocalServer
from tests.support.server import wait_for
from tests.support.worst_bodies import CHAT, COMPLETE, HELLO, KEYS, calling, keys, tools, worst_bodies

JSON = st.recursive(
    st.none() | st.integers() | st.text('"\\{[,:é\u2028a'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('"\\{,'), inner, max_size=3),
    max_leaves=10,
)
# With `pairs`, it compares each message with every other one, as some published templates do.
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}"
    "{% if pairs %}{% for n in messages %}{{ n.nothing }}{% endfor %}{% endif %}{% endfor %}"
)


@pytest.fixture(scope="module")
def server(tiny):
    with LocalServer(Engine(tiny(), {"method": "ngram"}), chat_template=TEMPLATE) as server:
        yield server


def refusal(response):
    assert response.status_code == 400, response.text[:200]
    return response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("600,000 unknown keys", "at most 524288 keys and values"),
        ("270,000 messages", "at most 524288 keys and values"),
        ("8 MiB of empty lists", "at most 131072 objects and lists"),
    ],
)
def test_too_many_values_are_refused_unparsed(server, monkeypatch, name, cause):
    monkeypatch.setattr("app.protocol.body_parsing.from_json", None)
    worst = worst_bodies(1024)[name]
    assert cause in refusal(server.http.post(worst.route, content=worst.content()))


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (CHAT, lambda: {"speculation": keys(KEYS)}, "speculation: should have at most 64 keys"),
        (CHAT, lambda: {"structured_outputs": keys(65)}, "structured_outputs: should have at most 64 keys"),
        (CHAT, lambda: {"logit_bias": keys(1025, "a")}, "logit_bias: should have at most 1024 keys"),
        (CHAT, lambda: {"messages": HELLO * 32769}, "at most 32768 items"),
        (CHAT, lambda: {"a": [1e-300] * 32769}, "at most 32768 numbers with a fraction"),
        (CHAT, lambda: {"a": 10**400}, "more than 400 digits"),
        (CHAT, lambda: {"guided_json": str([[]] * 140_000)}, "A schema may hold at most"),
        (CHAT, lambda: calling(*[str([[]] * 70_000)] * 2), "tool calls may hold at most"),
        (CHAT, lambda: calling(json.dumps(str([[]] * 140_000))), "tool calls may hold at most"),
        (CHAT, lambda: calling('{"a":' * 985 + "1" + "}" * 985), "nested too deeply"),
        (CHAT, lambda: calling(json.dumps("[" * 985 + "]" * 985)), "nested too deeply"),
        (COMPLETE, lambda: {"prompt": [1] * 2000, "echo": True}, "maximum context length is 1024"),
    ],
)
def test_each_count_is_named(server, route, fields, cause):
    assert cause in refusal(server.http.post(route, json={"messages": HELLO} | fields()))


@pytest.mark.parametrize(
    ("limit", "route", "fields", "cause"),
    [
        ("api.service.MAX_PROMPT_TOKENS", COMPLETE, {"prompt": [1] * 100, "n": 50}, "4096 tokens together"),
        (
            "api.service.MAX_PROMPT_TOKENS",
            COMPLETE,
            {"prediction": {"content": "a" * 99}, "n": 50},
            "together",
        ),
        (
            "api.service.MAX_SCORED",
            COMPLETE,
            {"prompt": [1] * 200, "echo": True, "logprobs": 20},
            "echo and prompt_logprobs may",
        ),
        ("chat.prompt_tokenizer.MAX_TOKENS", "/tokenize", {"prompt": "😀" * 1500}, "far beyond"),
        (
            "chat.prompt_tokenizer.MAX_SPELLED",
            "/detokenize",
            {"tokens": [257] * 1025},
            "more than 4096 characters",
        ),
    ],
)
def test_so_is_each_limit_on_tokens(server, monkeypatch, limit, route, fields, cause):
    body = {"prompt": "a", "max_tokens": 1} | fields
    assert server.http.post(route, json=body).status_code == 200
    monkeypatch.setattr(f"app.{limit}", 4096)
    assert cause in refusal(server.http.post(route, json=body))


@pytest.mark.parametrize("name", ["self", "conversations", "chat_template", "messages", "tools"])
def test_a_template_variable_cannot_reach_the_renderer(server, name):
    assert name in refusal(server.post(HELLO, chat_template_kwargs={name: 1}))


def test_a_long_agents_history_is_within_the_limits():
    function = {"name": "f1", "arguments": json.dumps({"code": "f(a[0], {b: 1});" * 20})}
    call = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]}
    messages = [call, {"role": "tool", "tool_call_id": "1", "content": '[{"a": 1}],' * 20}] * 5000
    raw = json.dumps({"messages": messages, "tools": [{"function": tool} for tool in tools(40)]})
    assert len(read_body(raw.encode(), ChatBody).messages) == 10_000


@given(JSON)
def test_only_real_objects_and_lists_are_counted(value):
    def containers(value):
        inner = list(value.values()) if isinstance(value, dict) else value
        return 1 + sum(map(containers, inner)) if isinstance(inner, list) else 0

    allowance = bodies.JsonBudget("It")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "MAX_CONTAINERS", containers(value))
        allowance.spend(json.dumps(value).encode())
        with pytest.raises(RequestError):
            allowance.spend(b"[]")


@given(JSON, st.integers(1, 3))
def test_json_in_pieces_is_the_same_json(value, at_once):
    def postponed(value):
        if isinstance(value, dict):
            return {key: postponed(each) for key, each in value.items()}
        return LazyList(map(postponed, value), at_once) if isinstance(value, list) else value

    assert "".join(json_pieces(postponed(value), ascii_only=True)) == json.dumps(value, separators=(",", ":"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "fields"),
    [("abc" * 99, {"logprobs": 20, "echo": True}), (HELLO, {"logprobs": True, "top_logprobs": 20})],
    ids=["completion", "chat"],
)
def test_a_long_reply_is_sent_in_slices(server, monkeypatch, prompt, fields, stream):
    def ask():
        if not stream:
            return server.ask(prompt, **fields)["choices"]
        parts = [each for chunk in server.stream(prompt, **fields) for each in chunk["choices"]]
        return [
            [item for part in parts if part["index"] == index for item in part["logprobs"][key]]
            for index in range(2)
            for key in parts[0]["logprobs"]
        ]

    def watched(pieces):
        chunk, more = next_slice(pieces)
        sizes.append(len(chunk))
        return chunk, more

    fields, sizes = fields | {"n": 2, "max_tokens": 100, "ignore_eos": True}, []
    monkeypatch.setattr("app.api.lazy_json._SLICE_SECONDS", 3600)
    unsliced = ask()
    monkeypatch.setattr("app.api.lazy_json._SLICE_SECONDS", -1)
    monkeypatch.setattr("app.api.reply.next_slice", watched)
    assert ask() == unsliced
    assert max(sizes) < sum(sizes) / 5


def test_too_many_waiting_logprobs_end_the_request(server, monkeypatch):
    monkeypatch.setattr("app.api.reply.MAX_HELD_LOGPROBS", 2000)
    response = server.post("a", logprobs=20, n=2, max_tokens=1000, ignore_eos=True)
    assert "More than 2000 log-probabilities" in refusal(response)
    wait_for(lambda: not server.engine.router.requests)


def test_a_slow_template_is_stopped_and_its_thread_serves_on(server, monkeypatch):
    server.ask(HELLO, max_tokens=1)
    monkeypatch.setattr("app.http.preprocess_pools.MAX_CPU_SECONDS", 0.5)
    body = {"messages": [{"role": "user", "content": ""}] * 8000, "chat_template_kwargs": {"pairs": True}}
    assert "more than 0.5 s" in refusal(server.http.post(CHAT, json=body | {"pad": "a" * 600_000}))
    assert server.post(HELLO, max_tokens=1, pad="a" * 600_000).status_code == 200


def test_large_bodies_take_one_thread_and_hold_up_no_small_one(server, monkeypatch):
    def held(raw, kind):
        if len(raw) > 500_000:
            entered.append(threading.current_thread())
            release.wait(60)
        return read_body(raw, kind)

    entered, release = [], threading.Event()
    monkeypatch.setattr("app.http.body_route.read_body", held)
    with ThreadPoolExecutor(40) as clients:
        large = [clients.submit(server.text, "a", max_tokens=3, pad="a" * 600_000) for _ in range(40)]
        try:
            wait_for(lambda: entered)
            small = server.text("a", max_tokens=3)
        finally:
            release.set()
    assert ({each.result() for each in large}, len(set(entered))) == ({small}, 1)


def test_a_short_body_does_not_wait_behind_a_crowd_of_chats():
    async def main():
        lanes, release = PreprocessPools(), threading.Event()
        size = len(worst_bodies(1024)["1,000 messages, 64 at once"].content())
        crowd = [asyncio.create_task(lanes.run(size, lambda: release.wait(10))) for _ in range(64)]
        await asyncio.sleep(0)
        ended = await lanes.run(1000, lambda: sum(each.done() for each in crowd))
        release.set()
        await asyncio.wait(crowd)
        return ended

    assert asyncio.run(main()) == 0


def test_a_full_lane_refuses_and_a_client_that_left_costs_nothing():
    async def main():
        lanes, release, done = PreprocessPools(), threading.Event(), []
        works = [lambda: release.wait(60), *[lambda: done.append(1)] * 31]
        first, *waiting = (asyncio.create_task(lanes.run(MAX_BODY_BYTES, work)) for work in works)
        await asyncio.sleep(0)
        with pytest.raises(RequestError) as busy:
            await lanes.run(MAX_BODY_BYTES, list)
        for each in waiting:
            each.cancel()
        await asyncio.wait(waiting)
        release.set()
        await first
        return busy.value.status, await lanes.run(MAX_BODY_BYTES, lambda: len(done))

    assert asyncio.run(main()) == (429, 0)


def test_no_key_of_a_body_outlives_it():
    content = json.dumps({"prompt": "a", "unknown": keys(50_000)}).encode()
    read_body(b'{"prompt": "a"}', CompletionBody)
    gc.collect()
    before = sys.getallocatedblocks()
    read_body(content, CompletionBody)
    gc.collect()
    assert sys.getallocatedblocks() - before < 2000


def test_what_a_large_body_leaves_in_cycles_is_freed(monkeypatch):
    async def main():
        MemoryTrimmer().request_ended(MAX_BODY_BYTES)
        await asyncio.sleep(0.01)

    monkeypatch.setattr("app.http.gc_tuning._TIDY_SECONDS", 0)
    gc.disable()
    try:
        error = RequestError("It refers to itself.")
        error.__context__, left = error, weakref.ref(error)
        del error
        asyncio.run(main())
        assert left() is None
    finally:
        gc.enable()
