"""The scheduler's waiting and running requests: which is admitted next, and which is preempted.

Requests are served in order of priority and then of arrival, with two exceptions. Short prompts are admitted
beside a long prompt. And while the first waiting request lacks memory or a slot for its LoRA adapter, later
requests that fit overtake it. A more urgent request does not wait for less urgent ones, and preempts them if
it needs their place in the batch, their memory or their adapter's slot.

No request starves. Once only the memory of later requests keeps the first waiting request out, no more of
them are admitted, and those that do not finish soon are preempted. The first in the order is never preempted.
If more urgent requests keep the oldest request waiting for long, it moves to the front of the order.

Time is counted in passes, so that every rank decides alike.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from engine.cache.adapter_slots import AdapterSlots
from engine.cache.block_pool import BlockPool
from engine.cache.block_table import BLOCK_TOKENS, BlockTable
from engine.messages import NewRequest, PackedLogprobs, Sampling
from engine.sampling.lease import SlotLease

SHORTER = 4  # A prompt is prefilled beside another that has at least this many times as many tokens left.
GRACE_PASSES = 16  # how long later requests may keep memory that an earlier request is waiting for
PATIENCE_PASSES = 256  # how long more urgent requests may keep the oldest request from making progress

_ARRIVAL, _ORDER = attrgetter("arrival"), attrgetter("order")
_BEFORE_ALL = -math.inf, -1  # This is lower than the `order` of any request.


@dataclass(slots=True)
class RequestState:
    """The scheduler's state for one request, from its arrival until it is dropped."""

    id: str
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    table: BlockTable
    arrival: int
    recorded: bool = False  # True if its top logprobs are kept, as a sample for training a draft
    priority: float = 0  # A request with a lower value is more urgent.
    decoding: bool = False  # True once its prefill is done
    cached_tokens: int = 0  # the prompt tokens that were found in the prefix cache
    masks: Sequence[bytes] = ()  # the latest grammar masks, for the last token and then each tree node
    prompt_logprobs: PackedLogprobs = field(default_factory=PackedLogprobs)
    lease: SlotLease = field(default_factory=SlotLease)  # its row in the sampler's tables on the device

    @property
    def text(self) -> list[int]:
        """A resident batch's `Member` has both `text` and `tokens`, which differ only for a drafter."""
        return self.tokens

    @property
    def order(self) -> tuple[float, int]:
        return self.priority, self.arrival

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.table.computed

    @property
    def wants_prompt_logprobs(self) -> bool:
        """Whether the request wants prompt logprobs, so that its prefill cannot use the prefix cache."""
        return self.sampling.prompt_logprobs is not None and len(self.tokens) == self.prompt_length


class _Refusal(NamedTuple):
    """The first waiting request did not fit."""

    request: RequestState
    free_blocks: int


class _Deadline(NamedTuple):
    """Only later requests keep the first waiting request out, and they get until a certain pass to finish."""

    request: RequestState
    preempt_at_pass: int


