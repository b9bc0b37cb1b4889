"""Turns the results of a block's one pass into the logits of any node of a tree.

A position's logits are the same for every node at that depth in DFlash. DFlash 2 and DSpark add a low-rank
term that depends on the node's own token, so each branch goes on in its own way.
"""

from collections.abc import Mapping
from typing import Any

import torch

from engine.nn.weights import WeightLoader
from proposers.heads.vocabulary import DraftLMHead

Features = tuple[torch.Tensor, ...]  # Each has a row for each drafted position of each request.


class BlockLogits:
    """DFlash's logits, and the base of the others."""

    depends_on_path = False

    def __init__(self, vocabulary: DraftLMHead) -> None:
        self._vocabulary = vocabulary

    def features(self, logits: torch.Tensor, hidden: torch.Tensor) -> Features:
        """Takes the LM head's output and its input, once for each block."""
        return (self._vocabulary.to_target_vocab(logits),)

    def __call__(self, features: Features, tokens: torch.Tensor) -> torch.Tensor:
        """Returns float32 [rows, vocab]: the logits that follow `tokens`, with their positions' features."""
        return features[0]


class MarkovLogits(BlockLogits):
    """DSpark's logits. The last token gives every next token a bias."""

    depends_on_path = True

    def __init__(self, vocabulary: DraftLMHead, own: WeightLoader, rank: int) -> None:
        super().__init__(vocabulary)
        self._before = _codebook(own, "markov_head.markov_w1.weight", rank)[: own.spec.vocab_size].to(
            own.device
        )
        after = vocabulary.known_rows(_codebook(own, "markov_head.markov_w2.weight", rank))
        self._after = own.format.convert(after, None)

    def features(self, logits: torch.Tensor, hidden: torch.Tensor) -> Features:
        return (logits,)

    def __call__(self, features: Features, tokens: torch.Tensor) -> torch.Tensor:
        before = self._before.index_select(0, tokens)
        bias = self._after(before.float() if self._after.computes_in_float32 else before)
        return self._vocabulary.to_target_vocab(features[0].float() + bias)


class CandidateLogits(BlockLogits):
    """Scores only a position's `top_k` best tokens against the last token, and rules out all others.

    DFlash 2 weighs each rank of that score by the position's hidden state. DSpark has no such weights.
    """

    depends_on_path = True

    def __init__(self, vocabulary: DraftLMHead, own: WeightLoader, settings: Mapping[str, Any]) -> None:
        super().__init__(vocabulary)
        self._top_k, self._gate, self._scale = min(settings["top_k"], vocabulary.head.outputs), None, 1.0
        if rank := settings.get("selector_rank"):
            names = [f"candidate_selector.{side}_codebook" for side in ("predecessor", "successor")]
            self._gate = own.linear("candidate_selector.hidden_projection", rank, own.spec.width)
        else:
            names, rank = [f"markov_head.markov_w{n}.weight" for n in (1, 2)], settings["markov_rank"]
            self._scale = settings["logit_scale"]
        before, after = (_codebook(own, name, rank) for name in names)
        self._before, self._after = before.to(own.device), vocabulary.known_rows(after).to(own.device)

    def features(self, logits: torch.Tensor, hidden: torch.Tensor) -> Features:
        best, rows = self._vocabulary.scaled(logits).topk(self._top_k)
        after = self._after[rows].float()  # [positions, top_k, rank]
        after = after * self._gate(hidden)[:, None] if self._gate else after * self._scale
        return best, self._vocabulary.tokens_of(rows), after

    def __call__(self, features: Features, tokens: torch.Tensor) -> torch.Tensor:
        best, candidates, after = features
        scores = best + (after * self._before.index_select(0, tokens)[:, None]).sum(2)
        return self._vocabulary.only(candidates, scores)


def load_block_logits(vocabulary: DraftLMHead, own: WeightLoader, settings: Mapping[str, Any]) -> BlockLogits:
    if settings.get("top_k"):
        return CandidateLogits(vocabulary, own, settings)
    rank = settings.get("markov_rank")
    return MarkovLogits(vocabulary, own, rank) if rank else BlockLogits(vocabulary)


def _codebook(own: WeightLoader, key: str, rank: int) -> torch.Tensor:
    return own.checkpoint.read(key, (None, rank))
