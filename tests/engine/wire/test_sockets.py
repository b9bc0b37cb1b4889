"""Who is let in, and what is refused, while rounds run on the same sockets."""

import asyncio
import os
import pickle
import socket
import stat
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zmq

from engine.messages import Ask, Budget, HiddenStates, Sampling, Step
from engine.tree import Tree
from engine.wire.codec import UNREADABLE, encode
from engine.wire.protocol import (
    PackedAsks,
    Propose,
    Reset,
    StatesReply,
    Submit,
    WatchStatus,
    decode_from_router,
    decode_from_worker,
    decode_to_worker,
)
from engine.wire.sockets import FRAME_BYTES, PORTS, Connection, Listener
from tests.support.engine import Engine, generation
from tests.support.wire import Answer, Replica, node, until

SAMPLING = {"temperature": 0.9, "seed": 1}
# Each of these would disturb the stream that is under way, if its listener acted on it.
HARMFUL = {
    "rank": Reset(),
    "draft": Propose(PackedAsks.of([Ask("stream", 0, (2,), 1, Sampling(), Budget(0))])),
    "front": Submit(replace(generation([2], 5), id="stream")),
}


async def hung_up_on(connection, message):
    heard, closed = [], []
    connection.listen(heard.append, lambda: closed.append(True))
    connection.send(message)
    await until(lambda: closed or heard)
    return not heard


async def wrong_key(address, message):
    assert await hung_up_on(
        Connection(replace(address, key=zmq.curve_keypair()[1]), "far", decode_from_worker), message
    )


async def raw_peer(endpoint, data, **options):
    """Returns once the listener has ended the connection or dismissed its peer."""
    with (
        zmq.Context.instance().socket(zmq.DEALER) as peer,
        peer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as ended,
    ):
        for name, value in {"linger": 0, **options}.items():
            setattr(peer, name, value)
        peer.connect(endpoint)
        peer.send(data)
        await until(lambda: ended.poll(0) or peer.poll(0))
        assert ended.poll(0) or peer.recv() == b"\xc1"


async def no_key(address, message):
    await raw_peer(address.remote, encode(message))


async def public_key_only(address, message):
    public, secret = zmq.curve_keypair()
    keys = {"curve_publickey": public, "curve_secretkey": secret}
    await raw_peer(address.remote, encode(message), **keys, curve_serverkey=zmq.curve_public(address.key))


async def cut_message(address, message):
    await raw_peer(address.local, encode(message)[:-1])


async def pickled(address, message):
    await raw_peer(address.local, pickle.dumps(message))


async def oversized_frame(address, message):
    await raw_peer(address.local, bytes(FRAME_BYTES + 1000))


async def cut_frame(address, message):
    """ZMTP by hand: a greeting, a handshake, and a frame that lacks the last byte that it announces."""
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0")
    ready, data = b"\x05READY\x0bSocket-Type\x00\x00\x00\x06DEALER", encode(message)
    reader, writer = await asyncio.open_unix_connection(address.local.removeprefix("ipc://"))
    writer.write(greeting + bytes([4, len(ready)]) + ready)
    await reader.readuntil(b"ROUTER")
    writer.write(b"\x02" + (len(data) + 1).to_bytes(8) + data)
    writer.write_eof()
    await reader.read()
    writer.close()


@pytest.fixture(scope="module")
def engine(tiny):
    return Engine(tiny(), {"model": tiny(noise=0.1)})


@pytest.mark.parametrize(
    "intrude", [no_key, wrong_key, public_key_only, cut_frame, cut_message, pickled, oversized_frame]
)
def test_a_bad_peer_is_refused_by_every_role_and_the_rounds_go_on(engine, intrude):
    (expected,) = engine.tokens([[1]], 300, depth=0, **SAMPLING)

    async def main():
        async with Replica(engine, apart=True) as replica:
            client = await replica.ingress()
            for role, message in HARMFUL.items():
                answer = Answer(client, replace(generation([1], 300, **SAMPLING), id="stream"))
                await until(lambda answer=answer: answer.tokens)
                await intrude(getattr(replica, role).address, message)
                output = await answer.whole()
                counts = output.ending.acceptance
                assert output.tokens == expected
                assert 0 < counts.accepted_tokens < counts.draft_tokens
            sums = replica.router.recorder.counts
            assert sums.get("target_restarts") == sums.get("fallbacks", "draft_lost") == 0
            assert not await hung_up_on(
                Connection(replica.front.address, "far", decode_from_router), WatchStatus()
            )
            await replica.idle()

    asyncio.run(main())


@pytest.mark.parametrize("peer", ["here", "far"])
@pytest.mark.parametrize("size", [0, FRAME_BYTES - 100, 2 * FRAME_BYTES + 1])
def test_a_message_of_any_length_arrives_whole(peer, size):
    data = np.random.default_rng(0).integers(0, 256, (1, size), np.uint8)
    with node() as here:
        listener = Listener(here, decode_from_worker)
        connection = Connection(listener.address, peer, decode_from_worker)
        connection.send(StatesReply(HiddenStates({"a": 1}, "bfloat16", data)))
        assert listener.send(*listener.receive(30))
        assert np.array_equal(connection.receive(30).states.data, data)
        connection.close()
        listener.close()


def test_a_listener_is_private_and_in_the_range_of_ports():
    with node() as here:
        listener = Listener(here, decode_to_worker)
        address = listener.address
        assert stat.S_IMODE(os.stat(Path(address.local.removeprefix("ipc://")).parent).st_mode) == 0o700
        host, port = address.remote.removeprefix("tcp://").split(":")
        assert (host, int(port) in PORTS) == ("127.0.0.1", True)
        socket.create_connection((host, int(port))).close()
        assert address.key.decode() not in repr(address)
        listener.close()


def test_a_tree_that_is_no_tree_cannot_be_read():
    good = encode(Step(trees={"a": Tree((7, 8), (-1, 0))}))
    assert decode_to_worker(good).trees["a"].parents == (-1, 0)
    with pytest.raises(UNREADABLE):
        decode_to_worker(good.replace(b"\x92\xff\x00", b"\x92\xff\x01"))
