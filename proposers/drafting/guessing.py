"""From a model's logits to a node's children, by the rule that the target samples by."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import torch

from engine.grammar import Grammars, Guide
from engine.messages import Ask, Budget
from engine.model import sampling
from engine.model.batch_sampling import best_of_rows
from engine.model.sampling import Place
from proposers.drafting import growth
from proposers.drafting.growth import Node

_CHILDREN = 8
# A draft's first guess is the target's more often than its own softmax says.
_CONFIDENCE_TEMPERATURE = 0.8
_COMPILE_SECONDS = 0.02  # past which guessing starts without the grammar

_compiler = ThreadPoolExecutor(1)


class Text:
    """A request's committed tokens, and the guesses below the last one."""

    def __init__(self, ask: Ask, grammars: Grammars | None) -> None:
        self.id, self.sampling, self.prompt_length = ask.id, ask.sampling, ask.prompt_length
        self.text = list(ask.tokens)
        self.root = Node(self.text[-1], 1.0, None)
        self.budget = Budget(depth=0)
        self._compiling = None
        if grammars and ask.sampling.grammar:
            self._compiling = _compiler.submit(grammars.guide, ask.sampling.grammar)
            wait([self._compiling], _COMPILE_SECONDS)

    @property
    def guide(self) -> Guide | None:
        if not (self._compiling and self._compiling.done()) or self._compiling.exception():
            return None
        guide = self._compiling.result()
        guide.follow(self.text[self.prompt_length :])
        return guide

    def place(self, node: Node) -> Place:
        path, guide = node.path(), self.guide
        return Place(self.sampling, self.text, self.prompt_length, path, guide.mask(path) if guide else None)


def guess(nodes: Sequence[tuple[Text, Node]], logits: torch.Tensor | Sequence[torch.Tensor]) -> None:
    """Gives each node its children, from its row of logits."""
    places = [text.place(node) for text, node in nodes]
    if not places or logits[0].is_cpu:
        best = [
            sampling.best(sampling.score_at(*pair), _CHILDREN) for pair in zip(logits, places, strict=True)
        ]
    else:
        best = best_of_rows(torch.stack(list(logits)), places, _CHILDREN)
    for (_, node), (tokens, scores) in zip(nodes, best, strict=True):
        weights = [math.exp((s - scores[0]) / _CONFIDENCE_TEMPERATURE) for s in scores if math.isfinite(s)]
        children = [
            Node(token, weight / sum(weights), node) for token, weight in zip(tokens, weights, strict=False)
        ]
        node.children = children if math.isfinite(scores[0]) else [Node(tokens[0], 0.0, node)]


def guess_by_depth(levels: Mapping[Text, torch.Tensor]) -> None:
    """Grows whole trees from [depth, vocab] logits that do not depend on the path, so cost no pass."""
    for text, logits in levels.items():
        text.budget = replace(text.budget, depth=min(text.budget.depth, len(logits)), step_price=0.0)
    while nodes := [(text, node) for text in levels for node, _ in growth.frontier(text.root, text.budget)]:
        guess(nodes, [levels[text][len(node.path())] for text, node in nodes])