class RequestQueue:
    """Moves requests between `waiting` and `running`, and gives them KV cache blocks and LoRA slots."""

    def __init__(self, pool: BlockPool, max_running: int, max_loras: int) -> None:
        self._pool, self._max_running, self.adapter_slots = pool, max_running, AdapterSlots(max_loras)
        self.waiting: dict[str, RequestState] = {}  # in order of priority, and then of arrival
        self.running: dict[str, RequestState] = {}  # in order of admission
        self._arrivals, self._pass_number = count(), 0
        # Trying to admit a request walks its cached prefix, which is too slow for every pass. So a refusal
        # stands until a request ends, or until a prefill has cached blocks that others might share.
        self._head_refusal: _Refusal | None = None
        self._overtake_cursor = _BEFORE_ALL  # Requests up to this `order` have failed to overtake the head.
        self._head_deadline: _Deadline | None = None
        self.has_priorities = False  # Until a request has a priority, no pass spends time on them.
        self._passes_without_progress = 0  # of the oldest request, in a row

    @property
    def needs_scheduling(self) -> bool:
        """Whether the next pass may admit a request, or must count how long the oldest has been waiting."""
        if not (head := self._head()):
            return False
        if self._is_below_max_running:
            return True
        return self.has_priorities and (
            any(other.priority > head.priority for other in self.running.values())
            or self._is_passed_over(self._oldest())
        )

    def add(self, new: NewRequest) -> None:
        self.drop(new.id)
        self.has_priorities |= new.priority != 0
        request = RequestState(
            new.id,
            list(new.tokens),
            new.prompt_length,
            new.sampling,
            BlockTable(new.sampling.cache_salt),
            next(self._arrivals),
            new.recorded,
            new.priority,
        )
        self._enqueue(request)
        if request.order < self._overtake_cursor:  # It is more urgent than some that have tried.
            self._overtake_cursor = _BEFORE_ALL

    def drop(self, request_id: str) -> None:
        if request := self.running.pop(request_id, None):
            self._release(request)
        if request or self.waiting.pop(request_id, None):
            self._head_refusal, self._overtake_cursor = None, _BEFORE_ALL

    def note_prefill(self, is_finished: bool) -> None:
        """Waiting requests may share the blocks that were just prefilled, so they may fit now."""
        self._head_refusal = None
        if is_finished:  # Trying all the overtakers again after every chunk would be too slow.
            self._overtake_cursor = _BEFORE_ALL

    def begin_pass(self) -> list[str]:
        """Makes sure that each running request can grow by a token. Returns the ids that were preempted."""
        self._pass_number += 1
        return self._allocate_next_tokens() + self._preempt_overtakers()

    def admit_urgent(self, prefill_token_budget: int) -> list[str]:
        """Admits waiting requests in place of less urgent ones. Returns the ids that were preempted."""
        preempted = []
        while head := self._head():
            running = self.running.values()
            less_urgent = [other for other in running if other.priority > head.priority]
            ahead = [other for other in running if other.priority <= head.priority and not other.decoding]
            # Nothing is gained by preempting unless the prompts ahead leave this one a part of the pass.
            can_begin = sum([other.num_uncomputed for other in ahead]) < prefill_token_budget
            if not (less_urgent and can_begin and self._fits_without(head, less_urgent)):
                break
            preempted += self._admit_by_preempting(head)
        return preempted

    def admit_in_order(self) -> Iterator[RequestState]:
        """Admits and yields waiting requests, for as long as the caller asks for more and they fit."""
        while self._is_below_max_running and (head := self._head()):
            if not self._admit_head(head):
                yield from self._admit_overtakers(head)
                return
            yield head

    def admit_shorter(self, long: RequestState) -> Iterator[RequestState]:
        """Admits and yields the prompts that may be prefilled beside `long`, as `admit_in_order` does."""
        if self._head_deadline:
            return
        next_block = long.table.computed // BLOCK_TOKENS
        for request in [request for request in self.waiting.values() if is_far_shorter(request, long)]:
            if len(request.tokens) > (next_block + 1) * BLOCK_TOKENS and (
                request.table.digest(next_block, request.tokens) == long.table.digest(next_block, long.tokens)
            ):
                continue  # This prompt will soon find that block in the prefix cache.
            if not self._is_below_max_running or self._pool.free <= 1:
                return
            if self._may_overtake(request) and self._admit(request, watermark_blocks=1):
                yield request

    def age_oldest(self, prefilled: Sequence[RequestState]) -> None:
        """Moves the oldest request to the front if urgent ones have kept it from prefilling for too long."""
        oldest = self._oldest()
        is_stalled = self._is_passed_over(oldest) and all(request is not oldest for request in prefilled)
        self._passes_without_progress = self._passes_without_progress + 1 if is_stalled else 0
        if oldest and self._passes_without_progress >= PATIENCE_PASSES:
            oldest.priority, self._passes_without_progress = -math.inf, 0
            if self.waiting.pop(oldest.id, None):
                self._enqueue(oldest)

    @property
    def _is_below_max_running(self) -> bool:
        return len(self.running) < self._max_running

    def _head(self) -> RequestState | None:
        """The first waiting request."""
        return next(iter(self.waiting.values()), None)

    def _oldest(self) -> RequestState | None:
        return min([*self.running.values(), *self.waiting.values()], key=_ARRIVAL, default=None)

    def _is_passed_over(self, request: RequestState | None) -> bool:
        """Whether the request has yet to finish its prefill, while more urgent ones run."""
        if request is None or request.decoding:
            return False
        return any(other.priority < request.priority for other in self.running.values())

    def _allocate_next_tokens(self) -> list[str]:
        preempted = []
        for request in list(self.running.values()):
            table = request.table
            while request.id in self.running and not self._pool.grow(table, table.computed + 1):
                preempted.append(self._preempt_last())
        return preempted

    def _preempt_overtakers(self) -> list[str]:
        """After the grace period, preempts later requests until the first waiting request fits."""
        if not (deadline := self._head_deadline):
            return []
        if deadline.request is not self._head():
            self._head_deadline, self._overtake_cursor = None, _BEFORE_ALL
        elif self._pass_number >= deadline.preempt_at_pass:
            self._head_deadline = None
            # Earlier requests may have grown since the last check.
            if self._fits_without_later_requests(deadline.request):
                return self._admit_by_preempting(deadline.request)
        return []

    def _admit_by_preempting(self, request: RequestState) -> list[str]:
        preempted = []
        while not (self._is_below_max_running and self._admit(request, _watermark(len(self.running)))):
            preempted.append(self._preempt_last())
        return preempted

    def _admit_head(self, head: RequestState) -> bool:
        refusal = self._head_refusal
        if refusal and refusal.request is head and self._pool.free <= refusal.free_blocks:
            return False
        if self._admit(head, _watermark(len(self.running))):
            self._head_deadline = None
            return True
        self._head_refusal = _Refusal(head, self._pool.free)
        if not self._head_deadline and self._fits_without_later_requests(head):
            self._head_deadline = _Deadline(head, self._pass_number + GRACE_PASSES)
        return False

    def _admit_overtakers(self, head: RequestState) -> Iterator[RequestState]:
        """Admits the waiting requests that fit, past `head`, which does not."""
        have_all_tried = next(reversed(self.waiting.values())).order <= self._overtake_cursor
        if self._head_deadline or have_all_tried:
            return
        start = max(head.order, self._overtake_cursor)
        for request in [request for request in self.waiting.values() if request.order > start]:
            # An overtaker would be preempted first, so every running request keeps a block to grow into.
            watermark_blocks = len(self.running)
            if not self._is_below_max_running or self._pool.free <= watermark_blocks:
                return
            self._overtake_cursor = request.order
            if self._may_overtake(request) and self._admit(request, watermark_blocks):
                yield request

    def _may_overtake(self, request: RequestState) -> bool:
        """While the head lacks a LoRA slot, no other LoRA request may overtake, so that a slot comes free."""
        head = self._head() or request
        return not request.sampling.adapter or self.adapter_slots.has_room(head.sampling.adapter)

    def _fits_without_later_requests(self, request: RequestState) -> bool:
        later = [other for other in self.running.values() if other.order > request.order]
        return bool(later) and self._fits_without(request, later)

    def _fits_without(self, request: RequestState, others: Sequence[RequestState]) -> bool:
        """Whether the request could be admitted if these running requests were preempted."""
        released_adapters = [other.sampling.adapter for other in others]
        if not self.adapter_slots.has_room(request.sampling.adapter, released=released_adapters):
            return False
        watermark_blocks, use_cache = (
            _watermark(len(self.running) - len(others)),
            not request.wants_prompt_logprobs,
        )
        released_tables = [other.table for other in others]
        return self._pool.fits(request.table, request.tokens, watermark_blocks, use_cache, released_tables)

    def _admit(self, request: RequestState, watermark_blocks: int) -> bool:
        """Moves the request from waiting to running, if that leaves `watermark_blocks` free."""
        table, adapter, use_cache = request.table, request.sampling.adapter, not request.wants_prompt_logprobs
        if adapter:  # The new blocks need its slot, which must not evict another adapter in vain.
            if not (
                self.adapter_slots.has_room(adapter)
                and self._pool.fits(table, request.tokens, watermark_blocks, use_cache)
            ):
                return False
            table.lora_slot = self.adapter_slots.acquire(adapter)
        if not self._pool.admit(table, request.tokens, watermark_blocks, use_cache):
            return False
        request.cached_tokens = min(request.table.computed, request.prompt_length)
        self.running[request.id] = self.waiting.pop(request.id)
        return True

    def _preempt_last(self) -> str:
        """Preempts the youngest of the least urgent running requests."""
        last = self.running.pop(max(self.running.values(), key=_ORDER).id)
        self._release(last)
        last.decoding = False
        self._enqueue(last)
        return last.id

    def _release(self, request: RequestState) -> None:
        self._pool.release(request.table)
        request.lease.release()
        self.adapter_slots.release(request.sampling.adapter)

    def _enqueue(self, request: RequestState) -> None:
        last = next(reversed(self.waiting.values()), request)
        self.waiting[request.id] = request
        if request.order < last.order:  # A new request usually belongs at the end, and needs no sort.
            self.waiting = {waiting.id: waiting for waiting in sorted(self.waiting.values(), key=_ORDER)}


def is_far_shorter(request: RequestState, long: RequestState) -> bool:
    """Whether the request's prompt may be prefilled beside `long`'s, and need not wait for it."""
    return request.num_uncomputed <= long.num_uncomputed // SHORTER and request.priority <= long.priority


def _watermark(num_running: int) -> int:
    """One block stays free beside running requests, or their next token would preempt the new request."""
    return min(1, num_running)
