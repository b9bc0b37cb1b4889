"""The draft loop: it grows a tree for every request of a batch, with about one forward pass for each level.

The passes follow each other in one of three ways:

- *One by one.* The host reads each pass's confidences, and they choose the next nodes. A CPU does this, and
  so does a GPU while a request has a grammar. A CPU also fills spare rows with the guesses of `staging.py`.
- *Asynchronously.* The passes are queued back to back, each taking tokens that the host has not seen, and the
  host synchronises once at the end. A GPU does this, and so does a CPU for chains of a fixed depth.
- *Resident.* The batch stays on the device between rounds, as vLLM's persistent batch does, and every tree
  has one shape. This file only opens such a batch, and `engine/native/resident` runs it.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from operator import attrgetter

import torch

from engine.cache.batch import Span
from engine.contracts import DRAFT_LOST, Proposer
from engine.controller.costs import PassTimeCurve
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
from proposers.drafting import ahead, growth, staging
from proposers.drafting.candidates import CandidateBatch
from proposers.drafting.growth import DraftNode
from proposers.drafting.state import DraftState
from proposers.drafting.store import DraftStore

# The prompt tokens in a pass that prefills ahead. It is short, since the next proposal waits for its end.
_CPU_AHEAD_CHUNK, _GPU_AHEAD_CHUNK = 64, 512

# One request's part of a pass: the request, its span, and the nodes that get the span's logits.
DraftInput = tuple[DraftState, Span, Sequence[DraftNode]]


class Drafter(Proposer):
    """The proposer for a draft model, with its own paged KV cache. The drafters for heads extend it."""

    _is_head = False  # A head, such as EAGLE, drafts from the target's hidden states.

    def __init__(self, decoder: Decoder, runtime: Runtime, vocab_size: int | None = None) -> None:
        """`vocab_size` is the width of the logits that are sampled, if it differs from the decoder's."""
        self._decoder, self._vocab_size = decoder, vocab_size or decoder.spec.vocab_size
        self._store = DraftStore(decoder, self._vocab_size)
        self._pool, self._max_rows = self._store.pool, runtime.max_num_batched_tokens
        profiled = time_passes(decoder, self._max_rows, self._dummy_run)
        self._pass_seconds = PassTimeCurve(profiled, self._max_rows)
        self.info = ProposerInfo(
            self._store.max_length,
            self._max_rows,
            profiled,
            self._is_head,
            kernel_faults=decoder.kernel_faults,
        )
        # A resident draft computes its accepted tokens again, instead of moving their KV. A recurrent state
        # may already hold those tokens, and cannot take them twice.
        may_be_resident = decoder.has_uniform_passes and not decoder.cache.recurrent
        self._model_for_programs = self._resident_model() if may_be_resident else None
        if self._model_for_programs:
            self.info = replace(self.info, resident=True, asynchronous=decoder.sampler.asynchronous)
        # A `DraftProgram` holds the buffers and graphs of a resident batch, for one size and shape of tree.
        self._programs = RecentlyUsed()
        # A head's node needs its parent's hidden state, and a recurrent state has room for few nodes.
        self._may_stage_nodes = not (self._is_head or decoder.cache.recurrent or decoder.sampler.asynchronous)

    @property
    def held_blocks(self) -> int:
        return self._pool.held

    def release(self, ids: Sequence[str]) -> None:
        self._store.release(ids)

    @torch.inference_mode()
    def propose(self, asks: Sequence[Ask]) -> Proposal:
        began, timed_passes = time.perf_counter(), []
        known = [self._store.drafts.get(ask.id) for ask in asks]
        drafted_ahead = {draft for draft in known if draft and draft.verifying is not None}
        drafts, fallbacks = self._store.update(asks, self._new_state)
        # Each root has now moved to where the verdict led. If that node is expanded, the guess was right.
        ahead_hits = sum(draft in drafted_ahead and draft.root.is_expanded for draft in drafts)

        inputs = self._new_token_inputs(drafts)
        for draft in self._fetch_states(inputs):
            fallbacks[draft.id] = DRAFT_LOST
            self.release([draft.id])
            drafts.remove(draft)
        inputs = [(draft, span, nodes) for draft, span, nodes in inputs if draft.id not in fallbacks]
        inputs += self._node_inputs({draft: draft.frontier() for draft in drafts if not draft.uncomputed})
        while inputs:
            started = time.perf_counter()
            growing = [draft for draft, _, nodes in inputs if nodes]  # The others are still in prefill.
            async_draft = self._can_draft_async(growing)
            rows = self._run(inputs, async_draft) if async_draft else self._run_staged(inputs)
            if not growing:  # No candidate was awaited, and the pass's time must not go to the target's.
                self._decoder.sampler.wait_for_device()
            timed_passes += self._split_time(rows, time.perf_counter() - started)
            inputs = [] if async_draft else self._node_inputs({draft: draft.frontier() for draft in growing})
        return Proposal(
            trees={d.id: growth.to_tree(d.root, d.budget) for d in drafts if not d.uncomputed},
            fallbacks=fallbacks,
            behind={draft.id: draft.uncomputed for draft in drafts if draft.uncomputed},
            passes=tuple(timed_passes),
            seconds=time.perf_counter() - began,
            ahead_tries=len(drafted_ahead),
            ahead_hits=ahead_hits,
        )

    @torch.inference_mode()
    def expect(self, asks: Sequence[Ask], trees: Mapping[str, Tree]) -> None:
        """Notes the prompts and the trees that the target is working on, for `work_ahead`."""
        self._store.update(asks, self._new_state, reports_fallbacks=False)
        for request_id, tree in trees.items():
            is_valid = valid_tokens(tree.tokens, self._vocab_size)  # A lookup may propose unknown ids.
            if is_valid and (draft := self._store.drafts.get(request_id)) and not draft.uncomputed:
                draft.verifying = tree

    @torch.inference_mode()
    def work_ahead(self) -> bool:
        """Runs one pass while the target verifies: for the next trees, or else for waiting prompts."""
        being_verified = [draft for draft in self._store.drafts.values() if draft.verifying is not None]
        inputs = self._node_inputs(ahead.best_nodes(being_verified)) or self._prompt_inputs()
        if inputs:
            self._run(inputs)
        return bool(inputs)

    @torch.inference_mode()
    def open_resident(self, asks: Sequence[Ask], shape: TreeShape, guesses: int = 0) -> OpenDraft | None:
        """Moves the requests into a resident batch, which can draft ahead for `guesses` verdicts.

        If it returns None, the caller goes on with `propose`. The asks' tokens have been appended even then.
        """
        drafts, fallbacks = self._store.update(asks, self._new_state, reports_fallbacks=False)
        model = self._model_for_programs
        if fallbacks or not model or len(drafts) > MOST_REQUESTS or shape.depth > self.info.max_depth:
            return None
        program = self._idle_program(model, padded_size(self._decoder, len(drafts)), shape, guesses)
        for draft in drafts:
            draft.forget_tree()
        if max(program.passes.rows) > self._max_rows:  # One of its passes would exceed the token budget.
            return None
        began = time.perf_counter()
        # A program's first pass has room for only `window` new tokens of each request.
        prefill_rows = self._catch_up([draft for draft in drafts if draft.uncomputed > program.batch.window])
        prefill_seconds = time.perf_counter() - began
        if not program.open(drafts, self._pool):  # A request is still behind, or the KV cache is full.
            return None
        ids = [draft.id for draft in drafts]
        batch = OpenDraft(program, ids, self._pass_seconds, self._states_at, self._store.take_back)
        if prefill_rows:
            batch.note_prefill(prefill_rows, prefill_seconds)
        self._store.resident_batch_of |= dict.fromkeys(ids, batch)
        return batch

    def _idle_program(self, model: ResidentModel, size: int, shape: TreeShape, guesses: int) -> DraftProgram:
        """Several replicas may each have a batch of this size and shape open, and each needs its own copy."""
        copies = (
            self._programs.take(
                (size, shape, guesses, copy), lambda: DraftProgram(model, size, shape, guesses)
            )
            for copy in count()
        )
        return next(program for program in copies if not program.batch.members)

    def _catch_up(self, lagging: Sequence[DraftState]) -> int:
        """Prefills all but the last token of each request, if one pass can. Returns that pass's rows."""
        if not lagging or sum(max(0, draft.uncomputed - FRESH_ROWS) for draft in lagging) > self._max_rows:
            return 0
        inputs = [_prefill_input(draft, draft.uncomputed - 1) for draft in lagging]
        return 0 if self._fetch_states(inputs) else self._run(inputs)[0]

    def _new_token_inputs(self, drafts: Sequence[DraftState]) -> list[DraftInput]:
        """Each request gets `FRESH_ROWS` rows. Longer backlogs share the token budget, the shortest first."""
        token_budget, inputs = self._max_rows, []
        for draft in sorted(drafts, key=attrgetter("uncomputed")):
            if rows := min(draft.uncomputed, FRESH_ROWS + token_budget):
                token_budget -= max(0, rows - FRESH_ROWS)
                inputs.append(_prefill_input(draft, rows))
        return inputs

    def _prompt_inputs(self) -> list[DraftInput]:
        """The next chunks of the requests that are still in prefill."""
        chunk = _GPU_AHEAD_CHUNK if self._decoder.sampler.asynchronous else _CPU_AHEAD_CHUNK
        token_budget, inputs = min(self._max_rows, chunk), []
        for draft in self._store.drafts.values():
            if token_budget > 0 and draft.uncomputed and draft.id not in self._store.resident_batch_of:
                inputs.append(_prefill_input(draft, token_budget))
                token_budget -= min(token_budget, draft.uncomputed)
        return inputs

    def _node_inputs(self, to_expand: Mapping[DraftState, Sequence[DraftNode]]) -> list[DraftInput]:
        """A request is left out if it has no nodes to expand, or no memory for them."""
        with_forced = ((draft, draft.with_forced(nodes)) for draft, nodes in to_expand.items() if nodes)
        return [(draft, span, nodes) for draft, nodes in with_forced if (span := draft.node_span(nodes))]

    def _can_draft_async(self, drafts: Sequence[DraftState]) -> bool:
        """Whether to queue passes without waiting. A grammar's masks need the tokens on the host."""
        are_chains = all(draft.budget.is_fixed_depth for draft in drafts)
        return (are_chains or self._decoder.sampler.asynchronous) and not any(
            draft.matcher for draft in drafts
        )

    def _run_staged(self, inputs: Sequence[DraftInput]) -> list[int]:
        """Runs one pass. Its spare rows get staged nodes: n-gram guesses at the draft's own next tokens."""
        spare_rows = (staging.MOST_ROWS - sum(len(nodes) for _, _, nodes in inputs)) // len(inputs)
        if (
            spare_rows <= 0
            or not self._may_stage_nodes
            or any(draft.sampling.grammar for draft, _, _ in inputs)
        ):
            return self._run(inputs)
        min_chance = staging.least_chance(self._pass_seconds)
        inputs = [
            (draft, *draft.with_staged(span, nodes, min_chance, spare_rows)) for draft, span, nodes in inputs
        ]
        rows = self._run(inputs)
        for draft, _, nodes in inputs:
            draft.stager.settle(nodes)
        return rows

    def _run(self, inputs: Sequence[DraftInput], async_draft: bool = False) -> list[int]:
        """Runs one pass, or with `async_draft` all passes that should pay. Returns each pass's row count."""
        topk_batch, rows_by_pass = CandidateBatch(self._decoder.sampler), list[int]()
        pass_price = sum(draft.budget.pass_price for draft, _, _ in inputs)
        while inputs:
            self._decoder.cache.flush()  # This gives the device the block pool's latest decisions.
            logits = self._forward(inputs, topk_batch.tokens)
            expanded = [(draft, node) for draft, _, nodes in inputs for node in nodes]
            unforced = [row for row, (_, node) in enumerate(expanded) if not node.is_expanded]
            if len(unforced) < len(expanded):  # A grammar has already forced the other nodes' children.
                expanded, logits = [expanded[row] for row in unforced], logits[unforced]
            topk_batch.add(expanded, logits)
            if not rows_by_pass:  # Only the first pass has committed tokens.
                self._mark_computed(inputs)
            rows_by_pass.append(sum(len(span.tokens) for _, span, _ in inputs))
            inputs = self._async_inputs(inputs, topk_batch, pass_price) if async_draft else []
        topk_batch.synchronize()
        return rows_by_pass

    def _async_inputs(
        self, last_inputs: Sequence[DraftInput], topk_batch: CandidateBatch, pass_price: float
    ) -> list[DraftInput]:
        """The inputs of the next queued pass, if a fixed depth needs it or the batch's gain repays it."""
        expansions = {}
        for draft, _, nodes in last_inputs:
            chance_by_rank = self._store.acceptance_by_rank.of(draft.budget)
            if frontier := growth.async_frontier(nodes, draft.budget, chance_by_rank, draft.held_nodes):
                expansions[draft] = frontier
        is_optional = not any(draft.budget.is_fixed_depth for draft in expansions)
        if (
            is_optional
            and sum(gain for frontier in expansions.values() for gain, *_ in frontier) <= pass_price
        ):
            return []
        placeholders = (
            (draft, [topk_batch.placeholder(parent, rank, chance) for _, chance, parent, rank in frontier])
            for draft, frontier in expansions.items()
        )
        return [(draft, span, nodes) for draft, nodes in placeholders if (span := draft.node_span(nodes))]

    def _split_time(self, rows_by_pass: Sequence[int], seconds: float) -> list[tuple[int, float]]:
        """Splits the time of passes that were awaited together, in proportion to their profiled times."""
        profiled = list(map(self._pass_seconds, rows_by_pass))
        return [
            (rows, seconds * part / sum(profiled)) for rows, part in zip(rows_by_pass, profiled, strict=True)
        ]

    def _mark_computed(self, inputs: Sequence[DraftInput]) -> None:
        """Tells the block pool which committed tokens now have KV, so that it can cache their full blocks."""
        for draft, span, _ in inputs:
            computed = min(span.end, span.committed_len)
            self._pool.advance(draft.table, draft.tokens, computed, settled=computed - 1)

    # The drafters for heads and for other tokenizers override the methods below.

    def _new_state(self, ask: Ask) -> DraftState:
        return DraftState(ask, self.grammars, self._pool, self._is_head)

    def _resident_model(self) -> ResidentModel | None:
        """Returns None if this kind of drafter cannot keep a batch on the device."""
        return ResidentModel(self._decoder)

    def _states_at(self, positions: Mapping[str, range]) -> Mapping[str, torch.Tensor]:
        """Returns the target's hidden states at these positions, by request id."""
        return {}

    def _fetch_states(self, inputs: Sequence[DraftInput]) -> list[DraftState]:
        """Fetches the hidden states for the next pass. Returns the requests whose states are unavailable."""
        return []

    def _forward(self, inputs: Sequence[DraftInput], guessed: torch.Tensor | None) -> torch.Tensor:
        """`guessed` has the token ids on the device that the spans' placeholders stand for."""
        return self._decoder.forward([span for _, span, _ in inputs], guessed)

    def _dummy_run(self, span: Span) -> torch.Tensor:
        """Runs a pass like a real one, for profiling."""
        return self._decoder.forward([span])


def _prefill_input(draft: DraftState, max_rows: int) -> DraftInput:
    """A chunk of the request's uncomputed tokens. If it reaches the last one, its logits expand the root."""
    span = draft.prefill_span(max_rows)
    return draft, span, [draft.root] * span.num_logits
