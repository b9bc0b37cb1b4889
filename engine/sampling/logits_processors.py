"""Applies logit bias, penalties, `min_tokens` and grammar masks to a batch of logits."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray

from engine.device.memory import to_device, tokens_on_device
from engine.messages import Sampling


class SamplingRow(Struct, frozen=True):
    """What is needed to sample one row of logits: the token that follows `text` and then `path`."""

    sampling: Sampling
    text: Sequence[int]  # the prompt and the committed output
    prompt_length: int
    path: Sequence[int] = ()  # draft tokens down to this node, or placeholders (`tokens_on_device`)
    mask: bytes | None = None  # a bit for each token that a grammar allows
    skipped: int = 0  # further tokens before this row, which a head has not chosen yet

    @property
    def position(self) -> int:
        return len(self.text) + len(self.path) + self.skipped


def adjust_logits(
    logits: torch.Tensor, places: Sequence[SamplingRow], guessed: torch.Tensor | None = None
) -> torch.Tensor:
    """Returns the adjusted logits [rows, vocab], and leaves `logits` unchanged."""
    adjusting = [(row, place) for row, place in enumerate(places) if place.sampling.adjusts_logits]
    masked = {row: place.mask for row, place in enumerate(places) if place.mask is not None}
    if not (adjusting or masked):
        return logits
    logits = logits.clone(memory_format=torch.contiguous_format)
    if masked:
        _mask(logits, masked)
    if adjusting:
        _penalise(logits, adjusting, guessed)
    return logits


def _mask(logits: torch.Tensor, masks: dict[int, bytes]) -> None:
    device, vocab = logits.device, logits.shape[1]
    size = -(-vocab // 8)
    packed = np.frombuffer(bytearray().join(m[:size].ljust(size, b"\0") for m in masks.values()), np.uint8)
    shifts = torch.arange(8, dtype=torch.uint8, device=device)
    bits = to_device(packed, device, torch.uint8)[:, None] >> shifts
    forbidden = (bits & 1).view(len(masks), -1)[:, :vocab] == 0
    rows = to_device(list(masks), device)
    logits[rows] = logits[rows].masked_fill_(forbidden, -math.inf)


class _Entries:
    """Collects (row, token, amount) entries, so that one indexing operation can apply them all."""

    def __init__(self, logits: torch.Tensor, guessed: torch.Tensor | None) -> None:
        self._logits, self._guessed = logits, guessed
        self._rows: list[int] = []
        self._tokens: list[NDArray[np.int64]] = []
        self._amounts: list[NDArray[np.float32]] = []

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, row: int, tokens: NDArray[np.int64], amounts: float | Sequence[float]) -> None:
        self._rows.append(row)
        self._tokens.append(tokens)
        self._amounts.append(np.full(len(tokens), amounts, np.float32))

    def on_device(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each entry's index in the flattened logits, and its amount."""
        device, vocab = self._logits.device, self._logits.shape[1]
        starts = np.repeat(np.array(self._rows) * vocab, [len(own) for own in self._tokens])
        tokens = tokens_on_device(np.concatenate(self._tokens), device, self._guessed)
        amounts = to_device(np.concatenate(self._amounts), device, torch.float32)
        return to_device(starts, device) + tokens, amounts


def _penalise(
    logits: torch.Tensor, places: list[tuple[int, SamplingRow]], guessed: torch.Tensor | None
) -> None:
    flat, vocab = logits.view(-1), logits.shape[1]
    bias, repetition, presence, frequency = (_Entries(logits, guessed) for _ in range(4))
    text, committed = None, _array(())
    for row, place in places:
        s = place.sampling
        amounts = dict(s.logit_bias)
        if place.position - place.prompt_length < s.min_tokens:
            amounts |= dict.fromkeys(s.stop_token_ids, -math.inf)
        # A draft's vocabulary may lack the target's last few tokens.
        if known := {token: amount for token, amount in amounts.items() if token < vocab}:
            bias.add(row, _array(known), list(known.values()))
        if not s.penalises:
            continue
        if place.text is not text:  # A request's rows are adjacent, so its text is converted once.
            text, committed = place.text, _array(place.text)
        tokens = np.concatenate([committed, _array(place.path)])
        if s.repetition_penalty != 1:
            repetition.add(row, tokens, s.repetition_penalty)
        if s.presence_penalty:
            presence.add(row, tokens[place.prompt_length :], s.presence_penalty)
        if s.frequency_penalty:
            frequency.add(row, tokens[place.prompt_length :], s.frequency_penalty)
    # An assignment counts a repeated token once, since it writes the same value each time.
    if bias:
        flat.index_add_(0, *bias.on_device())
    if repetition:
        index, penalty = repetition.on_device()
        values = flat[index]
        flat[index] = torch.where(values > 0, values / penalty, values * penalty)
    if presence:
        index, penalty = presence.on_device()
        flat[index] -= penalty
    if frequency:
        flat.index_add_(0, *frequency.on_device(), alpha=-1)


def _array(tokens: Iterable[int]) -> NDArray[np.int64]:
    return np.fromiter(tokens, np.int64)
