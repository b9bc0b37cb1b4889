"""Grows a tree for every request of a batch, one pass of the model per level."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from engine.contracts import DRAFT_CONTEXT, DRAFT_LOST, DRAFT_MEMORY, Proposer
from engine.messages import FRESH_ROWS, Ask, Proposal, ProposerInfo
from engine.model.batch import Span
from engine.model.blocks import BLOCK_TOKENS, BlockPool
from engine.model.decoder import Decoder
from engine.model.loading import time_passes
from engine.model.spec import Runtime
from engine.tree import Tree
from proposers.drafting import growth
from proposers.drafting.draft import Draft
from proposers.drafting.growth import Node
from proposers.drafting.guessing import guess

_AHEAD_ENDINGS = 16
_AHEAD_ROWS = 6  # of one pass ahead: the next proposal waits for the pass that is under way
_AHEAD_TEXT_ROWS = 64
_IDLE_SECONDS = 10.0  # after which a request's memory may go to another
_ABANDONED_SECONDS = 600.0  # after which its router is taken to be dead

Reading = tuple[Draft, Span, Sequence[Node]]  # a span, and the nodes that get its logits


class Drafter(Proposer):
    _is_head = False

    def __init__(self, decoder: Decoder, runtime: Runtime) -> None:
        self._decoder = decoder
        self._pool = BlockPool(decoder.cache.blocks, runtime.enable_prefix_caching)
        self._drafts: dict[str, Draft] = {}  # the one that was asked longest ago first
        self._max_rows = runtime.max_num_batched_tokens
        self._max_length = min(decoder.spec.max_model_len, decoder.cache.blocks * BLOCK_TOKENS)
        timed = time_passes(decoder, self._max_rows, self._rehearse)
        self.info = ProposerInfo(self._max_length, self._max_rows, timed, self._is_head)

    @property
    def held_blocks(self) -> int:
        return self._pool.held

    @torch.inference_mode()
    def propose(self, asks: Sequence[Ask]) -> Proposal:
        began, passes = time.perf_counter(), []
        prepared = [d for ask in asks if (d := self._drafts.get(ask.id)) and d.verifying is not None]
        drafts, fallbacks = self._take(asks)
        hits = sum(draft.root.children is not None for draft in prepared)

        allowance, readings = self._max_rows, []
        for draft in sorted((d for d in drafts if d.unread), key=lambda d: d.unread):
            if rows := min(draft.unread, FRESH_ROWS + allowance):
                readings.append(_text_reading(draft, rows))
                allowance -= max(0, rows - FRESH_ROWS)
        for draft in self._unreadable(readings):
            fallbacks[draft.id] = DRAFT_LOST
            self.release([draft.id])
            drafts.remove(draft)
        readings = [reading for reading in readings if reading[0].id not in fallbacks]
        readings += self._node_readings(
            {d: growth.frontier(d.root, d.budget) for d in drafts if not d.unread}
        )
        while readings:
            started = time.perf_counter()
            self._read(readings)
            passes.append((sum(len(span.tokens) for _, span, _ in readings), time.perf_counter() - started))
            growing = [draft for draft, _, nodes in readings if nodes]
            readings = self._node_readings({d: growth.frontier(d.root, d.budget) for d in growing})
        return Proposal(
            trees={d.id: growth.offer(d.root, d.budget) for d in drafts if not d.unread},
            fallbacks=fallbacks,
            behind={d.id: d.unread for d in drafts if d.unread},
            passes=tuple(passes),
            seconds=time.perf_counter() - began,
            ahead_tries=len(prepared),
            ahead_hits=hits,
        )

    def release(self, ids: Sequence[str]) -> None:
        for request_id in ids:
            if draft := self._drafts.pop(request_id, None):
                self._pool.release(draft.table)

    @torch.inference_mode()
    def expect(self, asks: Sequence[Ask], trees: Mapping[str, Tree]) -> None:
        self._take(asks)
        for request_id, tree in trees.items():
            if (draft := self._drafts.get(request_id)) and not draft.unread:
                draft.verifying = tree

    @torch.inference_mode()
    def work_ahead(self) -> bool:
        waiting = [draft for draft in self._drafts.values() if draft.verifying is not None]
        wishes = [(gain, draft, node) for draft in waiting for node, gain in _ahead(draft, len(waiting))]
        chosen: dict[Draft, list[tuple[Node, float]]] = {}
        for gain, draft, node in sorted(wishes, key=lambda wish: -wish[0])[: max(_AHEAD_ROWS, len(waiting))]:
            chosen.setdefault(draft, []).append((node, gain))
        readings = (
            self._node_readings(chosen)
            or [_text_reading(draft, _AHEAD_TEXT_ROWS) for draft in self._drafts.values() if draft.unread][:1]
        )
        if readings:
            self._read(readings)
        return bool(readings)

    def _take(self, asks: Sequence[Ask]) -> tuple[list[Draft], dict[str, str]]:
        """Brings each request's tokens up to date, and finds room for them."""
        now, moves, drafts, fallbacks = time.monotonic(), [], [], {}
        for ask in asks:
            # The target may have a few special tokens more. Any stand-in will do for a guess.
            last = self._decoder.spec.vocab_size - 1
            ask = (
                replace(ask, tokens=tuple(min(token, last) for token in ask.tokens))
                if max(ask.tokens, default=0) > last
                else ask
            )
            draft = self._drafts.get(ask.id)
            if ask.start and draft and ask.start == len(draft.text):
                moves += draft.extend(ask.tokens)
                del self._drafts[ask.id]
            else:
                self.release([ask.id])
                if ask.start:
                    fallbacks[ask.id] = DRAFT_LOST
                    continue
                draft = Draft(ask, self.grammars, self._pool, self._is_head)
            draft.asked_at, draft.verifying = now, None
            draft.budget = replace(
                ask.budget, depth=min(ask.budget.depth, self._max_length - len(draft.tokens))
            )
            self._drafts[ask.id] = draft
            drafts.append(draft)
        self._decoder.cache.move(moves)
        for draft in drafts:
            draft.trim()
        while self._evict(now - _ABANDONED_SECONDS):
            pass
        for draft in drafts:
            if len(draft.tokens) >= self._max_length or not self._make_room(draft, now):
                fallbacks[draft.id] = DRAFT_CONTEXT if len(draft.tokens) >= self._max_length else DRAFT_MEMORY
                self.release([draft.id])
        return [draft for draft in drafts if draft.id not in fallbacks], fallbacks

    def _make_room(self, draft: Draft, now: float) -> bool:
        table, tokens = draft.table, draft.tokens
        while not (self._pool.grow(table, len(tokens)) if table.blocks else self._pool.admit(table, tokens)):
            if not self._evict(now - _IDLE_SECONDS):
                return False
        return True

    def _evict(self, before: float) -> bool:
        oldest = next(iter(self._drafts.values()), None)
        if oldest is None or oldest.asked_at >= before:
            return False
        self.release([oldest.id])
        return True

    def _node_readings(self, frontiers: Mapping[Draft, Sequence[tuple[Node, float]]]) -> list[Reading]:
        wanted = (
            (draft, draft.with_forced([node for node, _ in frontier]))
            for draft, frontier in frontiers.items()
            if frontier
        )
        return [(draft, span, nodes) for draft, nodes in wanted if (span := draft.node_span(nodes))]

    def _read(self, readings: Sequence[Reading]) -> None:
        nodes = [(draft, node) for draft, _, own in readings for node in own]
        logits = self._forward(readings)
        self._advance(readings)
        free = [row for row, (_, node) in enumerate(nodes) if node.children is None]
        guess([nodes[row] for row in free], [logits[row] for row in free])

    def _advance(self, readings: Sequence[Reading]) -> None:
        for draft, span, _ in readings:
            self._pool.advance(draft.table, draft.tokens, min(span.end, span.trunk))

    def _unreadable(self, readings: Sequence[Reading]) -> list[Draft]:
        """Gathers what these readings need besides tokens. Returns the drafts that must go without."""
        return []

    def _forward(self, readings: Sequence[Reading]) -> torch.Tensor:
        return self._decoder.forward([span for _, span, _ in readings])

    def _rehearse(self, span: Span) -> torch.Tensor:
        """A pass like a real one, to be timed."""
        return self._decoder.forward([span])


def _text_reading(draft: Draft, rows: int) -> Reading:
    span = draft.text_span(rows)
    return draft, span, [draft.root] * span.wanted


def _ahead(draft: Draft, sharing: int) -> list[tuple[Node, float]]:
    """Nodes to read while the target works, each with the tokens that reading it may bring."""
    assert draft.verifying is not None
    verified = growth.graft(draft.root, draft.verifying)
    wishes = [(node, 1.0) for node in verified if node.children is None]
    # Time is free now, but the next proposal should find nothing left that is worth a pass.
    budget = replace(draft.budget, step_price=draft.budget.step_price / 2)
    for ending, chance in growth.likely_endings(
        draft.root, verified, budget.trust, max(2, _AHEAD_ENDINGS // sharing)
    ):
        wishes += [(node, chance * (0.5 + gain)) for node, gain in growth.frontier(ending, budget)]
    return wishes
