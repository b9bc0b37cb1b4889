"""A fault in a proposer costs its guesses for a while, and for good only to the request that causes it."""

import gc
import threading
from dataclasses import replace

import pytest

from engine.controller.proposer_handle import HandleOptions, ProposerHandle
from engine.rounds import colocated
from engine.rounds.colocated import ColocatedProposer
from engine.wire.worker_loop import WorkerLoop
from proposers.ngram import NgramProposer
from tests.support.engine import Inbox, generation, run_all, run_rounds
from tests.support.scripted import Clock, ScriptedProposer, scripted_router, truth
from tests.support.wire import node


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
    monkeypatch.setattr(colocated, "_REBUILD_SECONDS", 0.0)


def serve(head, waves, build=Faulty):
    """As a colocated head is served: its rank outlives its errors. Returns each request's counts."""
    (router, _), first = scripted_router(), [head]
    router.target.runner.connect({"head": ColocatedProposer(lambda: first.pop() if first else build())})
    router.set_handles([ProposerHandle(HandleOptions("head", "mtp", 3), head.info)])
    inbox, requests = Inbox(router), []
    for wave in waves:
        requests += map(router.submit, wave)
        run_rounds(router)
    for request in requests:
        tokens = inbox.whole(request).tokens
        assert tokens == tuple(truth(request.tokens[0], 1 + place) for place in range(len(tokens)))
    gc.unfreeze()
    return [request.acceptance for request in requests]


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
        def _update_index(self, ask):
            if ask.tokens[:1] == (13,) and not ask.start:
                raise RuntimeError("scripted")
            return super()._update_index(ask)

    router, _ = scripted_router()
    router.set_handles([ProposerHandle(HandleOptions("ngram", "ngram", 3), Lookup(range(2, 4)))])
    answer = [truth(1, 91 + place) for place in range(100)]
    poison, other = run_all(router, [generation([13], 100), generation([1, *answer[:90]], 100, 3)])
    assert (len(poison.tokens), list(other.tokens)) == (100, answer)
    assert drafted_throughout(other.ending.acceptance)
