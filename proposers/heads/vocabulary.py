"""Loads a head's embedding and LM head, from its own checkpoint or else from the target's."""

import math
from dataclasses import replace

import torch

from engine.errors import ConfigError
from engine.nn.linear import LinearLayer
from engine.nn.weights import WeightLoader
from engine.quant.matrix import Matrix


class DraftLMHead:
    """A head's output layer, which may cover only a reduced draft vocabulary."""

    def __init__(
        self, rows: Matrix, tokens: torch.Tensor | None, weights: WeightLoader, scale: float = 1.0
    ) -> None:
        """`rows` are the weights for `tokens`, or for all tokens if None. `scale` multiplies the logits."""
        self._size, self._scale, self._cap = weights.spec.vocab_size, scale, weights.spec.logit_cap
        self._tokens, self._known = None, torch.arange(len(rows))
        if tokens is not None:
            if not len(tokens) or int(tokens.min()) < 0:
                raise ConfigError(f"The reduced vocabulary of {weights.spec.name!r} is not valid.")
            known = tokens < self._size  # Larger ids are padding.
            rows, self._tokens, self._known = (
                rows[known],
                tokens[known].to(weights.device),
                known.nonzero()[:, 0],
            )
        self.head: LinearLayer = weights.format.convert(rows, None)

    @classmethod
    def load(
        cls, own: WeightLoader, target: WeightLoader, reduced_size: int | None, scale: float
    ) -> "DraftLMHead":
        """Loads EAGLE-3's and DFlash's layout, in which row i is for the target's token `i + d2t[i]`."""
        if "d2t" not in own.checkpoint and not reduced_size:
            return cls(output_rows(own, target, "lm_head.weight"), None, own, scale)
        offsets = own.checkpoint.read("d2t", (reduced_size,), dtype=torch.long)
        rows = own.checkpoint.read("lm_head.weight", (len(offsets), own.spec.width))
        return cls(rows, offsets + torch.arange(len(offsets)), own, scale)

    def to_target_vocab(self, logits: torch.Tensor) -> torch.Tensor:
        """Returns float32 [rows, vocab] indexed by the target's ids, so tokens get the target's noise."""
        if self._tokens is None:
            return self.scaled(logits)
        return self._ruled_out(len(logits), logits.device).index_copy_(1, self._tokens, self.scaled(logits))

    def scaled(self, logits: torch.Tensor) -> torch.Tensor:
        return soft_cap(logits.float() if self._scale == 1 else logits.float() * self._scale, self._cap)

    def known_rows(self, matrix: torch.Tensor) -> torch.Tensor:
        """Takes a matrix with a row for each row of the stored LM head, and keeps those that `head` kept."""
        if len(matrix) <= int(self._known[-1]):
            raise ConfigError(f"A head's table has {len(matrix)} rows, which are too few for its vocabulary.")
        return matrix[self._known]

    def tokens_of(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self._tokens is None else self._tokens[rows]

    def only(self, tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Logits in which each row's `tokens` have these scores, and no other token can be picked."""
        return self._ruled_out(len(tokens), tokens.device).scatter_(1, tokens, scores)

    def _ruled_out(self, rows: int, device: torch.device) -> torch.Tensor:
        return torch.full((rows, self._size), -math.inf, device=device)


def soft_cap(logits: torch.Tensor, cap: float) -> torch.Tensor:
    return (logits / cap).tanh() * cap if cap else logits


def embedding(own: WeightLoader, target: WeightLoader, key: str, rows: int = 0) -> torch.Tensor:
    """The unscaled embedding table. With `rows` above the vocabulary size, it includes padding rows."""
    source = own if _is_own(own, target, key) else target
    padded = replace(source, spec=replace(source.spec, vocab_size=max(rows, source.spec.vocab_size)))
    return padded.embedding(key) if source is own else padded.embedding()


def output_rows(own: WeightLoader, target: WeightLoader, key: str) -> Matrix:
    return own.head_rows(key) if _is_own(own, target, key) else target.head_rows()


def _is_own(own: WeightLoader, target: WeightLoader, key: str) -> bool:
    return key in own.checkpoint or own.spec.width != target.spec.width
