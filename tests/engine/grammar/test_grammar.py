"""Structured output under speculation, on real tiny models."""

import asyncio
import json
import re
from dataclasses import replace

import pytest
import torch

from app.chat import output_grammar
from app.grammar import schema_rules
from app.protocol.requests import StructuredOutputs
from engine.errors import RequestError
from tests.support.engine import Engine, Inbox, generation, run_all, run_rounds
from tests.support.models import random_prompts, stock_logits

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[a-z]{2,9}$"},
        "kind": {"enum": ["cat", "dog"]},
        "legs": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
    },
    "required": ["name", "kind", "legs"],
    "additionalProperties": False,
}
SHAPE = r'\{"name": "[a-z]{2,9}", "kind": "(cat|dog)", "legs": \[(\d\d?(, )?){0,3}\]\}'


def grammar(**structure):
    return output_grammar.grammar(schema_rules.structure_rules(StructuredOutputs(**structure), []))


def constrained(engine, prompt, depth, method=None, **options):
    options = {"grammar": grammar(json=SCHEMA), "stop_token_ids": engine.spec.eos_token_ids} | options
    return generation(prompt, 120, depth, method, **options)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("draft_knows_grammar", [False, True])
def test_a_schema_beside_free_requests_gives_valid_and_unchanged_text(tiny, draft_knows_grammar, temperature):
    roomy = {"model": tiny(noise=0.1), "kv_cache_tokens": 4096, "draft_ahead": temperature > 0}
    engine = Engine(tiny(), [roomy, {"method": "suffix"}], kv_cache_tokens=384).favour_speculation()
    if not draft_knows_grammar:
        engine.proposers[0].grammars = None

    def run(depth):
        prompts, options = random_prompts(8), {"temperature": temperature, "seed": 1}
        free = [generation(prompt, 50, depth, **options) for prompt in prompts[4:]]
        return run_all(
            engine.router, [*free, *(constrained(engine, p, depth, **options) for p in prompts[:4])]
        )

    plain = run(0)
    for depth in (4, "auto"):
        outputs = run(depth)
        assert [output.tokens for output in outputs] == [output.tokens for output in plain]
        assert all(output.ending.acceptance.accepted_tokens > 0 for output in outputs)
    for output in plain[4:]:
        assert re.fullmatch(SHAPE, output.text)
        assert (output.ending.reason, set(json.loads(output.text))) == ("stop", set(SCHEMA["required"]))
    assert engine.counts.get("preemptions") > 0


def test_a_draft_that_follows_the_grammar_is_never_wrong_about_itself(tiny):
    engine = Engine(tiny(), {"model": tiny()})
    (output,) = run_all(engine.router, [constrained(engine, [1, 2], 5, temperature=1.0)])
    assert engine.counts.get("guesses", engine.router.handles[0].name) > 20
    assert engine.counts.total.right_guesses == engine.counts.total.guesses
    assert output.ending.acceptance.mean_acceptance_length > 5
    # Forced tokens ride along with the token before them.
    assert engine.counts.get("draft_passes") < 0.7 * len(output.tokens)


def test_forced_tokens_are_proposed_with_no_model(tiny):
    engine = Engine(tiny(), {"method": "ngram", "prompt_lookup_min": 30}).favour_speculation()
    wanted = constrained(engine, [1], "auto", grammar=grammar(regex="[ab]0123456789[cd]"))
    (output,) = run_all(engine.router, [wanted])
    assert output.ending.acceptance.accepted == {10: 1}
    assert engine.counts.by("proposer")["grammar"].draft_acceptance_rate == 1
    (rest,) = run_all(engine.router, [replace(wanted, resumed=output.tokens[:4])])
    assert rest.tokens == output.tokens[4:]


@pytest.mark.parametrize(
    ("structure", "cause"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"json": {"type": "colour"}}, "colour"),
        ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "minimum"),
    ],
)
def test_a_grammar_that_cannot_be_used_is_refused(tiny, structure, cause):
    with pytest.raises(RequestError, match=cause):
        Engine(tiny()).router.submit(generation([1], 5, grammar=grammar(**structure)))


def test_any_json_may_be_indented_but_not_without_end(tiny):
    engine = Engine(tiny())
    matcher = engine.grammars.matcher(grammar(json_object=True))
    texts = ['{\n  "a": [\n    1\n  ]\n}', '{"a":1}', "{" + " " * 80, "{" + "\n" * 80]
    assert [matcher.allows(engine.tokenizer.encode(text)) for text in texts] == [True, True, False, False]


def test_a_grammar_that_becomes_too_slow_fails_its_own_request(tiny, monkeypatch):
    engine = Engine(tiny())
    slow, other = (engine.router.submit(g) for g in (constrained(engine, [1], 0), generation([2], 9)))
    asyncio.run(engine.router.run_round())
    monkeypatch.setattr("engine.grammar.mask_time_budget._BURST_SECONDS", -1000)
    inbox = Inbox(engine.router)
    run_rounds(engine.router)
    with pytest.raises(RequestError, match="cannot be followed: its tokens take too long"):
        inbox.whole(slow)
    assert (other.ending.reason, engine.held_blocks) == ("length", 0)


def test_prompt_logprobs_survive_chunks_a_cached_prefix_and_preemption(tiny):
    engine, (prompt,) = (
        Engine(tiny(), None, kv_cache_tokens=160, max_num_batched_tokens=2),
        random_prompts(1, 90, 90),
    )
    engine.run([prompt], 1)
    _, output = run_all(engine.router, [generation([5] * 26, 60), generation(prompt, 2, prompt_logprobs=1)])
    expected = stock_logits(tiny(), prompt)[:-1].log_softmax(1)
    chosen = torch.tensor([entry.chosen for entry in output.prompt_logprobs])
    torch.testing.assert_close(chosen, expected[range(89), list(prompt[1:])], atol=1e-3, rtol=0)
    assert [entry.top[0][0] for entry in output.prompt_logprobs] == expected.argmax(1).tolist()
    assert engine.counts.get("preemptions") > 0
