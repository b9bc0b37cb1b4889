"""A draft whose tokenizer is not the target's, in the whole engine."""

import re

import pytest

from app.chat import output_grammar
from app.grammar import schema_rules
from app.protocol.requests import StructuredOutputs
from engine.messages import Ask, Budget, Sampling
from proposers.drafting.drafter import Drafter
from tests.support.drafts import WORDY_VOCAB, Audit, piece_ids, run_unchanged, with_pieces, with_words
from tests.support.engine import Engine
from tests.support.models import SMOL, VOCAB, cycle, random_prompts

PENALTIES = {"frequency_penalty": 0.3, "repetition_penalty": 1.2, "logit_bias": ((VOCAB + 5, 1.5), (40, 1.0))}


@pytest.fixture(scope="module")
def target(tiny, tmp_path_factory):
    return with_words(tiny(vocab_size=WORDY_VOCAB), tmp_path_factory.mktemp("words") / "model")


@pytest.fixture(scope="module")
def draft(tiny, tmp_path_factory):
    return with_pieces(tiny(noise=0.1, vocab_size=WORDY_VOCAB), tmp_path_factory.mktemp("pieces") / "model")


def audited(target, draft, *others, **settings):
    engine = Engine(
        target, [{"model": draft} | settings, *others], max_num_batched_tokens=256
    ).favour_speculation()
    return engine, Audit(engine, draft, piece_ids)


def has_words(tokens):
    return any(token >= VOCAB for token in tokens)


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("depth", [3, "auto"])
def test_chains_and_trees_are_guessed_from_the_text_of_every_token(target, draft, depth, ahead):
    engine, audit = audited(target, draft, draft_ahead=ahead)
    prompts = [(*prompt, VOCAB + 8) for prompt in random_prompts(2)]
    outputs = run_unchanged(engine, prompts, 30, depth, temperature=0.8, seed=3, **PENALTIES)
    assert any(has_words(output.tokens) for output in outputs)
    assert audit.guesses > 10
    assert (engine.counts.get("ahead_hits") > 0) == ahead


def test_the_noise_is_the_targets_though_ids_and_positions_differ(target, draft):
    """At this temperature the noise alone chooses, among 272 tokens of which the draft has 258."""
    engine = Engine(target, {"model": draft})
    prompts = [(VOCAB + 5, *prompt) for prompt in random_prompts(2)]
    outputs = run_unchanged(engine, prompts, 60, 1, temperature=100.0, seed=1)
    assert all(output.ending.acceptance.draft_acceptance_rate > 0.8 for output in outputs)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "top_k": 2, "seed": 1} | PENALTIES])
def test_on_a_gpu_passes_read_guesses_that_the_host_has_not_seen(target, draft, options):
    engine, audit = audited(target, draft)
    sampler, waits = audit.drafter._decoder.sampler, []
    sampler.asynchronous, fetch = True, sampler.fetch
    sampler.fetch = lambda tensors: waits.append(1) or fetch(tensors)
    run_unchanged(engine, random_prompts(2), 24, "auto", **options)
    assert 0 < len(waits) < engine.counts.get("draft_passes") / 2
    assert max(map(len, audit.paths)) > 1


def test_a_guess_that_the_device_could_not_spell_is_read_again(target, draft):
    """The bias makes a token that the draft lacks its first guess, which the next pass reads unseen."""
    engine = Engine(target, {"model": draft})
    (prompt,), word = random_prompts(1), VOCAB + 5
    sampling = Sampling(logit_bias=((word, 2e4),), presence_penalty=2e4)
    drafter = engine.proposers[0]

    def guesses(name, start, tokens):
        return (
            drafter.propose([Ask(name, start, tokens, len(prompt), sampling, Budget(6))]).trees[name].tokens
        )

    assert guesses("kept", 0, prompt)[0] == word
    assert guesses("kept", len(prompt), (word,)) == guesses("fresh", 0, (*prompt, word))


