"""A draft with linear attention, whose state must never keep a rejected guess."""

import pytest

from engine.messages import Ask, Budget, Sampling
from tests.support.drafts import WORDY_VOCAB, Audit, piece_ids, run_unchanged, with_pieces, with_words
from tests.support.engine import Engine
from tests.support.models import random_prompts

HYBRID = "qwen3_5_text"


def audited(tiny, runtime=None, **settings):
    draft = tiny(HYBRID, noise=0.1)
    engine = Engine(tiny(HYBRID), {"model": draft} | settings, max_num_batched_tokens=256, **runtime or {})
    return engine.favour_speculation(), Audit(engine, draft)


@pytest.mark.parametrize(
    ("depth", "ahead", "queued"), [(4, False, False), ("auto", True, False), ("auto", False, True)]
)
def test_every_guess_follows_from_the_accepted_text_alone(tiny, depth, ahead, queued):
    engine, audit = audited(tiny, draft_ahead=ahead)
    audit.drafter._decoder.sampler.asynchronous = queued
    run_unchanged(
        engine, random_prompts(1, 28, 28), 44, depth, temperature=0.8, seed=2
    )  # over two blocks' ends
    assert audit.guesses > 10
    assert (engine.counts.get("ahead_hits") > 0) == ahead


def test_it_drafts_for_a_target_with_another_tokenizer(tiny, tmp_path):
    target = with_words(tiny(HYBRID, vocab_size=WORDY_VOCAB), tmp_path / "target")
    draft = with_pieces(tiny(HYBRID, noise=0.1, vocab_size=WORDY_VOCAB), tmp_path / "draft")
    engine = Engine(target, {"model": draft}, max_num_batched_tokens=256).favour_speculation()
    audit = Audit(engine, draft, piece_ids)
    run_unchanged(
        engine, random_prompts(1, 28, 28), 30, "auto", temperature=1.0, logit_bias=((WORDY_VOCAB - 1, 3.0),)
    )
    assert audit.guesses > 5


def test_prompts_that_begin_alike_share_a_state_from_the_third_on(tiny):
    _, audit = audited(tiny)
    (shared,), rows = random_prompts(1, 70, 70), []
    for name, rest in zip("abc", random_prompts(3, 60, 60, seed=1), strict=True):
        tokens, start, proposal = shared + rest, 0, None
        rows.append([])
        while proposal is None or proposal.behind:
            proposal = audit.propose([Ask(name, start, tokens[start:], len(tokens), Sampling(), Budget(2))])
            rows[-1].append(proposal.passes[0][0])
            start = len(tokens)
    assert rows == [[130], [130], [66]]
    assert audit.guesses == 6


def test_it_holds_no_more_requests_than_its_states_have_room_for(tiny):
    _, audit = audited(tiny, {"max_num_seqs": 2})
    asks = [Ask(str(i), 0, p, len(p), Sampling(), Budget(1)) for i, p in enumerate(random_prompts(3))]
    proposal = audit.propose(asks)
    assert (list(proposal.trees), proposal.fallbacks) == (["0", "1"], {"2": "draft_memory"})
    audit.drafter.release(["0"])
    assert list(audit.propose(asks[2:]).trees) == ["2"]


def test_a_prompt_that_found_no_room_ahead_is_later_reported_as_such(tiny):
    _, audit = audited(tiny, {"max_num_seqs": 2})
    asks = [Ask(str(i), 0, p, len(p), Sampling(), Budget(0)) for i, p in enumerate(random_prompts(3))]
    audit.drafter.expect(asks, {})
    later = Ask("2", len(asks[2].tokens), (7,), len(asks[2].tokens), Sampling(), Budget(1))
    assert audit.drafter.propose([later]).fallbacks == {"2": "draft_memory"}
