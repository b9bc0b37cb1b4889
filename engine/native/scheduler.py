"""The native target's scheduler: chooses the tokens of the next pass, and allocates KV cache blocks.

Requests are served in order of priority and then of arrival, with two exceptions. Short prompts are prefilled
beside a long prompt, with up to half of the prefill tokens. And while the first waiting request lacks memory
or a slot for its LoRA adapter, later requests that fit overtake it. A more urgent request does not wait for
less urgent ones, and preempts them if it needs their running slot, their memory or their adapter's slot.

No request starves. Once only the memory of later requests keeps the first waiting request out, no more of
them are admitted, and those that do not finish soon are preempted. The first in the order is never preempted.
If more urgent requests keep the oldest request waiting for long, it moves to the front of the order.

Time is counted in passes, so that every rank decides alike.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from operator import attrgetter

from msgspec import Struct

from engine.cache.adapter_slots import AdapterSlots
from engine.cache.batch import Span, moves_into_place
from engine.cache.block_pool import BlockPool
from engine.cache.block_table import BLOCK_TOKENS, BlockTable
from engine.messages import NewRequest, Occupancy, PackedLogprobs, Sampling
from engine.sampling.lease import MAX_AHEAD, SlotLease
from engine.tree import EMPTY, Tree

# A row's logits take far more memory than the rest of its pass, so fewer rows may have them.
TREE_ROWS = 2048  # the most rows for trees, counting the one row that every running request gets
PROMPT_LOGPROB_ROWS = 512  # the most prefill rows for requests that want prompt logprobs
SHORTER = 4  # A prompt is prefilled beside another that has at least this many times as many tokens left.
GRACE_PASSES = 16  # how long later requests may keep memory that an earlier request is waiting for
PATIENCE_PASSES = 256  # how long more urgent requests may keep the oldest request from making progress

_ARRIVAL, _PRIORITY, _ORDER = attrgetter("arrival"), attrgetter("priority"), attrgetter("order")
_BEFORE_ALL = -math.inf, -1


def max_logit_rows(max_rows: int, max_running: int) -> int:
    return min(max_rows, max(TREE_ROWS, max_running) + PROMPT_LOGPROB_ROWS)


@dataclass(slots=True)
class RequestState:
    """The scheduler's state for one request, from its arrival until it is dropped."""

    id: str
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    table: BlockTable
    arrival: int
    recorded: bool = False
    priority: float = 0  # A request with a lower value is more urgent.
    decoding: bool = False
    cached_tokens: int = 0
    masks: Sequence[bytes] = ()  # the latest grammar masks, for the last token and then each tree node
    prompt_logprobs: PackedLogprobs = field(default_factory=PackedLogprobs)
    lease: SlotLease = field(default_factory=SlotLease)

    @property
    def text(self) -> list[int]:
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


class ScheduledRequest(Struct, frozen=True):
    """One request's part of a pass: a prefill chunk, or its last token and a tree to verify."""

    request: RequestState
    span: Span
    tree: Tree

    @property
    def gives_verdict(self) -> bool:
        """Whether the span reaches the request's last token, so that the pass gives a verdict."""
        return self.span.end >= self.span.committed_len


