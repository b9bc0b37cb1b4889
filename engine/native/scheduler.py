"""The native target's scheduler: it shares a pass's token budget among decoding, trees and prefill chunks.

A *row* is one token of the pass. Every decoding request gets one. Prefill and trees can each use at least
half of the rest, and either may use what the other leaves. Short prompts are prefilled beside a long prompt,
with up to half of the prefill rows. `request_queue.py` decides which requests run at all.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby
from operator import attrgetter

from msgspec import Struct

from engine.cache.batch import Span, moves_into_place
from engine.cache.block_pool import BlockPool
from engine.messages import NewRequest, Occupancy
from engine.native.request_queue import RequestQueue, RequestState, is_far_shorter
from engine.sampling.lease import MAX_NOISE_POSITIONS
from engine.tree import EMPTY, Tree

# A row's logits take far more memory than the rest of its pass, so fewer rows may have them.
TREE_ROWS = 2048  # the most rows for trees, counting the one row that every running request gets
PROMPT_LOGPROB_ROWS = 512  # the most prefill rows for requests that want prompt logprobs

_PRIORITY = attrgetter("priority")


def max_logit_rows(max_rows: int, max_running: int) -> int:
    return min(max_rows, max(TREE_ROWS, max_running) + PROMPT_LOGPROB_ROWS)


class ScheduledRequest(Struct, frozen=True):
    """One request's part of a pass: a prefill chunk, or its last token and a tree to verify."""

    request: RequestState
    span: Span
    tree: Tree

    @property
    def gives_verdict(self) -> bool:
        """Whether the span reaches the request's last token, so that the pass samples new tokens for it."""
        return self.span.end >= self.span.committed_len


