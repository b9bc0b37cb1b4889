"""Packs the samples of a training step into micro-batches, with no padding and with shared prefixes."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from engine.cache.batch import Span
from engine.cache.hidden_states import unpack
from engine.samples import SAMPLE_TOKENS, TrainingSample
from engine.tree import ROOT
from proposers.training.cacheless_decoder import tree_span
from proposers.training.losses import TargetTopK

MAX_ROWS = SAMPLE_TOKENS  # This bounds the activations that a micro-batch keeps for the backward pass.


class PrefixTree:
    """Token sequences as a trie. Each node is a row of the batch, so a shared prefix is computed once."""

    def __init__(self) -> None:
        self._rows: dict[tuple[Hashable, int, int], int] = {}  # by prefix key, parent row and token

    def __len__(self) -> int:
        return len(self._rows)

    def num_new_rows(self, tokens: Sequence[int], prefix_key: Hashable) -> int:
        row = ROOT
        for shared, token in enumerate(tokens):
            if (prefix_key, row, token) not in self._rows:
                return len(tokens) - shared
            row = self._rows[prefix_key, row, token]
        return 0

    def add(self, tokens: Sequence[int], prefix_key: Hashable) -> list[int]:
        """Returns each token's row. Only sequences with the same `prefix_key` share rows."""
        rows = [ROOT]
        for token in tokens:
            rows.append(self._rows.setdefault((prefix_key, rows[-1], token), len(self._rows)))
        return rows[1:]

    def span(self) -> Span:
        _, parents, tokens = zip(*self._rows, strict=True)
        return tree_span(tokens, parents)


class _PackedSample(NamedTuple):
    sample: TrainingSample
    rows: list[int]
    num_labels: int  # This many of the last rows each predict a token of the answer.


class MicroBatch:
    """The samples of one forward and backward pass.

    A head takes each token with the hidden state before it, so a head has no row for a sample's first token.
    """

    def __init__(self, head: bool, vocab_size: int, device: torch.device) -> None:
        self.tree, self._head, self._last_token, self._device = PrefixTree(), head, vocab_size - 1, device
        self._packed: list[_PackedSample] = []

    def add(self, sample: TrainingSample) -> bool:
        """Returns False if the micro-batch has no room for the sample."""
        # As in serving, a token beyond the drafter's vocabulary is replaced by its last token.
        tokens = [min(token, self._last_token) for token in sample.tokens[self._head : -1]]
        prefix_key: Hashable = None
        if self._head:  # The hidden states also depend on the first token, and on any truncated tokens.
            prefix_key = object() if sample.sampling.cut_tokens else sample.tokens[0]
        if self._packed and len(self.tree) + self.tree.num_new_rows(tokens, prefix_key) > MAX_ROWS:
            return False
        self._packed.append(
            _PackedSample(sample, self.tree.add(tokens, prefix_key), num_labels(sample, self._head))
        )
        return True

    @property
    def answer_rows(self) -> torch.Tensor:
        rows = [row for each in self._packed for row in each.rows[-each.num_labels :]]
        return torch.tensor(rows, device=self._device)

    def target_topk(self) -> TargetTopK:
        """Returns the target's top-k logprobs for the answer rows."""
        columns = (
            (
                sample.top_tokens[-count:].astype(np.int64),
                sample.top_logprobs[-count:],
                np.full((count, 1), sample.sampling.temperature, np.float32),
            )
            for sample, _, count in self._packed
        )
        return TargetTopK(
            *(torch.from_numpy(np.concatenate(c)).to(self._device) for c in zip(*columns, strict=True))
        )

    def states(self, width: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the target's hidden states: each row's input, and each answer row's expected output."""
        inputs, expected = torch.empty(len(self.tree), width, device=self._device), []
        for sample, rows, count in self._packed:
            assert sample.states
            (own,) = unpack(sample.states, self._device, torch.float32).values()
            inputs[rows] = own[:-1]
            expected.append(own[-count:])
        return inputs, torch.cat(expected)


def num_labels(sample: TrainingSample, head: bool) -> int:
    """Returns how many of the sample's answer tokens the drafter is trained to predict."""
    if head and not (sample.states and sample.states.lengths):
        return 0
    return max(0, len(sample.tokens) - max(sample.prompt_length, 1 + head))


def micro_batches(
    samples: Sequence[TrainingSample], head: bool, vocab_size: int, device: torch.device
) -> list[MicroBatch]:
    batches: list[MicroBatch] = []
    for sample in sorted(samples, key=lambda each: each.tokens):  # Sorting puts shared prefixes together.
        if num_labels(sample, head) and not (batches and batches[-1].add(sample)):
            batches.append(MicroBatch(head, vocab_size, device))
            batches[-1].add(sample)
    return batches
