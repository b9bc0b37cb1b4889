"""Sampling by shared noise, for all rows at once: the next token is `argmax(logits / T + g)`.

The Gumbel noise `g` depends only on the seed, the position and the token id. The sampled token
therefore has exactly the target's distribution, and no proposal can change it. A draft that adds the same
noise to similar logits tends to sample the same token.

There are two layers. `sample` and `commit` take only device tensors and never wait, so a CUDA graph can hold
them. `best` takes the host's rows, brings their requests' tables up to date, and calls `sample`.
"""

import math
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine.device.memory import to_device
from engine.sampling import tables as layout
from engine.sampling.batch import PATH, POSITION, SLOT, SamplingBatch, record_packers
from engine.sampling.gumbel_noise import keyed_noise
from engine.sampling.lease import SlotLease
from engine.sampling.logits_processors import SamplingRow, adjust_logits, count_tokens
from engine.sampling.tables import SamplingTables

_SORTED_ROWS = 128  # Rows are sorted this many at a time, since a sort takes six times their memory.

Best = tuple[torch.Tensor, torch.Tensor]  # [rows, count] tokens and their scores, highest first


class Sampler:
    """The reference sampler, in torch. Only fetching results to the host waits for the device."""

    tables_type = SamplingTables

    def __init__(self, device: torch.device) -> None:
        self.device, self._on_cpu = device, device.type == "cpu"
        self.asynchronous = not self._on_cpu  # whether the host can work on while the device does
        self._tables: dict[int, SamplingTables] = {}

    def tables(self, vocab_size: int) -> SamplingTables:
        if vocab_size not in self._tables:
            self._tables[vocab_size] = self.tables_type(vocab_size, self.device)
        return self._tables[vocab_size]

    def best(
        self,
        logits: torch.Tensor,
        places: Sequence[SamplingRow],
        count: int,
        guessed: torch.Tensor | None = None,
    ) -> Best:
        """Returns each row's `count` best tokens, the sampled token first, with scores in logit units."""
        vocab = logits.shape[1]
        tables = self.tables(vocab)
        return self.sample(logits, tables, self.batch(tables, places, guessed), min(count, vocab))

    def batch(
        self, tables: SamplingTables, places: Sequence[SamplingRow], guessed: torch.Tensor | None = None
    ) -> SamplingBatch:
        """Sends the rows to the device. Slots of rows without a lease last until the next request comes."""
        depth = max([len(place.path) + place.skipped for place in places]) if places else 0
        packers, prepare = record_packers(depth), tables.prepare
        records, leases = [], []
        masks: list[bytes] = []
        text = sampling = None
        slot = length = needs = prompt_length = 0
        for place in places:
            # A request's rows are adjacent, so it is prepared once.
            if (
                place.text is not text
                or place.sampling is not sampling
                or place.prompt_length != prompt_length
            ):
                text, sampling, prompt_length = place.text, place.sampling, place.prompt_length
                leases.append(lease := place.lease or SlotLease())
                slot, length = prepare(lease, sampling, text, prompt_length, depth), len(text)
                needs |= lease.needs
            mask, own = -1, len(path := place.path)
            if place.mask is not None:
                mask = len(masks)
                masks.append(place.mask)
            records.append(packers[own](slot, length + own + place.skipped, mask, own, *path))
        sent = self.flush(tables, b"".join(records)).view(len(places), PATH + depth)
        return SamplingBatch(sent, self._masks(masks, tables.vocab_size) if masks else None, guessed, needs)

    def flush(self, tables: SamplingTables, words: bytes = b"") -> torch.Tensor:
        """Applies what `tables.prepare` has staged. `words` share its one copy, and are returned as int32."""
        blocks, new = tables.staged_blocks, tables.staged_tokens
        if not (blocks or new):
            return self._upload(words)
        lengths = list(map(len, new.values()))
        depth, numbers = max(lengths, default=0), [*blocks, *new, *lengths]
        padding = [0] * depth
        for own in new.values():
            numbers += own
            numbers += padding[len(own) :]
        sent = self._upload(b"".join([words, *blocks.values(), struct.pack(f"<{len(numbers)}i", *numbers)]))
        sizes = len(blocks) * layout.BLOCK_WORDS, len(blocks), len(new), len(new), len(new) * depth
        sent, contents, indices, slots, counts, tokens = sent.split_with_sizes([len(words) // 4, *sizes])
        if blocks:
            tables.write_blocks(indices, contents)
            blocks.clear()
        if new:
            self.commit(tables, slots, tokens.view(-1, depth), counts)
            new.clear()
        return sent

    def sample(self, logits: torch.Tensor, tables: SamplingTables, batch: SamplingBatch, count: int) -> Best:
        """Runs on the device: `best` for float32 logits [rows, vocab]. A tie goes to the lowest token id."""
        scores = adjust_logits(logits, tables, batch)
        if batch.needs & layout.NOISE:
            scores = _noisy(scores, tables, batch)
        if count == 1:
            values, tokens = scores.max(1, keepdim=True)
            return tokens, values
        if scores.is_cpu and count < scores.shape[1]:  # A CPU can look for ties, and there seldom are any.
            values, tokens = scores.topk(count + 1)
            if (values[:, :-1] > values[:, 1:]).all():
                return tokens[:, :-1].contiguous(), values[:, :-1].contiguous()
        tokens = _ranking_keys(scores).topk(count).indices
        return tokens, scores.gather(1, tokens)

    def processed(
        self, logits: torch.Tensor, places: Sequence[SamplingRow], picks: torch.Tensor
    ) -> torch.Tensor:
        """The logits that [rows, 1] `picks` were drawn from, after penalties, temperature and truncation."""
        tables = self.tables(logits.shape[1])
        batch = self.batch(tables, places)
        scores = adjust_logits(logits, tables, batch)
        scaled, floor, temperature = _scaled(scores, tables, batch)
        # A kernel may round the edge of the truncation otherwise, and its pick must not count as impossible.
        is_cut = scaled < floor.minimum(scaled.gather(1, picks))
        return torch.where(temperature == 0, scores, (scores / temperature).masked_fill_(is_cut, -math.inf))

    def commit(
        self, tables: SamplingTables, slots: torch.Tensor, tokens: torch.Tensor, counts: torch.Tensor
    ) -> None:
        """Runs on the device: adds the first `counts` of `tokens`, [requests, depth], to the slots' output.

        A caller that later appends these tokens to a request's text must call its lease's `mark_counted`.
        """
        count_tokens(tables, slots, tokens, counts)

    def fetch(self, tensors: Sequence[torch.Tensor]) -> list[NDArray[Any]]:
        return self.start_fetch(tensors)()

    def wait_for_device(self) -> None:
        self.fetch([torch.zeros(1, device=self.device)])

    def start_fetch(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[NDArray[Any]]]:
        """Starts copying to the host. The returned function waits for the copies, not for later work."""
        if tensors[0].is_cpu:
            return lambda: [tensor.numpy() for tensor in tensors]
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        copied = torch.cuda.current_stream(tensors[0].device).record_event()

        def wait() -> list[NDArray[Any]]:
            copied.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def timed(self, work: Callable[[], object]) -> Callable[[], float]:
        """Queues `work`. Once a later fetch has ended, the returned function gives the device's seconds."""
        if self._on_cpu:
            began = time.perf_counter()
            work()
            seconds = time.perf_counter() - began
            return lambda: seconds
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        first.record()
        work()
        last.record()
        return lambda: float(first.elapsed_time(last)) / 1e3

    def _upload(self, words: bytes) -> torch.Tensor:
        if self._on_cpu and words:
            return torch.frombuffer(bytearray(words), dtype=torch.int32)
        return to_device(np.frombuffer(bytearray(words), np.int32), self.device, torch.int32)

    def _masks(self, masks: Sequence[bytes], vocab_size: int) -> torch.Tensor:
        size = -(-vocab_size // 8)
        packed = np.frombuffer(bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks), np.uint8)
        return to_device(packed.reshape(-1, size), self.device, torch.uint8)


def _scaled(
    logits: torch.Tensor, tables: SamplingTables, batch: SamplingBatch
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns `(logits - highest) / temperature`, the lowest that truncation keeps, and the temperature."""
    slots, top = batch.records[:, SLOT], logits.amax(1)
    rules = tables.slots[slots, : layout.TOP_P + 1].view(torch.float32)
    temperature, floor, top_k, top_p = rules.T[:, :, None]  # [rows, 1]
    if batch.needs & layout.TRUNCATION:
        sorted_rows = torch.arange(len(logits), device=logits.device)
        if logits.is_cpu:  # Choosing rows by their contents would make the host wait for a GPU.
            sorted_rows = sorted_rows[((top_k < logits.shape[1]) | (top_p < 1))[:, 0]]
        for rows in sorted_rows.split(_SORTED_ROWS):
            floor[rows, 0] = _floors(logits[rows], top[rows], rules[rows])
    return (logits - top[:, None]) / temperature, floor, temperature


def _noisy(logits: torch.Tensor, tables: SamplingTables, batch: SamplingBatch) -> torch.Tensor:
    slots, (scaled, floor, temperature) = batch.records[:, SLOT], _scaled(logits, tables, batch)
    key = layout.BLOCK_WORDS + 2 * (batch.records[:, POSITION] % layout.RING)
    first, second = tables.slots[slots, key][:, None], tables.slots[slots, key + 1][:, None]
    scaled.masked_fill_(scaled < floor, -math.inf)
    scaled += keyed_noise(first, second, logits.shape[1], logits.device)
    return torch.where(temperature == 0, logits, scaled.mul_(temperature))


def _ranking_keys(scores: torch.Tensor) -> torch.Tensor:
    """Integers in the order of the scores, with NaN highest, and higher for the lower of two tied tokens."""
    bits = scores.nan_to_num(math.inf, math.inf, -math.inf).add_(0.0).view(torch.int32)  # -0 + 0 is +0.
    bits ^= (bits >> 31) & 0x7FFFFFFF
    return (bits.long() << 32).sub_(torch.arange(scores.shape[1], device=scores.device))


def _floors(logits: torch.Tensor, top: torch.Tensor, rules: torch.Tensor) -> torch.Tensor:
    """[rows]: the lowest scaled logit that `min_p`, `top_k` and `top_p` keep."""
    temperature, floor, top_k, top_p = rules.T[:, :, None]
    ranked = ((logits - top[:, None]) / temperature).sort(1, descending=True).values
    floor = floor.maximum(ranked.gather(1, top_k.long() - 1))
    probabilities = ranked.masked_fill(ranked < floor, -math.inf).softmax(1)
    kept = ((probabilities.cumsum(1) - probabilities < top_p) | (top_p == 1)).sum(1, keepdim=True)
    return torch.maximum(floor, ranked.gather(1, (kept - 1).clamp_min(0)))[:, 0]