class Scheduler:
    """Chooses the batch of each pass, and keeps the KV cache's books when the pass is done."""

    def __init__(
        self, pool: BlockPool, max_rows: int, max_running: int, max_model_len: int, max_loras: int = 0
    ) -> None:
        # No more requests run than a pass has rows, so that a request in prefill always gets a row.
        self.max_running = min(max_running, max_rows)
        self.pool, self._max_rows, self._max_model_len = pool, max_rows, max_model_len
        self._queue = RequestQueue(pool, self.max_running, max_loras)
        self.running, self.adapter_slots = self._queue.running, self._queue.adapter_slots

    @property
    def waiting(self) -> Mapping[str, RequestState]:
        return self._queue.waiting

    @property
    def occupancy(self) -> Occupancy:
        return Occupancy(len(self.running), len(self.waiting), self.pool.held)

    @property
    def only_decodes(self) -> bool:
        """True if no prefill is due until a request is added or dropped."""
        return not self._queue.needs_scheduling and all(request.decoding for request in self.running.values())

    def add(self, new: NewRequest) -> None:
        self._queue.add(new)

    def find(self, request_id: str) -> RequestState | None:
        return self.running.get(request_id) or self.waiting.get(request_id)

    def drop(self, request_id: str) -> None:
        self._queue.drop(request_id)

    def schedule(self, trees: Mapping[str, Tree]) -> tuple[list[ScheduledRequest], list[str]]:
        """Returns the next pass's batch, and the ids of the requests that were preempted to make room.

        A decoding request that has no entry in `trees`, not even an empty one, sits this pass out.
        """
        queue = self._queue
        preempted = queue.begin_pass()
        # Those preemptions show that memory is short, so a new request would only cause another. An urgent
        # request's preemptions show no such thing.
        may_admit = not preempted
        if queue.has_priorities:
            preempted += queue.admit_urgent(prefill_token_budget=(self._max_rows + 1) // 2)
        decoding = [request for request in self.running.values() if request.decoding and request.id in trees]
        token_budget = self._max_rows - len(decoding)
        tree_sizes = [min(len(trees[request.id].tokens), self.pool.most_nodes) for request in decoding]
        rows_kept_for_trees = max(0, min(sum(tree_sizes), TREE_ROWS - len(decoding), token_budget // 2))
        prefills = self._schedule_prefills(token_budget - rows_kept_for_trees, may_admit)
        token_budget -= _num_rows(prefills)
        # A prefill chunk may need one row with logits, which counts towards `TREE_ROWS`.
        spec_token_budget = min(token_budget, max(0, TREE_ROWS - len(decoding) - len(prefills)))
        allowed_sizes = _share_out(tree_sizes, list(map(_PRIORITY, decoding)), spec_token_budget)
        decodes = [
            self._schedule_tree(request, trees[request.id], max_nodes)
            for request, max_nodes in zip(decoding, allowed_sizes, strict=True)
        ]
        if queue.has_priorities:
            queue.age_oldest([scheduled.request for scheduled in prefills])
        return decodes + prefills, preempted

    def reserve_next_pass(self, batch: Sequence[ScheduledRequest]) -> list[Span]:
        """Returns the next plain decode pass, with placeholder tokens, or nothing if memory is short."""
        spans = []
        for row, scheduled in enumerate(batch):
            table, length = scheduled.request.table, scheduled.span.end + 1
            if not self.pool.grow(table, length):
                return []
            # The negative id `~row` stands for the token that this row of the current pass samples.
            spans.append(Span((~row,), table.blocks, length - 1, length, num_logits=1))
        return spans

    def commit(self, scheduled: ScheduledRequest, path: Sequence[int]) -> list[tuple[int, int]]:
        """Keeps the accepted nodes in `path`, whose tokens the caller has appended.

        Returns the (from, to) KV slots to copy, so that those nodes follow the committed tokens without gaps.
        """
        request, span = scheduled.request, scheduled.span
        if not request.decoding:
            self._queue.note_prefill(is_finished=scheduled.gives_verdict)
        request.decoding = scheduled.gives_verdict
        num_kept = span.committed_len + len(path)
        # Nodes come after their parents, so the path 0, 1, 2, ... is known by its end and needs no move.
        is_in_place = not path or path[-1] < len(path)
        moves = [] if is_in_place else moves_into_place(span.blocks, span.committed_len, path)
        num_computed = num_kept if request.decoding else span.end
        # A recurrent layer's state never holds a draft token, so it may be cached only up to this KV slot.
        last_committed_slot = min(span.end, span.committed_len) - 1
        self.pool.advance(request.table, request.tokens, num_computed, last_committed_slot)
        # A decoding request keeps one more KV slot, since a pass that is already queued may be writing to it.
        self.pool.shrink(request.table, num_kept + request.decoding)
        return moves

    def _schedule_prefills(self, token_budget: int, may_admit: bool) -> list[ScheduledRequest]:
        unfinished = sorted(
            [request for request in self.running.values() if not request.decoding], key=_PRIORITY
        )
        short_chunks: list[ScheduledRequest] = []
        if unfinished and (long := unfinished[0]).num_uncomputed > token_budget:
            shorter = chain(
                [request for request in unfinished[1:] if is_far_shorter(request, long)],
                self._queue.admit_shorter(long) if may_admit else (),
            )
            short_chunks = self._prefill_chunks(shorter, token_budget // 2, PROMPT_LOGPROB_ROWS // 2)
        served = {scheduled.request.id for scheduled in short_chunks}
        in_order = chain(
            [request for request in unfinished if request.id not in served],
            self._queue.admit_in_order() if may_admit else (),
        )
        logprob_rows = _num_rows([chunk for chunk in short_chunks if chunk.request.wants_prompt_logprobs])
        chunks = self._prefill_chunks(
            in_order, token_budget - _num_rows(short_chunks), PROMPT_LOGPROB_ROWS - logprob_rows
        )
        return chunks + short_chunks

    def _prefill_chunks(
        self, requests: Iterator[RequestState], token_budget: int, prompt_logprob_budget: int
    ) -> list[ScheduledRequest]:
        """Taking the next of `requests` may admit it, so that stops once the token budget is spent."""
        chunks = []
        while token_budget > 0 and (request := next(requests, None)):
            start, length, wants_logprobs = (
                request.table.computed,
                len(request.tokens),
                request.wants_prompt_logprobs,
            )
            max_rows = min(token_budget, prompt_logprob_budget) if wants_logprobs else token_budget
            tokens = request.tokens[start : self.pool.chunk_end(request.table, min(length, start + max_rows))]
            if not tokens:  # This request needs rows with logits, but the prompts behind it may not.
                continue
            # Without prompt logprobs, only the prompt's last token needs logits.
            num_logits = len(tokens) if wants_logprobs else int(start + len(tokens) == length)
            span = Span(tokens, request.table.blocks, start, length, num_logits=num_logits)
            chunks.append(ScheduledRequest(request, span, EMPTY))
            token_budget -= len(tokens)
            if wants_logprobs:
                prompt_logprob_budget -= len(tokens)
        return chunks

    def _schedule_tree(self, request: RequestState, tree: Tree, max_nodes: int) -> ScheduledRequest:
        length, table = len(request.tokens), request.table
        if max_nodes and not self.pool.grow(table, length + max_nodes):
            max_nodes = self.pool.capacity(table) - length  # Draft tokens never cause a preemption.
            self.pool.grow(table, length + max_nodes)
        tree = tree.first(max_nodes)
        # A user's proposer may ignore its budget, and go deeper than the sampler's noise or the context.
        # The size is tested first, since `depth` walks the tree.
        if max_nodes > MAX_NOISE_POSITIONS and tree.depth > MAX_NOISE_POSITIONS:
            tree = tree.first(MAX_NOISE_POSITIONS)
        if length + max_nodes > self._max_model_len and length + tree.depth > self._max_model_len:
            tree = tree.first(max(0, self._max_model_len - length))
        tokens = (request.tokens[-1], *tree.tokens)
        return ScheduledRequest(
            request, Span(tokens, table.blocks, length - 1, length, tree.parents, len(tokens)), tree
        )


def _num_rows(batch: Sequence[ScheduledRequest]) -> int:
    return sum(len(scheduled.span.tokens) for scheduled in batch)


def _share_out(tree_sizes: Sequence[int], priorities: Sequence[float], budget: int) -> list[int]:
    """Cuts tree sizes to a sum of at most `budget`: the least urgent first, and of those the largest."""
    allowed = list(tree_sizes)
    if sum(tree_sizes) > budget:
        ranked = sorted(range(len(tree_sizes)), key=lambda index: (priorities[index], tree_sizes[index]))
        for same_priority in [list(group) for _, group in groupby(ranked, priorities.__getitem__)]:
            # Each tree may take an equal share of what is left, and a small one leaves more for the others.
            for num_served, index in enumerate(same_priority):
                allowed[index] = min(tree_sizes[index], budget // (len(same_priority) - num_served))
                budget -= allowed[index]
    return allowed
