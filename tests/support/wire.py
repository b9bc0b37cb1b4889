"""A whole replica on the real wire, in one process: each worker has its thread, as it does in its actor."""

import asyncio
import contextlib
import tempfile
import time

from engine.controller.proposer_handle import HandleOptions, ProposerHandle
from engine.errors import RequestError
from engine.requests.request import Output
from engine.rounds.colocated import ColocatedProposer
from engine.rounds.router import Router
from engine.wire.protocol import Route
from engine.wire.remote_target import RemoteTarget
from engine.wire.router_client import RouterClient
from engine.wire.router_server import RouterServer
from engine.wire.sockets import WireNode
from engine.wire.trainer_connection import RemoteTrainer, TrainerServer
from engine.wire.worker_loop import WorkerLoop


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


@contextlib.contextmanager
def node(name="here"):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        yield WireNode(name, "127.0.0.1", folder)


class Answer:
    """A request as its ingress sees it."""

    def __init__(self, client, generation):
        self.id, self.items = generation.id, []
        client.start(generation, self.items.append)

    @property
    def tokens(self):
        return Output.join([Output(), *self.items]).tokens

    async def whole(self):
        await until(
            lambda: self.items and (isinstance(self.items[-1], RequestError) or self.items[-1].ending)
        )
        if isinstance(self.items[-1], RequestError):
            raise self.items[-1]
        return Output.join(self.items)


class Trainer:
    """A classroom that keeps its lessons, and a teacher that is connected to it."""

    def __init__(self, with_states=False, apart=False, **checks):
        self._with_states, self._apart, self._checks = with_states, apart, checks
        self.samples, self._closing = [], contextlib.ExitStack()

    async def __aenter__(self):
        there = self._closing.enter_context(node("there" if self._apart else "here"))
        self.classroom = TrainerServer(there, self.samples.append, **self._checks)
        self.teacher = RemoteTrainer(self.classroom.address, "here", self._with_states)
        for each in (self.classroom, self.teacher):
            self._closing.callback(each.close)
        await until(lambda: self.teacher.ready)
        return self

    async def __aexit__(self, *_):
        self._closing.close()

    async def caught_up(self):
        await until(lambda: not self.teacher._in_flight)


class Replica:
    """An `Engine`'s models behind sockets. With `apart`, each role has a node of its own, and uses TCP."""

    def __init__(self, engine, apart=False, colocated=False, ahead=False, followers=(), slow=False):
        """A `slow` target leaves a test the time to act while an answer is under way."""
        self._slow = slow
        self._engine, self._apart, self._closing = engine, apart, contextlib.ExitStack()
        self._colocated, self._ahead, self._followers = colocated, ahead, followers

    async def __aenter__(self):
        engine, here = self._engine, self._node("router")
        (proposer,) = engine.proposers
        self.rank, self.draft_failures = WorkerLoop(self._node("rank")), []
        self.draft = WorkerLoop(self._node("draft"), lambda: self.draft_failures.append(1), has_rank=False)
        self.rank.rank_server.lead(engine.target.rank, self._followers)
        if self._slow:
            turn = self.rank.rank_server.turn
            self.rank.rank_server.turn = lambda: time.sleep(0.004) or turn()
        self.draft.proposer_server.proposers["draft"] = proposer
        self.rank.rank_server.colocated["draft"] = ColocatedProposer(lambda: proposer)
        target = RemoteTarget(here.id)
        await target.connect([self.rank.address])
        target.offer()
        target.set_routes(
            {"draft": Route("draft", None if self._colocated else self.draft.address, proposer.info)}
        )
        handles = [ProposerHandle(HandleOptions("draft", "draft_model", 3, ahead=self._ahead), proposer.info)]
        self.router = Router(target, handles, engine.tokenizer.backend_tokenizer, grammars=engine.grammars)
        self.front = RouterServer(self.router, here)
        loops = [asyncio.create_task(each.run()) for each in (self.router, self.front)]
        self._closing.callback(self._release_drafts)
        for end in (self.rank.close, self.draft.close, *(loop.cancel for loop in loops)):
            self._closing.callback(end)
        return self

    async def __aexit__(self, *_):
        self._closing.close()

    async def ingress(self, of=None):
        """A client of this replica, or at first of another one, which it then outlives."""
        client = RouterClient(self._node("ingress").id)
        self._closing.callback(client.close)
        client.use([(of or self).front.address])
        assert await client.ready()
        return client

    async def idle(self):
        await until(lambda: not (self.router.busy or self._engine.held_blocks))

    def _release_drafts(self):
        """Its worker may have closed before it read the last release, and the next test shares the model."""
        proposer_server = self.draft.proposer_server
        for peer in list(proposer_server._attachments):
            proposer_server._detach(peer)

    def _node(self, role):
        return self._closing.enter_context(node(role if self._apart else "here"))
