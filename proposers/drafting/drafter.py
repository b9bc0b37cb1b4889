"""The draft loop: grows a tree for every request of a batch, with one forward pass per level.

On a GPU the passes are queued back to back, each taking tokens that the host has not seen, and the host
synchronises once at the end. On a CPU, waiting is free, so each pass's confidences choose the next nodes.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from operator import itemgetter

import torch

from engine.cache.batch import Span
from engine.cache.block_table import BLOCK_TOKENS
from engine.contracts import DRAFT_CONTEXT, DRAFT_LOST, DRAFT_MEMORY, Proposer
from engine.controller.costs import PassCosts
from engine.messages import FRESH_ROWS, Ask, Proposal, ProposerInfo
from engine.model.spec import Runtime
from engine.native.loading import time_passes
from engine.native.resident.batch import MOST_REQUESTS, RecentlyUsed, padded_size
from engine.native.resident.draft import DraftProgram, OpenDraft
from engine.native.resident.draft_model import ResidentModel
from engine.nn.decoder import Decoder
from engine.tree import Tree
from engine.tree_shape import TreeShape
from engine.validation import valid_tokens
from proposers.drafting import growth, staging
from proposers.drafting.candidates import CandidateBatch
from proposers.drafting.growth import AcceptanceByRank, DraftNode
from proposers.drafting.state import DraftState

_GUESSED_VERDICTS = 16  # Drafting ahead prepares for this many verdicts, shared out over the requests.
_READY_ROOT_TOKENS = 0.5  # what it is worth to have the next tree's root ready, whatever its children gain
_AHEAD_ROWS = 6  # Passes that draft ahead are short, since the next proposal waits for the current pass.
_AHEAD_CHUNKS = 64, 512  # the tokens of prompts that a CPU and a GPU prefill in one pass ahead
_IDLE_SECONDS = 10.0  # A request that is idle this long may be evicted to make room for another.
_ABANDONED_SECONDS = 600.0  # A request that is idle this long is dropped, since its router must be dead.

DraftInput = tuple[
    DraftState, Span, Sequence[DraftNode]
]  # a request, its span, and the nodes that get its logits


class Drafter(Proposer):
    """The proposer for a draft model, with its own paged KV cache. The drafters for heads extend it."""

    _is_head = False

    def __init__(self, decoder: Decoder, runtime: Runtime, vocab_size: int | None = None) -> None:
        """`vocab_size` is the width of the logits that are sampled, if it differs from the decoder's."""
        self._decoder, self._vocab_size = decoder, vocab_size or decoder.spec.vocab_size
        self._pool = decoder.cache.empty_pool()
        self._drafts: dict[str, DraftState] = {}  # least recently used first
        self._max_rows = runtime.max_num_batched_tokens
        self._max_length = min(decoder.spec.max_model_len, decoder.cache.blocks * BLOCK_TOKENS)
        timed = time_passes(decoder, self._max_rows, self._dummy_run)
        self.info = ProposerInfo(self._max_length, self._max_rows, timed, self._is_head)
        self.info = replace(self.info, kernel_faults=decoder.kernel_faults)
        # A resident draft runs its last tokens again, which a recurrent state may already hold.
        may_be_resident = decoder.has_uniform_passes and not decoder.cache.recurrent
        self._resident_form = self._resident_model() if may_be_resident else None
        if self._resident_form:
            self.info = replace(self.info, resident=True, asynchronous=decoder.sampler.asynchronous)
        # A head's node needs its parent's hidden state, and a recurrent state has room for few nodes.
        self._stages = not (self._is_head or decoder.cache.recurrent or decoder.sampler.asynchronous)
        self._programs, self._resident = RecentlyUsed(), dict[str, OpenDraft]()  # The second is by request.
        self._costs, self._odds = PassCosts(timed, self._max_rows), AcceptanceByRank()

    @property
    def held_blocks(self) -> int:
        return self._pool.held

    @torch.inference_mode()
    def propose(self, asks: Sequence[Ask]) -> Proposal:
        began, passes = time.perf_counter(), []
        # Updating a request ends its drafting ahead, and moves its root to where the verdict led.
        drafted_ahead = [d for ask in asks if (d := self._drafts.get(ask.id)) and d.verifying is not None]
        drafts, fallbacks = self._update_requests(asks)
        hits = sum(draft.root.candidates is not None for draft in drafted_ahead)

        # Each request gets `FRESH_ROWS` rows. Longer backlogs share one allowance, the shortest first.
        allowance, inputs = self._max_rows, []
        for uncomputed, draft in sorted([(draft.uncomputed, draft) for draft in drafts], key=itemgetter(0)):
            if uncomputed > FRESH_ROWS:
                uncomputed = min(uncomputed, FRESH_ROWS + allowance)
                allowance -= uncomputed - FRESH_ROWS
            if uncomputed:
                inputs.append(_prefill_input(draft, uncomputed))
        for draft in self._fetch_states(inputs):
            fallbacks[draft.id] = DRAFT_LOST
            self.release([draft.id])
            drafts.remove(draft)
        inputs = [each for each in inputs if each[0].id not in fallbacks]
        inputs += self._node_inputs({d: d.frontier() for d in drafts if not d.uncomputed})
        while inputs:
            started = time.perf_counter()
            growing = [draft for draft, _, nodes in inputs if nodes]
            async_draft = self._can_draft_async(growing)
            rows = self._run(inputs, async_draft) if async_draft else self._run_staged(inputs)
            passes += self._split_time(rows, time.perf_counter() - started)
            inputs = self._node_inputs({} if async_draft else {d: d.frontier() for d in growing})
        return Proposal(
            trees={d.id: growth.to_tree(d.root, d.budget) for d in drafts if not d.uncomputed},
            fallbacks=fallbacks,
            behind={d.id: d.uncomputed for d in drafts if d.uncomputed},
            passes=tuple(passes),
            seconds=time.perf_counter() - began,
            ahead_tries=len(drafted_ahead),
            ahead_hits=hits,
        )

    @torch.inference_mode()
    def open_resident(self, asks: Sequence[Ask], shape: TreeShape, guesses: int = 0) -> OpenDraft | None:
        (drafts, fallbacks), model = self._update_requests(asks), self._resident_form
        if fallbacks or not model or len(drafts) > MOST_REQUESTS or shape.depth > self.info.max_depth:
            return None
        size = padded_size(self._decoder, len(drafts))
        # The first ranks of several replicas may each have a batch of this size and shape open.
        for copy in count():
            program = self._programs.take(
                (size, shape, guesses, copy), lambda: DraftProgram(model, size, shape, guesses)
            )
            if not program.batch.members:
                break
        for draft in drafts:
            draft.forget_tree()
        began = time.perf_counter()
        if max(program.passes.rows) > self._max_rows:
            return None
        prefilled = self._catch_up([draft for draft in drafts if draft.uncomputed > program.batch.window])
        seconds = time.perf_counter() - began
        if not program.open(drafts, self._pool):
            return None
        ids = [draft.id for draft in drafts]
        resident = OpenDraft(program, ids, self._costs, self._states_at, self._take_back)
        if prefilled:
            resident.note_prefill(prefilled, seconds)
        self._resident |= dict.fromkeys(ids, resident)
        return resident

    def release(self, ids: Sequence[str]) -> None:
        for resident in {self._resident[i] for i in ids if i in self._resident}:
            resident.remove([i for i in dict.fromkeys(ids) if self._resident.get(i) is resident])
        for request_id in ids:
            if draft := self._drafts.pop(request_id, None):
                self._pool.release(draft.table)

    @torch.inference_mode()
    def expect(self, asks: Sequence[Ask], trees: Mapping[str, Tree]) -> None:
        self._update_requests(asks)
        for request_id, tree in trees.items():
            known = valid_tokens(tree.tokens, self._vocab_size)  # A lookup may propose unknown ids.
            if known and (draft := self._drafts.get(request_id)) and not draft.uncomputed:
                draft.verifying = tree

    @torch.inference_mode()
    def work_ahead(self) -> bool:
        waiting = [draft for draft in self._drafts.values() if draft.verifying is not None]
        picks = [(gain, draft, node) for draft in waiting for node, gain in _ahead(draft, len(waiting))]
        chosen: dict[DraftState, list[tuple[DraftNode, float]]] = {}
        for gain, draft, node in sorted(picks, key=lambda pick: -pick[0])[: max(_AHEAD_ROWS, len(waiting))]:
            chosen.setdefault(draft, []).append((node, gain))
        inputs = self._node_inputs(chosen) or self._prompts_ahead()
        if inputs:
            self._run(inputs)
        return bool(inputs)

    def _prompts_ahead(self) -> list[DraftInput]:
        """The next chunks of prompts, in one pass that is short enough not to delay a proposal."""
        rows, inputs = min(self._max_rows, _AHEAD_CHUNKS[self._decoder.sampler.asynchronous]), []
        for draft in self._drafts.values():
            if rows > 0 and draft.uncomputed and draft.id not in self._resident:
                inputs.append(_prefill_input(draft, rows))
                rows -= len(inputs[-1][1].tokens)
        return inputs

    def _catch_up(self, lagging: Sequence[DraftState]) -> int:
        """Prefills all but the last token of each request, if one pass can. Returns that pass's rows."""
        if not lagging or sum(max(0, d.uncomputed - FRESH_ROWS) for d in lagging) > self._max_rows:
            return 0
        inputs = [_prefill_input(draft, draft.uncomputed - 1) for draft in lagging]
        return 0 if self._fetch_states(inputs) else self._run(inputs)[0]

    def _take_back(self, ids: Sequence[str]) -> None:
        """Takes requests back from a resident batch."""
        for request_id in ids:
            del self._resident[request_id]
            self._drafts[request_id] = draft = self._drafts.pop(request_id)  # as the most recently used
            draft.asked_at = time.monotonic()
            draft.forget_tree()

    def _close_resident(self, ids: Iterable[str]) -> None:
        for request_id in ids if self._resident else ():
            if resident := self._resident.get(request_id):
                resident.close()

    def _update_requests(self, asks: Sequence[Ask]) -> tuple[list[DraftState], dict[str, str]]:
        """Appends each request's new tokens and allocates KV blocks. Also returns any fallbacks."""
        now, moves, drafts, fallbacks = time.monotonic(), [], [], {}
        self._close_resident(ask.id for ask in asks)
        last = self._vocab_size - 1
        for ask in asks:
            # The target may have a few more special tokens. Replacing them can only affect acceptance.
            if ask.tokens and max(ask.tokens) > last:
                ask = replace(ask, tokens=tuple(min(token, last) for token in ask.tokens))
            draft = self._drafts.get(ask.id)
            if ask.start and draft and ask.start == len(draft.text):  # The ask continues a known text.
                if draft.budget.branching:
                    self._odds.learn(draft.root, ask.tokens)
                moves += draft.extend(ask.tokens)
                del self._drafts[ask.id]  # It is inserted again below, as the most recently used.
            else:
                self.release([ask.id])
                if ask.start:  # The text that this ask continues is gone.
                    fallbacks[ask.id] = DRAFT_LOST
                    continue
                draft = self._start(ask)
            draft.asked_at, draft.verifying = now, None
            room = self._max_length - len(draft.tokens)
            draft.budget = ask.budget if ask.budget.depth <= room else replace(ask.budget, depth=room)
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

    def _start(self, ask: Ask) -> DraftState:
        return DraftState(ask, self.grammars, self._pool, self._is_head)

    def _make_room(self, draft: DraftState, now: float) -> bool:
        table, tokens = draft.table, draft.tokens
        while not (self._pool.grow(table, len(tokens)) if table.blocks else self._pool.admit(table, tokens)):
            if not self._evict(now - _IDLE_SECONDS):
                return False
        return True

    def _evict(self, before: float) -> bool:
        oldest = next((each for each in self._drafts.values() if each.id not in self._resident), None)
        if oldest is None or oldest.asked_at >= before:
            return False
        self.release([oldest.id])
        return True

    def _node_inputs(
        self, frontiers: Mapping[DraftState, Sequence[tuple[DraftNode, float]]]
    ) -> list[DraftInput]:
        wanted = (
            (draft, draft.with_forced([node for node, _ in frontier]))
            for draft, frontier in frontiers.items()
            if frontier
        )
        return [(draft, span, nodes) for draft, nodes in wanted if (span := draft.node_span(nodes))]

    def _can_draft_async(self, drafts: Sequence[DraftState]) -> bool:
        """Whether to queue passes without waiting. A grammar's masks need the tokens on the host."""
        chains = all(draft.budget.is_fixed_depth for draft in drafts)
        return (chains or self._decoder.sampler.asynchronous) and not any(draft.matcher for draft in drafts)

    def _run_staged(self, inputs: Sequence[DraftInput]) -> list[int]:
        """Runs one pass, with staged nodes in its spare rows."""
        spare = (staging.MOST_ROWS - sum(len(nodes) for _, _, nodes in inputs)) // len(inputs)
        if spare <= 0 or not self._stages or any(draft.sampling.grammar for draft, _, _ in inputs):
            return self._run(inputs)
        least = staging.least_chance(self._costs)
        inputs = [(draft, *draft.with_staged(span, nodes, least, spare)) for draft, span, nodes in inputs]
        rows = self._run(inputs)
        for draft, _, nodes in inputs:
            draft.stager.settle(nodes)
        return rows

    def _run(self, inputs: Sequence[DraftInput], async_draft: bool = False) -> list[int]:
        """Runs one pass, or with `async_draft` all passes that should pay. Returns each pass's row count."""
        candidates, rows = CandidateBatch(self._decoder.sampler), list[int]()
        pass_price = sum(draft.budget.step_price for draft, _, _ in inputs)
        while inputs:
            self._decoder.cache.flush()
            logits = self._forward(inputs, candidates.tokens)
            nodes = [(draft, node) for draft, _, own in inputs for node in own]
            unforced = [row for row, (_, node) in enumerate(nodes) if node.candidates is None]
            if len(unforced) < len(nodes):  # A grammar has already forced the other nodes' children.
                nodes, logits = [nodes[row] for row in unforced], logits[unforced]
            candidates.add(nodes, logits)
            if not rows:  # Only the first pass has committed tokens.
                self._advance(inputs)
            rows.append(sum(len(span.tokens) for _, span, _ in inputs))
            inputs = self._async_inputs(inputs, candidates, pass_price) if async_draft else []
        candidates.synchronize()
        return rows

    def _async_inputs(
        self, last: Sequence[DraftInput], candidates: CandidateBatch, price: float
    ) -> list[DraftInput]:
        """The inputs of the next queued pass, if a fixed depth needs it or the batch's gain repays it."""
        picks = {
            draft: own
            for draft, _, nodes in last
            if (
                own := growth.async_frontier(
                    nodes, draft.budget, self._odds.of(draft.budget), draft.held_nodes
                )
            )
        }
        optional = not any(draft.budget.is_fixed_depth for draft in picks)
        if optional and sum(pick[0] for own in picks.values() for pick in own) <= price:
            return []
        wanted = (
            (draft, [candidates.placeholder(parent, rank, chance) for _, chance, parent, rank in own])
            for draft, own in picks.items()
        )
        return [(draft, span, nodes) for draft, nodes in wanted if (span := draft.node_span(nodes))]

    def _split_time(self, rows: Sequence[int], seconds: float) -> list[tuple[int, float]]:
        """Splits the time of passes that were awaited together, in proportion to their profiled costs."""
        costs = list(map(self._costs, rows))
        return [(own, seconds * cost / sum(costs)) for own, cost in zip(rows, costs, strict=True)]

    def _advance(self, inputs: Sequence[DraftInput]) -> None:
        for draft, span, _ in inputs:
            computed = min(span.end, span.committed_len)
            self._pool.advance(draft.table, draft.tokens, computed, settled=computed - 1)

    def _resident_model(self) -> ResidentModel | None:
        """Returns None if this kind of drafter cannot keep a batch on the device."""
        return ResidentModel(self._decoder)

    def _states_at(self, positions: Mapping[str, range]) -> Mapping[str, torch.Tensor]:
        """A hook for heads to fetch the target's hidden states."""
        return {}

    def _fetch_states(self, inputs: Sequence[DraftInput]) -> list[DraftState]:
        """A hook for heads to fetch hidden states. Returns the requests whose states are unavailable."""
        return []

    def _forward(self, inputs: Sequence[DraftInput], guessed: torch.Tensor | None) -> torch.Tensor:
        return self._decoder.forward([span for _, span, _ in inputs], guessed)

    def _dummy_run(self, span: Span) -> torch.Tensor:
        """Runs a pass like a real one, for profiling."""
        return self._decoder.forward([span])


def _prefill_input(draft: DraftState, rows: int) -> DraftInput:
    span = draft.prefill_span(rows)
    return draft, span, [draft.root] * span.num_logits


def _ahead(draft: DraftState, sharing: int) -> list[tuple[DraftNode, float]]:
    """Nodes to expand while the target verifies, each with its expected gain in accepted tokens."""
    assert draft.verifying is not None
    verified = growth.graft(draft.root, draft.verifying)
    picks = [(node, 1.0) for node in verified if node.candidates is None]
    # Passes are cheaper now, so the next proposal should find nothing left that is worth a pass.
    budget = replace(draft.budget, step_price=draft.budget.step_price / 2)
    for ending, chance in growth.likely_bonus_tokens(
        draft.root, verified, budget.trust, max(2, _GUESSED_VERDICTS // sharing)
    ):
        picks += [
            (node, chance * (_READY_ROOT_TOKENS + gain)) for node, gain in growth.frontier(ending, budget)
        ]
    return picks
