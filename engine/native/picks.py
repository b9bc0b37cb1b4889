"""The target's own token below each node of a tree."""

from collections.abc import Callable, Sequence

import torch

from engine.model import sampling
from engine.model.batch_sampling import best_of_rows
from engine.model.sampling import Place
from engine.native.scheduler import Work
from engine.tree import ROOT

Picks = Callable[[Work, int], tuple[int, float]]  # a token and its score
Judged = Sequence[tuple[Work, torch.Tensor]]  # with the logits of its root and nodes


def on_demand(judged: Judged) -> Picks:
    """For a CPU, where only the rows on the accepted path are worth sampling."""
    logits = {work.entry.id: own for work, own in judged}

    def pick(work: Work, node: int) -> tuple[int, float]:
        scores = sampling.score_at(logits[work.entry.id][node + 1], _place(work, node))
        token = sampling.argmax(scores)
        return token, float(scores[token])

    return pick


def all_at_once(judged: Judged) -> Picks:
    """For a GPU, where the host should wait for the device only once."""
    nodes = [(work, node) for work, _ in judged for node in range(ROOT, len(work.tree))]
    rows = torch.cat([own for _, own in judged]) if judged else torch.empty(0)
    best = best_of_rows(rows, [_place(*pair) for pair in nodes], 1)
    picks = {
        (work.entry.id, node): (tokens[0], scores[0])
        for (work, node), (tokens, scores) in zip(nodes, best, strict=True)
    }
    return lambda work, node: picks[work.entry.id, node]


def _place(work: Work, node: int) -> Place:
    entry = work.entry
    mask = entry.masks[node + 1] if entry.masks else None
    return Place(entry.sampling, entry.tokens, entry.prompt_length, work.tree.path(node), mask)
