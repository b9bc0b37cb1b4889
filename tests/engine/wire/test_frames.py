"""Whatever a frame holds, its listener serves it or disconnects its peer, and goes on with the others."""

import asyncio
import contextlib
from dataclasses import replace

import msgspec
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.messages import (
    Ask,
    Budget,
    HiddenStates,
    NewRequest,
    Proposal,
    Sampling,
    Step,
    StepResult,
    Verdict,
)
from engine.plans import DraftOrder, Plan, RoundResult
from engine.requests.request import Output
from engine.tree import Tree
from engine.wire import protocol as p
from engine.wire.codec import UNREADABLE, encode
from engine.wire.sockets import Listener
from tests.support.engine import Engine, generation
from tests.support.wire import Answer, Replica, node, until

SETTINGS = {"temperature": 0.9, "top_k": 9, "logit_bias": ((3, 1.0),), "min_tokens": 1, "logprobs": 1}
SAMPLING, TREE = Sampling(**SETTINGS, repetition_penalty=1.1), Tree((7, 8), (-1, 0))
ASKS = p.PackedAsks.of([Ask("a", 0, (1, 2), 1, SAMPLING, Budget(2, (0.1, 0.2)))])
SUBMIT = p.Submit(replace(generation([1, 2], 4, 2, **SETTINGS), resumed=(3,), prediction=(3, 4), stop=("x",)))
STEP = Step((NewRequest("b", (1, 2), 2, SAMPLING),), ("c",), {"a": TREE})
PLAN = Plan(2, STEP, {"draft": DraftOrder([Budget(2)], {"a": 0})}, rounds=2, has_first_trees=True)
# No message here holds an address, so no mutation can make a worker connect anywhere.
MESSAGES = {
    "front": [SUBMIT, p.Cancel("a"), p.WatchStatus()],
    "draft": [p.Propose(ASKS), p.Expect(ASKS, {"a": TREE}), p.Release(["a"]), p.Attach("draft"), p.Reset()],
    "rank": [PLAN, p.Halt(), p.ReadStates({"a": range(2)}, [0]), p.Propose(ASKS)],
    "answers": [
        RoundResult(StepResult({"a": Verdict((1,))}), 1),
        p.Proposed(Proposal({"a": TREE})),
        p.StatesReply(HiddenStates({"a": 1})),
        p.Outputs([("a", Output((1,), "é"))]),
    ],
}
ODD = [None, -1, 0, 300, 2**31, 2**64 - 1, -(2**63), float("nan"), float("inf"), -1.5, "", "a", [], {}]


