"""A user's own methods, written with only the names that "Adding a method" has always pointed to."""

from typing import Literal

import pytest

from engine.contracts import Proposer
from engine.messages import Ask, Proposal
from engine.model.spec import DraftSpec
from engine.rounds.ngrams import NgramIndex
from engine.tree import Tree
from proposers.ngram import match_confidence
from proposers.options import LookupOptions, WorkerOptions
from tests.support import engine as support
from tests.support.engine import Engine, generation, run_all, speculated
from tests.support.models import random_prompts, stock_greedy


class BigramProposer(Proposer):
    def __init__(self):
        self._texts = {}

    def propose(self, asks):
        return Proposal({ask.id: self._guess(ask) for ask in asks})

    def release(self, ids):
        for request_id in ids:
            self._texts.pop(request_id, None)

    def _guess(self, ask: Ask):
        if not ask.start:
            self._texts[ask.id] = NgramIndex(range(1, 2), 1, ask.sampling.cache_salt)
        text = self._texts[ask.id]
        text.extend(ask.tokens)
        for start in text.places(text.tokens, 1):
            tokens = text.tokens[start : start + ask.budget.depth]
            return Tree.chain(tokens, [match_confidence(1)] * len(tokens))
        return Tree()


class InRouter(LookupOptions):
    method: Literal["bigram"] = "bigram"

    def build(self):
        return BigramProposer()


class InWorker(WorkerOptions):
    method: Literal["bigram"] = "bigram"
    model: str = "none"

    def describe(self, target, tokenizer):
        return DraftSpec(target, target)

    def build(self, spec, runtime):
        return BigramProposer()


@pytest.mark.parametrize("options", [InRouter, InWorker])
def test_it_drafts_and_the_text_is_unchanged(tiny, monkeypatch, options):
    # This stands for the line that the user adds to `proposers/registry.py`.
    monkeypatch.setattr(
        support, "parse_live_config", lambda _: [options.parse({"num_speculative_tokens": 3})]
    )
    model, prompts = tiny(initializer_range=0.02), random_prompts(4)
    outputs = run_all(Engine(model).router, [generation(prompt, 60) for prompt in prompts])
    assert [tuple(output.tokens) for output in outputs] == stock_greedy(model, prompts, 60)
    assert speculated(outputs)
