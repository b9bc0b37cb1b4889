"""Measures the KL divergence between two models' next-token distributions, as after quantisation."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from engine.cache.batch import Span
from engine.cache.block_table import blocks_for
from engine.nn.decoder import Decoder

_ROWS = 256  # tokens in one forward pass


@dataclass(frozen=True, slots=True)
class Passage:
    tokens: Sequence[int]
    scored: int  # how many of the last tokens are predicted


@dataclass(frozen=True, slots=True)
class Divergence:
    tokens: int
    mean_kl: float  # of the other model from the original, in nats
    standard_error: float  # as if the tokens were independent
    p99_kl: float
    top1_agreement: float
    perplexity: float
    original_perplexity: float


def predictions(decoder: Decoder, passages: Iterable[Passage]) -> Iterator[torch.Tensor]:
    """Logits [rows, vocab] on the CPU for the scored tokens, in order. Overwrites the start of the cache."""
    for passage in passages:
        tokens = passage.tokens[:-1]
        blocks, first = range(blocks_for(len(tokens))), len(tokens) - passage.scored
        for start in range(0, len(tokens), _ROWS):
            end = min(start + _ROWS, len(tokens))
            span = Span(tokens[start:end], blocks, start, end, num_logits=max(0, end - max(start, first)))
            logits = decoder.forward([span])
            if span.num_logits:
                yield logits.cpu()


def divergence(
    originals: Iterable[torch.Tensor], others: Iterable[torch.Tensor], passages: Iterable[Passage]
) -> Divergence:
    """`originals` and `others` are the two models' `predictions` for the passages."""
    actual = [token for each in passages for token in each.tokens[-each.scored :]]
    rows = zip(*((row for logits in model for row in logits) for model in (originals, others)), strict=True)
    figures = []
    for token, pair in zip(actual, rows, strict=True):
        p, q = (logits.double().log_softmax(0) for logits in pair)
        figures.append(torch.stack([(p.exp() * (p - q)).sum(), p.argmax() == q.argmax(), q[token], p[token]]))
    table = torch.stack(figures)
    kl, (mean, agreement, own, original) = table[:, 0], table.mean(0).tolist()
    error = float(kl.std(correction=int(len(kl) > 1))) / math.sqrt(len(kl))
    return Divergence(
        len(kl), mean, error, float(kl.quantile(0.99)), agreement, math.exp(-own), math.exp(-original)
    )
