"""The native target's scheduler: chooses the tokens of the next pass, and allocates KV cache blocks.

Requests are served in order of arrival, with two exceptions. Short prompts are prefilled beside a long
prompt, with up to half of the prefill tokens. And while the first waiting request lacks memory, later
requests that fit overtake it.

No request starves. Once only later arrivals keep the first waiting request out, no more of them are
admitted, and those that do not finish soon are preempted. The oldest request is never preempted.

Time is counted in passes, so that every rank decides alike.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from msgspec import Struct

from engine.messages import Addition, Occupancy, PackedLogprobs, Sampling
from engine.model.batch import Span, moves_into_place
from engine.model.blocks import BLOCK_TOKENS, BlockPool, BlockTable
from engine.tree import EMPTY, Tree

# A row's logits take far more memory than the rest of its pass, so fewer rows may have them.
TREE_ROWS = 2048  # the most rows for trees, counting the one row that every running request gets
SCORED_ROWS = 512  # the most prefill rows for requests that want prompt logprobs
SHORTER = 4  # A prompt is prefilled beside another that has at least this many times as many tokens left.
GRACE_PASSES = 16  # how long later arrivals may keep memory that an earlier arrival is waiting for

_ARRIVAL = attrgetter("arrival")


def most_logit_rows(max_rows: int, max_running: int) -> int:
    return min(max_rows, max(TREE_ROWS, max_running) + SCORED_ROWS)


@dataclass(slots=True)
class Entry:
    """The scheduler's state for one request, from its arrival until it is dropped."""

    id: str
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    table: BlockTable
    arrival: int
    recorded: bool = False
    decoding: bool = False
    cached_tokens: int = 0
    masks: Sequence[bytes] = ()  # the latest grammar masks, for the last token and then each tree node
    prompt_logprobs: PackedLogprobs = field(default_factory=PackedLogprobs)

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.table.computed

    @property
    def scores_prompt(self) -> bool:
        """Whether the request wants prompt logprobs, so that its prefill cannot use the prefix cache."""
        return self.sampling.prompt_logprobs is not None and len(self.tokens) == self.prompt_length


class Work(Struct, frozen=True):
    """One request's part of a pass: a prefill chunk, or its last token and a tree to verify."""

    entry: Entry
    span: Span
    tree: Tree

    @property
    def concludes(self) -> bool:
        """Whether the span reaches the request's last token, so that the pass gives a verdict."""
        return self.span.end >= self.span.trunk