@pytest.mark.parametrize("ahead", [False, True])
def test_it_guesses_on_past_what_a_grammar_forces_in_tokens_that_it_lacks(target, draft, ahead):
    engine, audit = audited(target, draft, draft_ahead=ahead)
    shape = r'\{"name": "[a-z]{6}", "kind": "[0-9]{6}"\}'
    grammar = output_grammar.grammar(schema_rules.structure_rules(StructuredOutputs(regex=shape), []))
    engine.grammars.matcher(grammar)  # compiled in time for the draft's first guess
    options = {"grammar": grammar, "stop_token_ids": engine.spec.eos_token_ids, "temperature": 0.7}
    for depth in (6, "auto"):
        outputs = run_unchanged(engine, random_prompts(2), 60, depth, **options)
        assert all(re.fullmatch(shape, output.text) for output in outputs)
    assert any(map(has_words, audit.paths))


def test_it_drafts_ahead_below_a_lookups_tokens_that_it_lacks(target, draft):
    lookup = {"method": "ngram", "prompt_lookup_min": 1}
    engine, audit = audited(target, draft, lookup, draft_ahead=True)
    bias = tuple((token, 5.0) for token in (VOCAB + 5, VOCAB + 8, 40, 41))
    (output,) = run_unchanged(engine, random_prompts(1), 40, "auto", logit_bias=bias, temperature=1.0)
    assert has_words(output.tokens)
    assert audit.guesses > 5 and engine.counts.get("ahead_hits") > 0


def test_a_prompt_is_read_once_and_a_resumed_request_gets_the_same_guesses(target, draft):
    _, audit = audited(target, draft)
    prompt, answer = (*random_prompts(1, 90, 90)[0], *[VOCAB + 5] * 10), (VOCAB + 8, 70, VOCAB, 71)

    def propose(name, start, tokens):
        return audit.propose([Ask(name, start, tokens, len(prompt), Sampling(), Budget(4))])

    assert propose("first", 0, prompt).passes[0][0] == 130
    expected, resumed = propose("first", len(prompt), answer), propose("second", 0, prompt + answer)
    assert resumed.passes[0][0] == 130 + 8 - 128
    assert resumed.trees["second"].tokens == expected.trees["first"].tokens


def test_the_drafts_context_is_counted_in_its_own_tokens(target, draft):
    engine, _ = audited(target, draft, max_model_len=64)
    short, crossing = random_prompts(1, 8, 8)[0], random_prompts(1, 50, 50)[0]
    outputs = run_unchanged(engine, [short, crossing, (VOCAB + 5,) * 20], 30, 3)
    drafts = [output.ending.acceptance.drafts for output in outputs]
    assert drafts[0] > drafts[1] > drafts[2] == 0
    assert engine.counts.get("fallbacks", "draft_context") > 0


def test_it_drafts_to_the_end_of_the_targets_context_though_its_own_text_is_longer(target, draft):
    engine = Engine(target, {"model": draft}, max_model_len=64)
    run_unchanged(engine, [(VOCAB + 5,) * 12 + random_prompts(1, 20, 20)[0]], 32, 3, temperature=1.0)
    assert engine.counts.get("fallbacks", "draft_context") == 0


def test_a_draft_may_have_tokens_that_the_target_lacks(target, draft):
    engine = Engine(draft, {"model": target}).favour_speculation()
    for depth in (3, "auto"):
        run_unchanged(engine, [engine.tokenizer.encode('{"name": "the kind cat')], 40, depth, temperature=0.8)


def test_a_draft_with_the_same_tokenizer_is_not_translated(tiny):
    assert type(Engine(tiny(), {"model": tiny(noise=0.1)}).proposers[0]) is Drafter


def test_distilgpt2_drafts_for_smollm2():
    engine = Engine(SMOL, {"model": "distilbert/distilgpt2"}, kv_cache_tokens=512, max_num_batched_tokens=64)
    chat = [{"role": "user", "content": "Say what the capital of France is."}]
    texts = cycle(4), engine.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompts = [engine.tokenizer.encode(text) for text in texts]
    colours, answer = run_unchanged(engine, prompts, 16, 4, temperature=0.3, seed=1)
    assert colours.ending.acceptance.mean_acceptance_length > 2
    assert answer.ending.acceptance.accepted_tokens > 0
