"""A drafter's requests and their KV cache. Any may be dropped, since the router can send it again."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from engine.cache.block_table import BLOCK_TOKENS
from engine.contracts import DRAFT_CONTEXT, DRAFT_LOST, DRAFT_MEMORY
from engine.messages import Ask
from engine.native.resident.draft import OpenDraft
from engine.nn.decoder import Decoder
from proposers.drafting.growth import AcceptanceByRank
from proposers.drafting.state import DraftState

_IDLE_SECONDS = 10.0  # A request that is idle this long may be evicted to make room for another.
_ABANDONED_SECONDS = 600.0  # A request that is idle this long is dropped, since its router must be dead.


class DraftStore:
    """Keeps each request's `DraftState` up to date with the asks, and evicts idle requests for memory."""

    def __init__(self, decoder: Decoder, vocab_size: int) -> None:
        self._cache, self._vocab_size = decoder.cache, vocab_size
        self.pool = decoder.cache.empty_pool()
        self.max_length = min(decoder.spec.max_model_len, decoder.cache.blocks * BLOCK_TOKENS)
        self.drafts: dict[str, DraftState] = {}  # by request id, least recently used first
        # While a request is in a resident batch, that batch advances it, and its state here must not change.
        self.resident_batch_of: dict[str, OpenDraft] = {}
        self.acceptance_by_rank = AcceptanceByRank()
        self._unreported_fallbacks: dict[str, str] = {}  # the cause, by request id

    def update(
        self, asks: Sequence[Ask], new_state: Callable[[Ask], DraftState], reports_fallbacks: bool = True
    ) -> tuple[list[DraftState], dict[str, str]]:
        """Appends each request's new tokens and allocates KV blocks.

        Returns the requests that can be drafted for, and the cause of each other one's fallback by its id.
        If the caller cannot report those causes, each request's next update returns its cause again.
        """
        now, kv_moves, drafts, fallbacks = time.monotonic(), [], [], {}
        self._close_resident_batches(ask.id for ask in asks)
        for ask in map(self._within_vocabulary, asks):
            draft = self.drafts.get(ask.id)
            if ask.start and draft and ask.start == len(draft.text):  # The ask continues a known text.
                if draft.budget.branching:
                    self.acceptance_by_rank.learn(draft.root, ask.tokens)
                kv_moves += draft.extend(ask.tokens)
                del self.drafts[ask.id]  # It is inserted again below, as the most recently used.
            else:
                cause = self._unreported_fallbacks.get(ask.id, DRAFT_LOST)
                self.release([ask.id])
                if ask.start:  # The text that this ask continues is gone.
                    fallbacks[ask.id] = cause
                    continue
                draft = new_state(ask)
            draft.asked_at, draft.verifying = now, None
            max_depth = self.max_length - len(draft.tokens)
            draft.budget = (
                ask.budget if ask.budget.depth <= max_depth else replace(ask.budget, depth=max_depth)
            )
            self.drafts[ask.id] = draft
            drafts.append(draft)
        self._cache.move(kv_moves)
        for draft in drafts:  # The blocks of rejected nodes can be freed only after those moves.
            draft.trim()
        while self._evict_oldest(idle_since=now - _ABANDONED_SECONDS):
            pass
        for draft in drafts:
            is_too_long = len(draft.tokens) >= self.max_length
            if is_too_long or not self._allocate(draft, now):
                fallbacks[draft.id] = DRAFT_CONTEXT if is_too_long else DRAFT_MEMORY
                self.release([draft.id])
        if not reports_fallbacks:
            self._unreported_fallbacks |= fallbacks
        return [draft for draft in drafts if draft.id not in fallbacks], fallbacks

    def release(self, ids: Sequence[str]) -> None:
        batch_of = self.resident_batch_of
        for batch in {batch_of[request_id] for request_id in ids if request_id in batch_of}:
            batch.remove(
                [request_id for request_id in dict.fromkeys(ids) if batch_of.get(request_id) is batch]
            )
        for request_id in ids:
            self._unreported_fallbacks.pop(request_id, None)
            if draft := self.drafts.pop(request_id, None):
                self.pool.release(draft.table)

    def take_back(self, ids: Sequence[str]) -> None:
        """A resident batch calls this for the requests that leave it."""
        for request_id in ids:
            del self.resident_batch_of[request_id]
            self.drafts[request_id] = draft = self.drafts.pop(request_id)  # as the most recently used
            draft.asked_at = time.monotonic()
            draft.forget_tree()

    def _close_resident_batches(self, ids: Iterable[str]) -> None:
        for request_id in ids if self.resident_batch_of else ():
            if batch := self.resident_batch_of.get(request_id):
                batch.close()

    def _within_vocabulary(self, ask: Ask) -> Ask:
        """The target may have a few more special tokens. Replacing them can only affect acceptance."""
        last_id = self._vocab_size - 1
        if ask.tokens and max(ask.tokens) > last_id:
            return replace(ask, tokens=tuple(min(token, last_id) for token in ask.tokens))
        return ask

    def _allocate(self, draft: DraftState, now: float) -> bool:
        """Gives the request blocks for all its tokens. A new request first looks in the prefix cache."""
        table, tokens = draft.table, draft.tokens
        while not (self.pool.grow(table, len(tokens)) if table.blocks else self.pool.admit(table, tokens)):
            if not self._evict_oldest(idle_since=now - _IDLE_SECONDS):
                return False
        return True

    def _evict_oldest(self, idle_since: float) -> bool:
        """Returns False if every request is resident, or has been asked for since that time."""
        oldest = next(
            (draft for draft in self.drafts.values() if draft.id not in self.resident_batch_of), None
        )
        if oldest is None or oldest.asked_at >= idle_since:
            return False
        self.release([oldest.id])
        return True