def leaves(value):
    """Each container in it, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from leaves(value[key])


@st.composite
def frames(draw, role):
    data = encode(draw(st.sampled_from(MESSAGES[role])))
    at, noise = draw(st.integers(0, len(data) - 1)), draw(st.binary(min_size=1, max_size=3))
    value = msgspec.msgpack.decode(data)
    container, key = draw(st.sampled_from(list(leaves(value))))
    container[key] = draw(st.sampled_from(ODD))
    changed = [msgspec.msgpack.encode(value), data[:at] + noise + data[at + len(noise) :], data[:at]]
    return draw(st.sampled_from([*changed, data + noise, draw(st.binary())]))


def every_odd_number(message):
    value = msgspec.msgpack.decode(encode(message))
    for container, key in list(leaves(value)):
        if isinstance(old := container[key], int | float | list):
            for container[key] in {int: [-1, 0, 300, 2**64 - 1], float: ODD[7:10]}.get(type(old), [[]]):
                yield msgspec.msgpack.encode(value)
            container[key] = old


class Peer:
    """It speaks properly before and after a frame, and the last answer shows that the frame is done."""

    def __init__(self, role):
        started = [p.Reset(), Plan(1, Step((NewRequest("a", (1, 2), 2, SAMPLING),)))]
        self._before, self._after, self._answer = {
            "front": ([], p.WatchStatus(), p.Status),
            "draft": (
                [p.Attach("draft")],
                p.Propose(p.PackedAsks([Budget(0)], [("end", 1, (1,), 0)], {})),
                p.Proposed,
            ),
            "rank": (started, p.Reset(), p.Ready),
        }[role]
        self._reader, self._answers = (
            p.decode_from_router if role == "front" else p.decode_from_worker,
            1 + (role == "rank"),
        )

    async def served(self, address, frame):
        with zmq.Context.instance().socket(zmq.DEALER) as socket:
            socket.linger, answers = 0, 0
            socket.connect(address.local)
            for data in (*map(encode, self._before), frame, encode(self._after)):
                socket.send(data)
            while answers < self._answers:
                await until(lambda: socket.poll(0))
                if (data := socket.recv()) == b"\xc1":
                    return False
                if data and isinstance(answer := self._reader(data), self._answer):
                    answers += not isinstance(answer, p.Proposed) or "end" in answer.proposal.fallbacks
            return True


@pytest.fixture(scope="module")
def engine(tiny):
    return Engine(tiny(), {"model": tiny(noise=0.1)})


@pytest.mark.parametrize("role", ["front", "draft", "rank"])
def test_any_frame_is_served_or_its_peer_is_disconnected(engine, role):
    (expected,) = engine.tokens([[1]], 40, depth=0, temperature=0.9)
    outcomes, peer = set(), Peer(role)

    async def stream():
        output = await Answer(client, generation([1], 40, 3, temperature=0.9)).whole()
        assert output.tokens == expected
        assert 0 < output.ending.acceptance.accepted_tokens < output.ending.acceptance.draft_tokens

    async def send(frame):
        if role != "rank" and (not streams or streams[-1].done()):
            streams.append(asyncio.create_task(stream()))
        outcomes.add(await peer.served(getattr(replica, role).address, frame))

    @settings(max_examples=100)
    @given(frames(role))
    def check(frame):
        runner.run(send(frame))

    async def finish():
        if role == "rank":  # each of those peers became its only router
            replica.router.target._lose("taken over")
            await replica.router.target.connect([replica.rank.address])
            replica.router.target.offer()
        await asyncio.gather(*streams)
        await stream()
        await replica.idle()

    with asyncio.Runner() as runner:
        replica, streams = runner.run(Replica(engine).__aenter__()), []
        try:
            client = runner.run(replica.ingress())
            check()
            for frame in (frame for message in MESSAGES[role][:2] for frame in every_odd_number(message)):
                runner.run(send(frame))
            runner.run(finish())
        finally:
            runner.run(replica.__aexit__())
    assert outcomes == {True, False}
    assert replica.draft_failures == []
    assert replica.router.recorder.counts.get("target_restarts") == (role == "rank")


@settings(max_examples=300)
@given(st.one_of(*map(frames, MESSAGES)))
def test_a_reader_raises_only_what_its_socket_catches(frame):
    for reader in (p.decode_to_worker, p.decode_from_worker, p.decode_to_router, p.decode_from_router):
        with contextlib.suppress(*UNREADABLE):
            assert isinstance(reader(frame), p.WireMessage)


@pytest.mark.parametrize(
    "frame",
    [encode(p.Release(["é"])).replace(b"\xa9", b"\xff"), b"\x92\xa4Halt" + b"\x91" * 10**5 + b"\x00"],
    ids=["not UTF-8", "nested"],
)
def test_these_frames_cannot_be_read(frame):
    with pytest.raises(UNREADABLE):
        p.decode_to_worker(frame)


def test_a_burst_of_long_messages_lets_the_event_loop_turn():
    async def main(here):
        listener, heard, turns = Listener(here, p.decode_to_router), [], 0
        with zmq.Context.instance().socket(zmq.DEALER) as peer:
            peer.connect(listener.address.local)
            for _ in range(12):
                peer.send(encode(p.Cancel("a" * 300_000)))
            await asyncio.sleep(0.05)
            listener.listen(lambda *_: heard.append(turns))
            while len(heard) < 12:
                turns += 1
                await asyncio.sleep(0)
        listener.close()
        assert max(map(heard.count, heard)) <= 2

    with node() as here:
        asyncio.run(main(here))
