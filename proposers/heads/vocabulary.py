"""A head's two ends: the embedding, and an output layer that may know only some of the tokens."""

import math

import torch

from engine.errors import ConfigError
from engine.model.linear import Linear
from engine.model.weights import WeightLoader


class Vocabulary:
    def __init__(self, rows: torch.Tensor, tokens: torch.Tensor | None, weights: WeightLoader) -> None:
        """`rows` are the output layer's, for `tokens`, or for every token."""
        self._size = weights.spec.vocab_size
        self._tokens = None
        if tokens is not None:
            if not len(tokens) or int(tokens.min()) < 0:
                raise ConfigError(f"The reduced vocabulary of {weights.spec.name!r} is not valid.")
            known = tokens < self._size  # the rest are padding
            rows, self._tokens = rows[known], tokens[known].to(weights.device)
        self.head: Linear = weights.format.convert(rows, None)

    @classmethod
    def load(cls, own: WeightLoader, target: WeightLoader, reduced_size: int | None) -> "Vocabulary":
        """As EAGLE-3 and DFlash store it: `d2t` holds each token's id less its row."""
        if "d2t" not in own.checkpoint and not reduced_size:
            return cls((own if "lm_head.weight" in own.checkpoint else target).head_rows(), None, own)
        offsets = own.checkpoint.read("d2t", (reduced_size,), dtype=torch.long)
        rows = own.checkpoint.read("lm_head.weight", (len(offsets), own.spec.width))
        return cls(rows, offsets + torch.arange(len(offsets)), own)

    def widen(self, logits: torch.Tensor) -> torch.Tensor:
        """float32 [rows, vocab], in which a token has the target's place for it, and so its noise."""
        if self._tokens is None:
            return logits.float()
        whole = logits.new_full((len(logits), self._size), -math.inf, dtype=torch.float32)
        return whole.index_copy_(1, self._tokens, logits.float())


def embedding(own: WeightLoader, target: WeightLoader, key: str) -> torch.Tensor:
    return own.embedding(key) if key in own.checkpoint else target.embedding()