class Scheduler:
    """Holds the target's waiting and running requests, and chooses the batch of each pass."""

    def __init__(self, pool: BlockPool, max_rows: int, max_running: int, max_model_len: int) -> None:
        # No more requests run than a pass has rows, so that a request in prefill always gets a row.
        self.max_running = min(max_running, max_rows)
        self.pool, self._max_rows, self._max_model_len = pool, max_rows, max_model_len
        self.waiting: dict[str, Entry] = {}  # in order of arrival
        self.running: dict[str, Entry] = {}  # in order of admission
        self._arrivals, self._passes = count(), 0
        # Trying to admit a request walks its cached prefix, which is too slow for every pass. So a refusal
        # stands until a request ends, or until a prefill has cached blocks that others might share.
        self._overtaking_tried = -1  # the last arrival that has had its chance to overtake
        self._refused: tuple[Entry, int] | None = None  # the first waiting request, and the blocks then free
        # The first waiting request, if only later arrivals keep it out, and the pass that preempts them.
        self._reserved: tuple[Entry, int] | None = None

    @property
    def occupancy(self) -> Occupancy:
        return Occupancy(len(self.running), len(self.waiting), self.pool.held)

    def add(self, added: Addition) -> None:
        self.drop(added.id)
        table, arrival = BlockTable(added.sampling.cache_salt), next(self._arrivals)
        self.waiting[added.id] = Entry(
            added.id, list(added.tokens), added.prompt_length, added.sampling, table, arrival, added.recorded
        )

    def find(self, request_id: str) -> Entry | None:
        return self.running.get(request_id) or self.waiting.get(request_id)

    def drop(self, request_id: str) -> None:
        if entry := self.running.pop(request_id, None) or self.waiting.pop(request_id, None):
            self.pool.release(entry.table)
            self._refused, self._overtaking_tried = None, -1

    def schedule(self, trees: Mapping[str, Tree]) -> tuple[list[Work], list[str]]:
        """Returns the next pass's batch, and the ids of the requests that were preempted to make room."""
        self._passes += 1
        preempted = self._make_room() + self._reclaim()
        decoding = [entry for entry in self.running.values() if entry.decoding and entry.id in trees]
        rows = self._max_rows - len(decoding)
        wanted = [len(trees[entry.id].tokens) for entry in decoding]
        nodes = max(0, min(sum(wanted), TREE_ROWS - len(decoding)))
        # Prefill and trees can each use at least half of the rows, and either may use what the other leaves.
        prefill = self._prefill(rows - min(nodes, rows // 2), admit=not preempted)
        rows -= sum(len(work.span.tokens) for work in prefill)
        allowed = _share_out(wanted, min(rows, max(0, TREE_ROWS - len(decoding) - len(prefill))))
        verify = [self._schedule_tree(e, trees[e.id], n) for e, n in zip(decoding, allowed, strict=True)]
        return verify + prefill, preempted

    def following(self, works: Sequence[Work]) -> list[Span]:
        """Returns the next plain decode pass, with placeholder tokens, or nothing if memory is short."""
        spans = []
        for row, work in enumerate(works):
            table, length = work.entry.table, work.span.end + 1
            if not self.pool.grow(table, length):
                return []
            spans.append(Span((~row,), table.blocks, length - 1, length, wanted=1))
        return spans

    def commit(self, work: Work, path: Sequence[int]) -> list[tuple[int, int]]:
        """Keeps the accepted nodes, whose tokens the caller has appended. Returns the KV slots to move."""
        entry, span = work.entry, work.span
        if not entry.decoding:  # Waiting requests may share the blocks that were just prefilled.
            self._refused = None
            if work.concludes:
                self._overtaking_tried = -1
        entry.decoding = work.concludes
        kept = span.trunk + len(path)
        # Nodes come after their parents, so the path 0, 1, 2, ... is known by its end and needs no move.
        moves = moves_into_place(span.blocks, span.trunk, path) if path and path[-1] >= len(path) else []
        self.pool.advance(entry.table, entry.tokens, kept if entry.decoding else span.end)
        self.pool.shrink(entry.table, kept + entry.decoding)  # A pass may be writing the bonus token's slot.
        return moves

    def _make_room(self) -> list[str]:
        preempted = []
        for entry in list(self.running.values()):
            while entry.id in self.running and not self.pool.grow(entry.table, len(entry.tokens)):
                preempted.append(self._preempt_youngest())
        return preempted

    def _reclaim(self) -> list[str]:
        """After the grace period, preempts later arrivals until the first waiting request fits."""
        if not self._reserved:
            return []
        first, deadline = self._reserved
        if first is not self._first_waiting():
            self._reserved, self._overtaking_tried = None, -1
        elif self._passes >= deadline:
            self._reserved, preempted = None, []
            if self._fits_without_later_arrivals(first):  # Earlier arrivals have grown meanwhile.
                while not self._admit(first, spare=min(1, len(self.running))):
                    preempted.append(self._preempt_youngest())
            return preempted
        return []

    def _preempt_youngest(self) -> str:
        youngest = self.running.pop(max(self.running.values(), key=_ARRIVAL).id)
        self.pool.release(youngest.table)
        youngest.decoding = False
        self.waiting = {entry.id: entry for entry in sorted([youngest, *self.waiting.values()], key=_ARRIVAL)}
        return youngest.id

    def _first_waiting(self) -> Entry | None:
        return next(iter(self.waiting.values()), None)

    def _fits_without_later_arrivals(self, entry: Entry) -> bool:
        later = [each.table for each in self.running.values() if each.arrival > entry.arrival]
        spare = min(1, len(self.running) - len(later))
        return bool(later) and self.pool.fits(
            entry.table, entry.tokens, spare, not entry.scores_prompt, later
        )

    def _prefill(self, rows: int, admit: bool) -> list[Work]:
        unfinished = [entry for entry in self.running.values() if not entry.decoding]
        beside: list[Work] = []
        if unfinished and unfinished[0].unread > rows:
            beside = self._prefill_chunks(self._shorter(unfinished, admit), rows // 2, SCORED_ROWS // 2)
        served = {work.entry.id for work in beside}
        works = self._prefill_chunks(
            self._in_order([entry for entry in unfinished if entry.id not in served], admit),
            rows - sum(len(work.span.tokens) for work in beside),
            SCORED_ROWS - sum(work.span.wanted for work in beside if work.entry.scores_prompt),
        )
        return works + beside

    def _in_order(self, unfinished: Sequence[Entry], admit: bool) -> Iterator[Entry]:
        yield from unfinished
        while admit and self._has_free_slot and (first := self._first_waiting()):
            if not self._admit_first(first):
                yield from self._overtaking(first)
                return
            yield first

    def _admit_first(self, first: Entry) -> bool:
        if self._refused and self._refused[0] is first and self.pool.free <= self._refused[1]:
            return False
        # One block stays free, or another request's next token would preempt the new request.
        if self._admit(first, spare=min(1, len(self.running))):
            self._reserved = None
            return True
        self._refused = first, self.pool.free
        if not self._reserved and self._fits_without_later_arrivals(first):
            self._reserved = first, self._passes + GRACE_PASSES
        return False

    def _overtaking(self, first: Entry) -> Iterator[Entry]:
        """Admits the waiting requests that fit in memory, past `first`, which does not."""
        if self._reserved or next(reversed(self.waiting.values())).arrival <= self._overtaking_tried:
            return
        tried = max(first.arrival, self._overtaking_tried)
        for entry in [entry for entry in self.waiting.values() if entry.arrival > tried]:
            # An overtaker would be preempted first, so every running request keeps a block to grow into.
            spare = len(self.running)
            if not self._has_free_slot or self.pool.free <= spare:
                return
            self._overtaking_tried = entry.arrival
            if self._admit(entry, spare):
                yield entry

    def _shorter(self, unfinished: Sequence[Entry], admit: bool) -> Iterator[Entry]:
        """Yields prompts far shorter than the first unfinished one, unless they can share its next block."""
        first, *others = unfinished
        most, block = first.unread // SHORTER, first.table.computed // BLOCK_TOKENS
        yield from (entry for entry in others if entry.unread <= most)
        if self._reserved or not admit:
            return
        for entry in [entry for entry in self.waiting.values() if entry.unread <= most]:
            reaches = len(entry.tokens) > (block + 1) * BLOCK_TOKENS
            if reaches and entry.table.digest(block, entry.tokens) == first.table.digest(block, first.tokens):
                continue
            if not self._has_free_slot or self.pool.free <= 1:
                return
            if self._admit(entry, spare=1):
                yield entry

    def _prefill_chunks(self, entries: Iterator[Entry], rows: int, scored: int) -> list[Work]:
        """Schedules prefill chunks. Advancing the iterator may admit a request, so it needs a free row."""
        works = []
        while rows > 0 and (entry := next(entries, None)):
            start, length = entry.table.computed, len(entry.tokens)
            end = min(length, start + (min(rows, scored) if entry.scores_prompt else rows))
            chunk = entry.tokens[start : self.pool.pause(entry.table, end)]
            if not chunk:  # This request needs rows with logits, but the prompts behind it may not.
                continue
            wanted = len(chunk) if entry.scores_prompt else int(start + len(chunk) == length)
            span = Span(chunk, entry.table.blocks, start, length, wanted=wanted)
            works.append(Work(entry, span, EMPTY))
            rows -= len(chunk)
            scored -= len(chunk) * entry.scores_prompt
        return works

    @property
    def _has_free_slot(self) -> bool:
        return len(self.running) < self.max_running

    def _admit(self, entry: Entry, spare: int) -> bool:
        """Moves the request from waiting to running, if that leaves `spare` blocks free."""
        if not self.pool.admit(entry.table, entry.tokens, spare, not entry.scores_prompt):
            return False
        entry.cached_tokens = min(entry.table.computed, entry.prompt_length)
        self.running[entry.id] = self.waiting.pop(entry.id)
        return True

    def _schedule_tree(self, entry: Entry, tree: Tree, allowed: int) -> Work:
        length, table = len(entry.tokens), entry.table
        if allowed and not self.pool.grow(table, length + allowed):
            allowed = self.pool.capacity(table) - length  # Draft tokens never cause a preemption.
            self.pool.grow(table, length + allowed)
        tree = tree.first(allowed)
        if length + allowed > self._max_model_len and length + tree.depth > self._max_model_len:
            tree = tree.first(max(0, self._max_model_len - length))
        tokens = (entry.tokens[-1], *tree.tokens)
        return Work(entry, Span(tokens, table.blocks, length - 1, length, tree.parents, len(tokens)), tree)


def _share_out(wanted: Sequence[int], total: int) -> list[int]:
    """Cuts the largest tree sizes until all the sizes sum to at most `total`."""
    allowed = list(wanted)
    if sum(wanted) > total:
        for served, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
            allowed[index] = min(wanted[index], total // (len(wanted) - served))
            total -= allowed[index]
    return allowed
