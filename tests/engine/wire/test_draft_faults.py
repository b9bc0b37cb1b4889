"""A fault in a proposer costs its guesses for a while, and for good only to the request that causes it."""

import asyncio
import threading
from dataclasses import replace

import pytest

from engine.controller.proposer_handle import HandleOptions, LocalChannel, ProposerHandle
from engine.wire import remote_proposer
from engine.wire.protocol import Attach
from engine.wire.remote_proposer import RemoteProposer
from engine.wire.worker_loop import WorkerLoop
from proposers.ngram import NgramProposer
from tests.support.engine import Inbox, generation, run_all
from tests.support.scripted import Clock, ScriptedProposer, scripted_router, truth
from tests.support.wire import node, until


class Faulty(ScriptedProposer):
    def __init__(self, fails=lambda asks: False):
        super().__init__(Clock(), lambda position: 0.75)
        self._fails, self.failures = fails, 0

    def propose(self, asks):
        if self._fails(asks):
            self.failures += 1
            raise RuntimeError("scripted")
        return super().propose(asks)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(remote_proposer, "_RETRY_SECONDS", 0.001)
    monkeypatch.setattr("engine.wire.proposer_server._REBUILD_SECONDS", 0.0)


def serve(head, waves, build=Faulty):
    """As a colocated head is served: its worker outlives its errors. Returns each request's counts."""

    async def main(worker):
        router, _ = scripted_router()
        channel = RemoteProposer(worker.address, "here", head.info, Attach("head"))
        router.handles, inbox, requests = (
            [ProposerHandle(HandleOptions("head", "mtp", 3), channel)],
            Inbox(router),
            [],
        )
        for wave in waves:
            requests += map(router.submit, wave)
            while router.busy:
                await until(lambda: channel.available)
                await router.run_round()
        channel.close()
        for request in requests:
            tokens = inbox.whole(request).tokens
            assert tokens == tuple(truth(request.tokens[0], 1 + place) for place in range(len(tokens)))
        return [request.acceptance for request in requests]

    with node() as here:
        worker = WorkerLoop(here)
        worker.proposer_server.proposers["head"], worker.proposer_server.builders["head"] = head, build
        try:
            return asyncio.run(main(worker))
        finally:
            worker.close()


def drafted_throughout(counts):
    return 40 < counts.accepted_tokens < counts.draft_tokens


def test_a_head_drafts_again_after_an_error():
    calls = iter(range(10**6))
    head = Faulty(lambda asks: next(calls) == 2)
    assert all(map(drafted_throughout, serve(head, [[generation([n], 100) for n in range(3)]])))
    assert head.failures == 1


@pytest.mark.parametrize("place", [0, 2, 4])
def test_only_the_request_that_crashes_a_draft_goes_without_it(place):
    head, wave = Faulty(lambda asks: any(ask.id == "poison" for ask in asks)), []
    wave += [generation([n], 100) for n in range(4)]
    wave.insert(place, replace(generation([13], 100), id="poison"))
    counts = serve(head, [wave])
    assert counts.pop(place).drafts == 0
    assert all(map(drafted_throughout, counts))
    assert head.failures == 3


def test_a_request_that_was_blamed_is_tried_again_later():
    head = Faulty(lambda asks: head.failures < 3)
    assert drafted_throughout(*serve(head, [[generation([1], 360)]]))


@pytest.mark.parametrize("failed_builds", [0, 2])
def test_a_head_that_an_error_has_left_broken_is_built_again(failed_builds):
    def build():
        builds.append(1)
        if len(builds) <= failed_builds:
            raise MemoryError
        return Faulty()

    builds, waves = [], [[generation([n], 100)] for n in range(2)]
    assert drafted_throughout(serve(Faulty(lambda asks: True), waves, build)[1])
    assert len(builds) == failed_builds + 1


def test_a_worker_whose_model_hangs_has_failed():
    failed = threading.Event()
    with node() as here:
        worker = WorkerLoop(here, failed.set)
        hung = worker.call(lambda: failed.wait(30))
        worker.watch(0.3)
        assert hung.result()
        worker.close()


def test_an_error_in_a_lookup_ends_neither_the_rounds_nor_its_guesses():
    class Lookup(NgramProposer):
        def _read(self, ask):
            if ask.tokens[:1] == (13,) and not ask.start:
                raise RuntimeError("scripted")
            return super()._read(ask)

    router, _ = scripted_router()
    router.handles = [ProposerHandle(HandleOptions("ngram", "ngram", 3), LocalChannel(Lookup(range(2, 4))))]
    answer = [truth(1, 91 + place) for place in range(100)]
    poison, other = run_all(router, [generation([13], 100), generation([1, *answer[:90]], 100)])
    assert (len(poison.tokens), list(other.tokens)) == (100, answer)
    assert drafted_throughout(other.ending.acceptance)
