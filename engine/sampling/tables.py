"""Each request's sampling parameters, noise keys and penalty state, which stay on the device for its life.

`engine/cpu/kernels/sampling.h` and the Triton kernels read the same layout.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine.device.memory import to_device
from engine.messages import Sampling
from engine.sampling.gumbel_noise import noise_keys
from engine.sampling.lease import MAX_NOISE_POSITIONS, SlotLease

GREEDY_BELOW = 1e-5

# A slot is made of blocks of int32 words. One has the parameters, and the rest are a ring of noise keys.
BLOCK_WORDS = 32
RING = 512  # The two words of a position's key are at BLOCK_WORDS + 2 * (position % RING).
SLOT_WORDS = BLOCK_WORDS + 2 * RING
_BLOCK_KEYS = BLOCK_WORDS // 2
_SLOT_BLOCKS = SLOT_WORDS // BLOCK_WORDS
assert MAX_NOISE_POSITIONS + 2 * _BLOCK_KEYS <= RING  # The keys at either end are written in whole blocks.

# These parameters are floats. Temperature 0 is greedy, and FLOOR is the lowest scaled logit that min_p keeps.
TEMPERATURE, FLOOR, TOP_K, TOP_P, REPETITION, PRESENCE, FREQUENCY = range(7)
# Stop tokens are forbidden before position MIN_LENGTH. The other two are rows of the state, or -1 for none.
MIN_LENGTH, COUNTS_ROW, BIAS_ROW = range(7, 10)
_PARAMETERS = struct.Struct(f"<7f3i{4 * (BLOCK_WORDS - 10)}x")

# A row of counts has one word for each token: two flags, and how often the output has the token.
IN_PROMPT, IS_STOP = 1 << 30, 1 << 29
COUNT_BITS = IS_STOP - 1

# These flags name the steps of sampling that a request, or any row of a batch, needs.
NOISE, TRUNCATION, COUNTS, BIAS = 1, 2, 4, 8
EVERY_STEP = NOISE | TRUNCATION | COUNTS | BIAS

PLAIN_SLOT = 0  # Greedy requests with no penalties share this slot, and so do a batch's padding rows.
_FIRST_SLOTS = 64


class SamplingTables:
    """Gives requests their slots, and stages what the device lacks until `Sampler.flush`.

    Either tensor is replaced by one of twice the size when it is full, and `generation` then changes. A CUDA
    graph that was captured in another generation must not be replayed.
    """

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.vocab_size, self.device, self.generation = vocab_size, device, 0
        self.slots = torch.empty(0, SLOT_WORDS, dtype=torch.int32, device=device)
        # A request takes one row for penalties and `min_tokens`, and one for the bits of its logit biases.
        self.state = torch.empty(0, vocab_size, dtype=torch.int32, device=device)
        self._free_slots: list[int] = []
        self._free_rows: list[int] = []
        self.staged_blocks = {PLAIN_SLOT: _PARAMETERS.pack(0, -math.inf, vocab_size, 1, 1, 0, 0, 0, -1, -1)}
        self.staged_tokens: dict[int, Sequence[int]] = {}  # by slot
        self.reserve(_FIRST_SLOTS, 0)
        self._free_slots.remove(PLAIN_SLOT)

    def reserve(self, slots: int, state_rows: int) -> None:
        """Grows the tensors to at least these sizes, so that the generation need not change later."""
        self.slots = self._grown(self.slots, slots, self._free_slots)
        self.state = self._grown(self.state, state_rows, self._free_rows)

    def prepare(
        self, lease: SlotLease, sampling: Sampling, text: Sequence[int], prompt_length: int, ahead: int
    ) -> int:
        """Returns the request's slot, and stages its new tokens and its keys up to `len(text) + ahead`."""
        length = len(text)
        if lease.owner is not self or lease.counted > length:
            self._admit(lease, sampling, text, prompt_length)
        slot, needs = lease.slot, lease.needs
        if needs & COUNTS and lease.counted < length:
            new, staged = text[lease.counted :], self.staged_tokens
            staged[slot] = [*staged[slot], *new] if slot in staged else new
            lease.counted = length
        if needs & NOISE and lease.keyed <= length + ahead:
            if ahead > MAX_NOISE_POSITIONS:
                raise ValueError(
                    f"Noise keys reach at most {MAX_NOISE_POSITIONS} positions ahead, not {ahead}."
                )
            for first in range(
                max(lease.keyed, length - length % _BLOCK_KEYS), length + ahead + 1, _BLOCK_KEYS
            ):
                block = slot * _SLOT_BLOCKS + 1 + first % RING // _BLOCK_KEYS
                self.staged_blocks[block] = noise_keys(
                    sampling.seed, first + sampling.cut_tokens, _BLOCK_KEYS
                )
                lease.keyed = first + _BLOCK_KEYS
        return slot

    def write_blocks(self, indices: torch.Tensor, words: torch.Tensor) -> None:
        """Runs on the device: overwrites whole blocks of the slots."""
        self.slots.view(-1, BLOCK_WORDS)[indices] = words.view(-1, BLOCK_WORDS)

    def write_state(self, row: int, prompt: torch.Tensor, tokens: torch.Tensor, words: torch.Tensor) -> None:
        """Runs on the device: clears a row, flags the prompt's tokens, and adds `words` at `tokens`."""
        self.state[row].zero_().index_fill_(0, prompt, IN_PROMPT).index_add_(0, tokens, words)

    def _admit(self, lease: SlotLease, s: Sampling, text: Sequence[int], prompt_length: int) -> None:
        lease.release()
        lease.slot, lease.needs, lease.counted, lease.keyed = PLAIN_SLOT, 0, len(text), 0
        if s.temperature >= GREEDY_BELOW or s.adjusts_logits:
            self._fill_slot(lease, s, text, prompt_length)
        lease.owner = self

    def _fill_slot(self, lease: SlotLease, s: Sampling, text: Sequence[int], prompt_length: int) -> None:
        if not self._free_slots:
            self.reserve(2 * len(self.slots), 0)
        lease.slot, vocab = _take(lease, self._free_slots), self.vocab_size
        self.staged_tokens.pop(lease.slot, None)  # These belong to the slot's last request.
        rule: tuple[float, ...] = 0, -math.inf, vocab, 1
        if s.temperature >= GREEDY_BELOW:
            top_k = s.top_k if 0 < s.top_k < vocab else vocab
            rule = s.temperature, math.log(s.min_p) if s.min_p else -math.inf, top_k, s.top_p
            lease.needs |= NOISE | TRUNCATION * (top_k < vocab or s.top_p < 1)
        counts_row = bias_row = -1
        stops = np.fromiter(s.stop_token_ids if s.min_tokens else (), np.int64)
        if s.penalises or len(stops):
            tokens = np.array(text if s.penalises else (), np.int64)
            output = tokens[prompt_length:]
            words = np.repeat(np.array([1, IS_STOP], np.int32), [len(output), len(stops)])
            counts_row = self._fill_row(lease, tokens[:prompt_length], np.append(output, stops), words)
            lease.needs |= COUNTS
        if biases := dict(s.logit_bias):
            words = np.array(list(biases.values()), np.float32).view(np.int32)
            bias_row = self._fill_row(lease, np.empty(0, np.int64), np.array(list(biases)), words)
            lease.needs |= BIAS
        penalties = s.repetition_penalty, s.presence_penalty, s.frequency_penalty
        min_length = min(max(0, prompt_length + s.min_tokens), 2**31 - 1)
        parameters = _PARAMETERS.pack(*rule, *penalties, min_length, counts_row, bias_row)
        self.staged_blocks[lease.slot * _SLOT_BLOCKS] = parameters

    def _fill_row(
        self, lease: SlotLease, prompt: NDArray[Any], tokens: NDArray[Any], words: NDArray[np.int32]
    ) -> int:
        if not self._free_rows:
            self.reserve(0, max(1, 2 * len(self.state)))
        row, device = _take(lease, self._free_rows), self.device
        known = tokens < self.vocab_size  # A draft's vocabulary may lack the target's last few tokens.
        marked = to_device(prompt[prompt < self.vocab_size], device)
        self.write_state(
            row, marked, to_device(tokens[known], device), to_device(words[known], device, torch.int32)
        )
        return row

    def _grown(self, tensor: torch.Tensor, size: int, free: list[int]) -> torch.Tensor:
        if size <= len(tensor):
            return tensor
        with torch.inference_mode(False):  # The tensor is written both in and out of inference mode.
            grown = torch.zeros(size, tensor.shape[1], dtype=tensor.dtype, device=self.device)
        grown[: len(tensor)] = tensor
        free += reversed(range(len(tensor), size))
        self.generation += 1
        return grown


def _take(lease: SlotLease, free: list[int]) -> int:
    lease.taken.append((free, index := free.pop()))
    return index
