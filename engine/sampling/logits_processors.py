"""Applies logit bias, penalties, `min_tokens` and grammar masks to a batch of logits."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from msgspec import Struct

from engine.messages import Sampling
from engine.sampling import tables as layout
from engine.sampling.batch import DEPTH, MASK, PATH, POSITION, SLOT, SamplingBatch
from engine.sampling.lease import SlotLease
from engine.sampling.tables import SamplingTables


class SamplingRow(Struct, frozen=True):
    """What is needed to sample one row of logits: the token that follows `text` and then `path`."""

    sampling: Sampling
    text: Sequence[int]  # the prompt and the committed output
    prompt_length: int
    path: Sequence[int] = ()  # draft tokens down to this node, or placeholders (`tokens_on_device`)
    mask: bytes | None = None  # a bit for each token that a grammar allows
    skipped: int = 0  # further tokens before this row, which a head has not chosen yet
    lease: SlotLease | None = None  # Without a lease, the whole text is sent to the device on every call.

    @property
    def position(self) -> int:
        return len(self.text) + len(self.path) + self.skipped


def adjust_logits(logits: torch.Tensor, tables: SamplingTables, batch: SamplingBatch) -> torch.Tensor:
    """Returns the adjusted logits [rows, vocab], and leaves `logits` unchanged."""
    if batch.masks is not None:
        logits = _masked(logits, batch.masks, batch.records[:, MASK])
    if not (batch.needs & (layout.COUNTS | layout.BIAS) and len(tables.state)):
        return logits
    parameters = tables.slots[batch.records[:, SLOT], : layout.BLOCK_WORDS]
    if batch.needs & layout.BIAS:
        logits = logits + _state_rows(tables, parameters[:, layout.BIAS_ROW]).view(torch.float32)
    if batch.needs & layout.COUNTS:
        words, (path, counts) = _state_rows(tables, parameters[:, layout.COUNTS_ROW]), _paths(batch)
        words.scatter_add_(1, *_countable(path, counts, tables.vocab_size))
        logits = _penalised(logits, words, parameters, batch.records[:, POSITION])
    return logits


def count_tokens(
    tables: SamplingTables, slots: torch.Tensor, tokens: torch.Tensor, counts: torch.Tensor
) -> None:
    """Adds the first `counts` of each slot's `tokens` to its output's counts, if it has any."""
    if len(tables.state):
        rows = tables.slots[slots, layout.COUNTS_ROW].long()
        index, ones = _countable(tokens, counts * (rows >= 0), tables.vocab_size)
        index = index + rows.clamp_min(0)[:, None] * tables.vocab_size
        tables.state.view(-1).index_add_(0, index.flatten(), ones.flatten())


def _masked(logits: torch.Tensor, masks: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    packed = masks[rows.clamp_min(0)].masked_fill_(rows[:, None] < 0, 0xFF)
    bits = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device)
    return logits.masked_fill((bits & 1).flatten(1)[:, : logits.shape[1]] == 0, -math.inf)


def _state_rows(tables: SamplingTables, rows: torch.Tensor) -> torch.Tensor:
    """[rows, vocab]: a copy of these rows of the state, with zeros for row -1."""
    return tables.state.index_select(0, rows.clamp_min(0)).mul_(rows[:, None] >= 0)


def _paths(batch: SamplingBatch) -> tuple[torch.Tensor, torch.Tensor]:
    path = batch.records[:, PATH:].long()
    if batch.guessed is not None:
        path = torch.where(path < 0, batch.guessed[(~path).clamp_(0, len(batch.guessed) - 1)], path)
    return path, batch.records[:, DEPTH]


def _countable(tokens: torch.Tensor, counts: torch.Tensor, vocab: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns tokens that are safe as indices, and 1 for each that is neither padding nor unknown."""
    known = tokens.clamp(0, vocab - 1)
    real = torch.arange(tokens.shape[1], device=tokens.device) < counts[:, None]
    return known.long(), (real & (known == tokens)).int()


def _penalised(
    logits: torch.Tensor, words: torch.Tensor, parameters: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """A GPU computes every token, so that no shape depends on the data. A CPU skips the words that are 0."""
    early, amounts = positions < parameters[:, layout.MIN_LENGTH], parameters.view(torch.float32)
    if not logits.is_cpu:
        values, counts = _penalised_once(logits, words, amounts[:, None], early[:, None])
        return values - counts * amounts[:, layout.FREQUENCY, None]
    found = np.flatnonzero(words.numpy() != 0)  # NumPy finds them several times faster than torch does.
    rows, tokens = map(torch.from_numpy, np.divmod(found, words.shape[1]))
    amounts = amounts[:, : layout.FREQUENCY + 1].index_select(0, rows)
    values, counts = _penalised_once(logits[rows, tokens], words[rows, tokens], amounts, early[rows])
    # Seeded text on a CPU is defined by one subtraction for each occurrence, which rounds unlike a product.
    occurrences = torch.from_numpy(np.repeat(np.arange(len(counts)), counts.numpy()))
    values.index_add_(0, occurrences, amounts[occurrences, layout.FREQUENCY], alpha=-1)
    return logits.index_put((rows, tokens), values)


def _penalised_once(
    values: torch.Tensor, words: torch.Tensor, amounts: torch.Tensor, early: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Applies all but the frequency penalty, and also returns how often the output has each token."""
    counts, repetition = words & layout.COUNT_BITS, amounts[..., layout.REPETITION]
    values = torch.where(early & (words & layout.IS_STOP != 0), values - math.inf, values)
    repeated = torch.where(values > 0, values / repetition, values * repetition)
    values = torch.where(words & ~layout.IS_STOP != 0, repeated, values)
    return torch.where(counts > 0, values - amounts[..., layout.PRESENCE], values), counts