class Scheduler:
    """Holds the target's waiting and running requests, and chooses the batch of each pass."""

    def __init__(
        self, pool: BlockPool, max_rows: int, max_running: int, max_model_len: int, max_loras: int = 0
    ) -> None:
        # No more requests run than a pass has rows, so that a request in prefill always gets a row.
        self.max_running = min(max_running, max_rows)
        self.pool, self._max_rows, self._max_model_len = pool, max_rows, max_model_len
        self.adapter_slots = AdapterSlots(max_loras)
        self.waiting: dict[str, RequestState] = {}  # in order of priority, and then of arrival
        self.running: dict[str, RequestState] = {}  # in order of admission
        self._arrivals, self._passes = count(), 0
        # Trying to admit a request walks its cached prefix, which is too slow for every pass. So a refusal
        # stands until a request ends, or until a prefill has cached blocks that others might share.
        self._overtaking_tried = _BEFORE_ALL  # the order of the last request that has tried to overtake
        # The first waiting request, and the blocks that were free when it was refused.
        self._refused: tuple[RequestState, int] | None = None
        # The first waiting request, if only later requests keep it out, and the pass that preempts them.
        self._reserved: tuple[RequestState, int] | None = None
        self._has_priorities = False  # Until a request has a priority, no pass spends time on them.
        self._passed_over = 0  # the passes in a row in which the oldest request has made no progress

    @property
    def occupancy(self) -> Occupancy:
        return Occupancy(len(self.running), len(self.waiting), self.pool.held)

    @property
    def only_decodes(self) -> bool:
        """True if no prefill is due until a request is added or dropped."""
        may_admit = self.waiting and (self._has_free_slot or self._priorities_may_admit())
        return not may_admit and all(request.decoding for request in self.running.values())

    def add(self, added: NewRequest) -> None:
        self.drop(added.id)
        table, arrival = BlockTable(added.sampling.cache_salt), next(self._arrivals)
        self._has_priorities |= added.priority != 0
        text = list(added.tokens), added.prompt_length
        self._enqueue(
            RequestState(added.id, *text, added.sampling, table, arrival, added.recorded, added.priority)
        )

    def find(self, request_id: str) -> RequestState | None:
        return self.running.get(request_id) or self.waiting.get(request_id)

    def drop(self, request_id: str) -> None:
        if request := self.running.pop(request_id, None):
            self._release(request)
        if request or self.waiting.pop(request_id, None):
            self._refused, self._overtaking_tried = None, _BEFORE_ALL

    def schedule(self, trees: Mapping[str, Tree]) -> tuple[list[ScheduledRequest], list[str]]:
        """Returns the next pass's batch, and the ids of the requests that were preempted to make room."""
        self._passes += 1
        preempted = self._make_room() + self._reclaim()
        displaced = self._make_way() if self._has_priorities else []
        decoding = [request for request in self.running.values() if request.decoding and request.id in trees]
        rows = self._max_rows - len(decoding)
        wanted = [min(len(trees[request.id].tokens), self.pool.most_nodes) for request in decoding]
        nodes = max(0, min(sum(wanted), TREE_ROWS - len(decoding)))
        # Prefill and trees can each use at least half of the rows, and either may use what the other leaves.
        prefill = self._prefill(rows - min(nodes, rows // 2), admit=not preempted)
        rows -= sum(len(work.span.tokens) for work in prefill)
        spare = min(rows, max(0, TREE_ROWS - len(decoding) - len(prefill)))
        allowed = _share_out(wanted, list(map(_PRIORITY, decoding)), spare)
        verify = [self._schedule_tree(e, trees[e.id], n) for e, n in zip(decoding, allowed, strict=True)]
        if self._has_priorities:
            self._age_oldest(prefill)
        return verify + prefill, preempted + displaced

    def reserve_next_pass(self, works: Sequence[ScheduledRequest]) -> list[Span]:
        """Returns the next plain decode pass, with placeholder tokens, or nothing if memory is short."""
        spans = []
        for row, work in enumerate(works):
            table, length = work.request.table, work.span.end + 1
            if not self.pool.grow(table, length):
                return []
            # The negative id `~row` stands for the token that this row of the current pass samples.
            spans.append(Span((~row,), table.blocks, length - 1, length, num_logits=1))
        return spans

    def commit(self, work: ScheduledRequest, path: Sequence[int]) -> list[tuple[int, int]]:
        """Keeps the accepted nodes, whose tokens the caller has appended. Returns the KV slots to move."""
        request, span = work.request, work.span
        if not request.decoding:  # Waiting requests may share the blocks that were just prefilled.
            self._refused = None
            if work.gives_verdict:
                self._overtaking_tried = _BEFORE_ALL
        request.decoding = work.gives_verdict
        kept = span.committed_len + len(path)
        # Nodes come after their parents, so the path 0, 1, 2, ... is known by its end and needs no move.
        moves = (
            moves_into_place(span.blocks, span.committed_len, path) if path and path[-1] >= len(path) else []
        )
        computed = kept if request.decoding else span.end
        # This is the slot of the pass's last committed token. A recurrent state may hold all before it.
        settled = min(span.end, span.committed_len) - 1
        self.pool.advance(request.table, request.tokens, computed, settled)
        # A decoding request keeps one more slot, since a pass that is already queued may be writing to it.
        self.pool.shrink(request.table, kept + request.decoding)
        return moves

    def _make_room(self) -> list[str]:
        preempted = []
        for request in list(self.running.values()):
            table = request.table
            while request.id in self.running and not self.pool.grow(table, table.computed + 1):
                preempted.append(self._preempt_last())
        return preempted

    def _reclaim(self) -> list[str]:
        """After the grace period, preempts later requests until the first waiting request fits."""
        if not self._reserved:
            return []
        first, deadline = self._reserved
        if first is not self._first_waiting():
            self._reserved, self._overtaking_tried = None, _BEFORE_ALL
        elif self._passes >= deadline:
            self._reserved = None
            # Earlier requests may have grown since the last check.
            if self._fits_without_later_requests(first):
                return self._admit_by_preempting(first)
        return []

    def _make_way(self) -> list[str]:
        """Preempts less urgent requests for the waiting ones whose prefill could begin in this pass."""
        preempted = []
        while first := self._first_waiting():
            running = self.running.values()
            others = [each for each in running if each.priority > first.priority]
            ahead = [each for each in running if each.priority <= first.priority and not each.decoding]
            is_due = 2 * sum([each.num_uncomputed for each in ahead]) < self._max_rows
            if not (others and is_due and self._fits_without(first, others)):
                break
            preempted += self._admit_by_preempting(first)
        return preempted

    def _admit_by_preempting(self, request: RequestState) -> list[str]:
        preempted = []
        while not (self._has_free_slot and self._admit(request, spare=min(1, len(self.running)))):
            preempted.append(self._preempt_last())
        return preempted

    def _age_oldest(self, prefill: Sequence[ScheduledRequest]) -> None:
        oldest = self._oldest()
        waits = self._is_passed_over(oldest) and all(work.request is not oldest for work in prefill)
        self._passed_over = self._passed_over + 1 if waits else 0
        if oldest and self._passed_over >= PATIENCE_PASSES:
            oldest.priority, self._passed_over = -math.inf, 0
            if self.waiting.pop(oldest.id, None):
                self._enqueue(oldest)

    def _priorities_may_admit(self) -> bool:
        """Whether `schedule` has an urgent request to make way for, or the oldest one's waiting to count."""
        if not (self._has_priorities and (first := self._first_waiting())):
            return False
        is_urgent = any(each.priority > first.priority for each in self.running.values())
        return is_urgent or self._is_passed_over(self._oldest())

    def _oldest(self) -> RequestState | None:
        return min([*self.running.values(), *self.waiting.values()], key=_ARRIVAL, default=None)

    def _is_passed_over(self, request: RequestState | None) -> bool:
        if request is None or request.decoding:
            return False
        return any(each.priority < request.priority for each in self.running.values())

    def _preempt_last(self) -> str:
        """Preempts the youngest of the least urgent running requests."""
        last = self.running.pop(max(self.running.values(), key=_ORDER).id)
        self._release(last)
        last.decoding = False
        self._enqueue(last)
        return last.id

    def _release(self, request: RequestState) -> None:
        self.pool.release(request.table)
        request.lease.release()
        self.adapter_slots.release(request.sampling.adapter)

    def _enqueue(self, request: RequestState) -> None:
        last = next(reversed(self.waiting.values()), request)
        self.waiting[request.id] = request
        if request.order < last.order:
            self.waiting = {each.id: each for each in sorted(self.waiting.values(), key=_ORDER)}

    def _first_waiting(self) -> RequestState | None:
        return next(iter(self.waiting.values()), None)

    def _fits_without_later_requests(self, request: RequestState) -> bool:
        later = [each for each in self.running.values() if each.order > request.order]
        return bool(later) and self._fits_without(request, later)

    def _fits_without(self, request: RequestState, others: Sequence[RequestState]) -> bool:
        """Whether the request could be admitted if these running requests were preempted."""
        spare, tables = min(1, len(self.running) - len(others)), [each.table for each in others]
        return self.adapter_slots.has_room(
            request.sampling.adapter, released=[each.sampling.adapter for each in others]
        ) and self.pool.fits(request.table, request.tokens, spare, not request.wants_prompt_logprobs, tables)

    def _prefill(self, rows: int, admit: bool) -> list[ScheduledRequest]:
        unfinished = sorted([each for each in self.running.values() if not each.decoding], key=_PRIORITY)
        beside: list[ScheduledRequest] = []
        if unfinished and unfinished[0].num_uncomputed > rows:
            beside = self._prefill_chunks(
                self._shorter(unfinished, admit), rows // 2, PROMPT_LOGPROB_ROWS // 2
            )
        served = {work.request.id for work in beside}
        works = self._prefill_chunks(
            self._in_order([request for request in unfinished if request.id not in served], admit),
            rows - sum(len(work.span.tokens) for work in beside),
            PROMPT_LOGPROB_ROWS
            - sum(work.span.num_logits for work in beside if work.request.wants_prompt_logprobs),
        )
        return works + beside

    def _in_order(self, unfinished: Sequence[RequestState], admit: bool) -> Iterator[RequestState]:
        yield from unfinished
        while admit and self._has_free_slot and (first := self._first_waiting()):
            if not self._admit_first(first):
                yield from self._overtaking(first)
                return
            yield first

    def _admit_first(self, first: RequestState) -> bool:
        if self._refused and self._refused[0] is first and self.pool.free <= self._refused[1]:
            return False
        # One block stays free, or another request's next token would preempt the new request.
        if self._admit(first, spare=min(1, len(self.running))):
            self._reserved = None
            return True
        self._refused = first, self.pool.free
        if not self._reserved and self._fits_without_later_requests(first):
            self._reserved = first, self._passes + GRACE_PASSES
        return False

    def _overtaking(self, first: RequestState) -> Iterator[RequestState]:
        """Admits the waiting requests that fit, past `first`, which does not."""
        if self._reserved or next(reversed(self.waiting.values())).order <= self._overtaking_tried:
            return
        tried = max(first.order, self._overtaking_tried)
        for request in [request for request in self.waiting.values() if request.order > tried]:
            # An overtaker would be preempted first, so every running request keeps a block to grow into.
            spare = len(self.running)
            if not self._has_free_slot or self.pool.free <= spare:
                return
            self._overtaking_tried = request.order
            if self._may_overtake(request) and self._admit(request, spare):
                yield request

    def _shorter(self, unfinished: Sequence[RequestState], admit: bool) -> Iterator[RequestState]:
        """Yields prompts far shorter than the first unfinished one, unless they can share its next block."""
        first, *others = unfinished
        most, block = first.num_uncomputed // SHORTER, first.table.computed // BLOCK_TOKENS

        def is_short(request: RequestState) -> bool:
            return request.num_uncomputed <= most and request.priority <= first.priority

        yield from filter(is_short, others)
        if self._reserved or not admit:
            return
        for request in list(filter(is_short, self.waiting.values())):
            reaches = len(request.tokens) > (block + 1) * BLOCK_TOKENS
            if reaches and request.table.digest(block, request.tokens) == first.table.digest(
                block, first.tokens
            ):
                continue  # This prompt will soon find that block in the prefix cache.
            if not self._has_free_slot or self.pool.free <= 1:
                return
            if self._may_overtake(request) and self._admit(request, spare=1):
                yield request

    def _may_overtake(self, request: RequestState) -> bool:
        """While the first waiting request lacks a slot for its adapter, the slots' users must run out."""
        first = self._first_waiting() or request
        return not request.sampling.adapter or self.adapter_slots.has_room(first.sampling.adapter)

    def _prefill_chunks(
        self, requests: Iterator[RequestState], rows: int, scored: int
    ) -> list[ScheduledRequest]:
        """Schedules prefill chunks. Advancing the iterator may admit a request, so it needs a free row."""
        works = []
        while rows > 0 and (request := next(requests, None)):
            start, length = request.table.computed, len(request.tokens)
            end = min(length, start + (min(rows, scored) if request.wants_prompt_logprobs else rows))
            chunk = request.tokens[start : self.pool.chunk_end(request.table, end)]
            if not chunk:  # This request needs rows with logits, but the prompts behind it may not.
                continue
            wanted = len(chunk) if request.wants_prompt_logprobs else int(start + len(chunk) == length)
            span = Span(chunk, request.table.blocks, start, length, num_logits=wanted)
            works.append(ScheduledRequest(request, span, EMPTY))
            rows -= len(chunk)
            scored -= len(chunk) * request.wants_prompt_logprobs
        return works

    @property
    def _has_free_slot(self) -> bool:
        return len(self.running) < self.max_running

    def _admit(self, request: RequestState, spare: int) -> bool:
        """Moves the request from waiting to running, if that leaves `spare` blocks free."""
        table, adapter, reuse = request.table, request.sampling.adapter, not request.wants_prompt_logprobs
        if adapter:  # The new blocks need its slot, which must not evict another adapter in vain.
            if not (
                self.adapter_slots.has_room(adapter) and self.pool.fits(table, request.tokens, spare, reuse)
            ):
                return False
            table.lora_slot = self.adapter_slots.acquire(adapter)
        if not self.pool.admit(table, request.tokens, spare, reuse):
            return False
        request.cached_tokens = min(request.table.computed, request.prompt_length)
        self.running[request.id] = self.waiting.pop(request.id)
        return True

    def _schedule_tree(self, request: RequestState, tree: Tree, allowed: int) -> ScheduledRequest:
        length, table = len(request.tokens), request.table
        if allowed and not self.pool.grow(table, length + allowed):
            allowed = self.pool.capacity(table) - length  # Draft tokens never cause a preemption.
            self.pool.grow(table, length + allowed)
        tree = tree.first(allowed)
        # A user's proposer may ignore its budget, and go deeper than the sampler's noise or the context.
        # The size is tested first, since `depth` walks the tree.
        if allowed > MAX_AHEAD and tree.depth > MAX_AHEAD:
            tree = tree.first(MAX_AHEAD)
        if length + allowed > self._max_model_len and length + tree.depth > self._max_model_len:
            tree = tree.first(max(0, self._max_model_len - length))
        tokens = (request.tokens[-1], *tree.tokens)
        return ScheduledRequest(
            request, Span(tokens, table.blocks, length - 1, length, tree.parents, len(tokens)), tree
        )


def _share_out(wanted: Sequence[int], priorities: Sequence[float], total: int) -> list[int]:
    """Cuts tree sizes until they sum to at most `total`: the least urgent first, and of those the largest."""
    allowed = list(wanted)
    if sum(wanted) > total:
        ranked = sorted(range(len(wanted)), key=lambda index: (priorities[index], wanted[index]))
        for alike in [list(group) for _, group in groupby(ranked, priorities.__getitem__)]:
            for served, index in enumerate(alike):
                allowed[index] = min(wanted[index], total // (len(alike) - served))
                total -= allowed[index]
    return allowed
