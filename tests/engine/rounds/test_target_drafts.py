"""The controller with a drafter that runs inside the target, on a simulated clock."""

from dataclasses import replace
from random import Random

import pytest
from msgspec import structs

from engine.controller.proposer_handle import HandleOptions, ProposerHandle
from engine.messages import ProposerInfo
from engine.rounds.router import Router
from engine.rounds.target_drafts import TargetDrafts
from tests.support.engine import generation, run_all
from tests.support.models import byte_tokenizer
from tests.support.scripted import Clock, ScriptedTarget, truth

PASS_SECONDS, DRAFT_SECONDS, DEPTH = 0.1, 0.02, 4


class DraftingTarget(ScriptedTarget):
    def __init__(self, clock, accuracy, one_pass):
        super().__init__(clock)
        drafter = ProposerInfo(None, 256, {1: DRAFT_SECONDS}, True, False, one_pass, inside_target=True)
        self.info = replace(self.info, trees=False, max_depth=DEPTH, drafter=drafter)
        self._accuracy, self._luck, self._texts, self.depths = accuracy, Random(0), {}, []

    def verify(self, step):
        self._texts |= {added.id: list(added.tokens) for added in step.added}
        result, verdicts = super().verify(step), {}
        for request_id, verdict in result.verdicts.items():
            text = self._texts[request_id]
            text += verdict.tokens
            places = range(len(text), len(text) + step.draft_depth)
            draft = [truth(text[0], n) + (self._luck.random() >= self._accuracy(n)) for n in places]
            verdicts[request_id] = structs.replace(verdict, draft=tuple(draft))
        seconds = DRAFT_SECONDS * self.info.drafter.passes(step.draft_depth)
        self._clock.now += seconds
        self.depths.append(step.draft_depth)
        return structs.replace(result, verdicts=verdicts, draft_seconds=seconds)


def serve(accuracy, tokens, depth=None, one_pass=True):
    """A request's counts, its speed against plain decoding's, and the router."""
    clock = Clock()
    target = DraftingTarget(clock, accuracy, one_pass)
    handle = ProposerHandle(HandleOptions("own", "dspark"), TargetDrafts(target.info))
    router = Router(target, [handle], byte_tokenizer(), clock=clock)
    (output,) = run_all(router, [generation([1], tokens, depth)])
    assert output.tokens == tuple(truth(1, place) for place in range(1, tokens + 1))
    return output.ending.acceptance, tokens * PASS_SECONDS / clock.now, router


@pytest.mark.parametrize("one_pass", [True, False])
@pytest.mark.parametrize("depth", [3, "auto"])
def test_the_reported_speedup_charges_the_drafting_to_speculation(depth, one_pass):
    counts, speedup, router = serve(lambda _: 0.8, 400, depth, one_pass)
    assert 0 < counts.accepted_tokens < counts.draft_tokens and speedup > 1.6
    assert counts.speedup == pytest.approx(speedup, rel=0.05)
    drafted = sum(map(router.target.info.drafter.passes, router.target.depths[1:]))
    assert router.recorder.counts.get("phase_seconds", "draft") == pytest.approx(DRAFT_SECONDS * drafted)
    assert router.recorder.counts.get("draft_passes") == drafted


def test_it_does_not_draft_for_a_request_that_wants_none():
    counts, speedup, router = serve(lambda _: 0.8, 50, 0)
    assert (counts.drafts, set(router.target.depths), speedup) == (0, {0}, pytest.approx(1))


def test_a_useless_one_is_switched_off_and_comes_back_when_it_is_good():
    _, speedup, router = serve(lambda _: 0.0, 400)
    assert speedup > 0.95 and router.target.depths.count(0) > 300
    counts, _, _ = serve(lambda place: 0.0 if place < 250 else 0.9, 700)
    assert counts.accepted_tokens > 200
