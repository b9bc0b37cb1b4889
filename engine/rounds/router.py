"""The engine loop of one replica. Each round proposes draft trees, verifies them and commits the tokens."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from time import perf_counter
from typing import Any

from tokenizers import Tokenizer

from engine.contracts import Target, TrainerChannel
from engine.controller.controller import Controller, RoundPlan
from engine.controller.proposer_handle import HandleOptions, LocalChannel, ProposerHandle
from engine.errors import TOO_LONG, RequestError, TargetLostError
from engine.grammar.matcher import GrammarCompiler, GrammarMatcher
from engine.logs import logger
from engine.messages import Masks, Occupancy, Proposal, Step, StepResult
from engine.requests.masks import masks_for, unmasked_tokens
from engine.requests.request import Generation, Output, Request
from engine.requests.token_filter import TokenFilter
from engine.rounds.admission import ALONE_AFTER_CRASHES, FairAdmission
from engine.rounds.output_processing import Round, process_outputs
from engine.rounds.prediction import PREDICTION, PredictionProposer
from engine.rounds.sample_recorder import SampleRecorder
from engine.rounds.stats_recorder import StatsRecorder
from engine.tree import EMPTY, Tree

_DESCRIBED_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 64, 128, 256, 512)
_MAX_MULTI_STEP = 64  # passes; this bounds how far the target can get ahead of the router
_SLOW_DRAFT_SECONDS = 0.01  # If a draft should take longer, the last round's text is sent first.

RoundOutputs = Sequence[tuple[str, Output | RequestError]]  # by request id; an error ends its request


class Router:
    """Owns a replica's requests and their tokens, and drives the proposers and the target round by round.

    It plays the part of vLLM's engine core, but the target schedules its own batches and KV cache.
    """

    def __init__(
        self,
        target: Target,
        handles: list[ProposerHandle],
        tokenizer: Tokenizer,
        max_waiting: int = 1024,
        clock: Callable[[], float] = perf_counter,
        grammars: GrammarCompiler | None = None,
    ) -> None:
        self.target, self.handles, self._grammars = target, handles, grammars
        self.controller, self.recorder = Controller(target.info), StatsRecorder()
        self.requests: dict[str, Request] = {}
        self._predictions = ProposerHandle(
            HandleOptions(PREDICTION, PREDICTION, needs_prediction=True),
            LocalChannel(PredictionProposer(self.requests)),
        )
        self._predicted: set[str] = set()  # the requests that have a prediction
        self.deliver: Callable[[RoundOutputs], None] = lambda outputs: None  # also called for errors
        self._tokenizer, self._max_waiting, self._clock = tokenizer, max_waiting, clock
        self._admission = FairAdmission()
        self._sample_recorder = SampleRecorder(target.info.shared_noise, clock)
        self._decoding: dict[str, Request] = {}
        self._last = StepResult({})
        self._next_started = False  # True if the target has started the next pass of a multi-step run
        self._in_multi_step = False  # True while the target may run further steps without the router
        self._unprocessed: Round | None = None  # the last round, until its outputs are processed
        self._work = asyncio.Event()

    @property
    def occupancy(self) -> Occupancy:
        running = min(self._last.occupancy.running, len(self.requests))
        return Occupancy(running, len(self.requests) - running, self._last.occupancy.held_blocks)

    @property
    def busy(self) -> bool:
        return bool(self.requests or self._admission.dropped or self._next_started)

    @property
    def trainers(self) -> Mapping[str, TrainerChannel]:
        """The trainers' channels, by proposer label. The caller closes any channel that it replaces."""
        return self._sample_recorder.trainers

    @trainers.setter
    def trainers(self, trainers: Mapping[str, TrainerChannel]) -> None:
        self._sample_recorder.trainers = dict(trainers)
        self._sample_recorder.set_busy(bool(self.requests))

    async def prepare(self, generation: Generation) -> None:
        """Compiles a request's grammar in the background, so that `submit` does not block on it."""
        if self._grammars and generation.sampling.grammar:
            await self._grammars.prepare(generation.sampling.grammar)

    def submit(self, generation: Generation) -> Request:
        max_tokens = self._max_tokens(generation)
        method = generation.speculation.method
        handles = [*self.handles, self._predictions] if generation.prediction else self.handles
        known = {name for handle in handles for name in (handle.options.method, handle.name)}
        if method is not None and method not in known and not generation.resumed:
            choices = ", ".join(sorted(known)) or "none"
            raise RequestError(
                f"No proposer {method!r} is configured (configured: {choices}).", param="speculation.method"
            )
        capacity = self._running_slots() + self._max_waiting
        if not (generation.resumed or self._admission.has_room(generation.group or generation.id, capacity)):
            self.recorder.count("rejected")
            raise RequestError(
                f"The server is busy: max_waiting_requests ({self._max_waiting}) is reached.", 429
            )
        constraints = self._matcher(generation), self._token_filter(generation)
        request = Request(generation, max_tokens, self._tokenizer, *constraints)
        request.fixed_depth = max(
            (d for handle in handles if (d := handle.depth_for(request)) != "auto"), default=0
        )
        assert request.id not in self.requests
        self.requests[request.id] = request
        self._admission.add(request)
        self._sample_recorder.set_busy(True)
        if request.prediction:
            self._predicted.add(request.id)
        self._halt()
        self._work.set()
        return request

    def cancel(self, request_id: str) -> None:
        if request_id in self.requests:
            self.recorder.count("finished", label="abort")
            self._remove(request_id)
        if self._unprocessed:  # The id may be submitted again, and must not get the cancelled request's text.
            self._unprocessed.cancelled.add(request_id)

    def set_handles(self, handles: list[ProposerHandle]) -> None:
        for handle in self.handles:
            if handle not in handles:
                handle.release(list(self.requests))
        self.handles = handles

    def describe(self) -> dict[str, Any]:
        """The settings in force and the costs learned, for `/stats`."""
        rows = [n for n in _DESCRIBED_ROWS if n <= self.target.info.max_rows]
        timing = self.controller.timing
        return {
            "max_model_len": self.target.info.max_model_len,
            "max_num_seqs": self.target.info.max_running,
            "pass_seconds": {str(n): timing.costs(n) for n in rows},
            "overhead_seconds": timing.overhead,
            "proposers": [
                {
                    "name": handle.name,
                    "method": handle.options.method,
                    "num_speculative_tokens": handle.options.depth,
                    "share": handle.options.share[1] - handle.options.share[0],
                    "draft_ahead": handle.options.ahead,
                    "one_pass": handle.info.one_pass,
                    "inside_target": handle.info.inside_target,
                    "available": handle.channel.available,
                    "pass_seconds": {str(n): handle.costs(n) for n in rows} if handle.runs_model else None,
                }
                for handle in self.handles
            ],
        }

    def wake(self) -> None:
        """Runs a round even when idle, to find out whether the target is still alive."""
        self._work.set()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            try:
                await self.run_round()
            except TargetLostError as error:
                logger.warning("The target was lost, and its requests will resume: %s", error)
                await self._recover()
            if not self.busy:
                self._work.clear()

    async def run_round(self) -> None:
        current = self._begin()
        await self._propose(current)
        self.controller.choose(current.plan, current.proposals)
        self._commit(current, await self._verify(current))
        if not self.busy:
            self._flush_outputs()

    def _begin(self) -> Round:
        began = self._clock()
        for request in self._admission.share(self._last, self.target.info):
            self.recorder.count("preemptions")
            self._preempt(request)
        if self._admission.unsent or self._admission.dropped:
            self._halt()
        decoding = list(self._decoding.values())
        prefilling = self._prefilling() if len(decoding) < len(self.requests) else []
        handles = [*self.handles, self._predictions] if self._predicted else self.handles
        return Round(began, self.controller.allot(decoding, prefilling, handles, self._next_started))

    async def _propose(self, current: Round) -> None:
        """Calls the draft models first, so that the lookup proposers run while the models work."""
        began, budgets = self._clock(), current.plan.budgets
        calls = {handle: handle.propose(own) for handle, own in budgets.items() if handle.runs_model}
        # A lookup never yields to the event loop, so no request can leave between planning and this call.
        for handle in [handle for handle in budgets if handle not in calls]:
            current.proposals[handle] = await handle.propose(budgets[handle])
        if any(handle.expected_seconds > _SLOW_DRAFT_SECONDS for handle in calls):
            self._flush_outputs()
        for handle, call in calls.items():
            current.proposals[handle] = await call
            handle.time_call(self._clock() - began, current.proposals[handle])
        current.drafting = self._clock() - began

    async def _verify(self, current: Round) -> StepResult:
        """Runs this round's forward pass, and processes the last round's outputs while waiting for it."""
        if current.plan.already_started:
            began = self._clock()
            if current.plan.drafts_next:
                self._halt()
        else:
            step, began = self._step(current.plan), self._clock()
            self._in_multi_step = step.multi_step > 0
            self.target.send(step)
            self._draft_ahead(current.proposals, step.trees)
        self._flush_outputs()
        result = await self.target.result()
        current.verifying = self._clock() - began
        return result

    def _step(self, plan: RoundPlan) -> Step:
        requests = self.requests
        trees = {i: tree for i, tree in plan.trees.items() if self._on_target(i)}
        added = self._admission.take()
        constrained = [r for r in (*added, *plan.requests) if r.constrained and requests.get(r.id) is r]
        masks = self._masks(constrained, trees)
        new = tuple([r.as_new_request(self._sample_recorder.records(r)) for r in added if r.id in requests])
        dropped, self._admission.dropped = tuple(self._admission.dropped), []
        states = self._sample_recorder.wanted_states()
        # These rule out multi-step: a mask holds for one pass, and a failed request still has its tree.
        single_step = masks.indices or any(r.id not in requests for r in constrained)
        if plan.drafts_next or single_step or not trees or self._admission.unsent:
            return Step(new, dropped, trees, masks, draft_depth=plan.draft_depth, last_states=states)
        room = min([requests[i].remaining - len(tree.tokens) for i, tree in trees.items()])
        room = min([room, *(unmasked_tokens(r) - len(trees[r.id]) for r in constrained if r.id in trees)])
        stops = frozenset[int]().union(*{requests[i].sampling.stop_token_ids for i in trees})
        multi_step = max(0, min(_MAX_MULTI_STEP, room - 1))
        return Step(new, dropped, trees, masks, multi_step, stops, plan.draft_depth, states)

    def _draft_ahead(self, proposals: Mapping[ProposerHandle, Proposal], trees: Mapping[str, Tree]) -> None:
        for handle in self.handles:
            if handle.options.ahead:
                asked = proposals[handle].trees if handle in proposals else {}
                prefilling = [request for request in self._prefilling() if handle.depth_for(request)]
                handle.expect(prefilling, {i: trees[i] for i in asked if i in trees})

    def _commit(self, current: Round, result: StepResult) -> None:
        """Appends the verdicts' tokens to their requests. Text and statistics wait for `_flush_outputs`."""
        self._last, self._next_started = result, result.next_started
        self._in_multi_step &= result.next_started
        for request_id, reason in result.failed.items():
            if self._on_target(request_id):
                self._fail(request_id, reason)
        for request_id in result.preempted:
            if request := self._on_target(request_id):
                self._preempt(request)
        for request_id, verdict in result.verdicts.items():
            if request := self._on_target(request_id):
                self._decoding[request_id] = request
                current.advanced.append((request, verdict, request.commit(verdict)))
                if request.ending:
                    self._remove(request_id)
        current.result, current.whole, self._unprocessed = result, self._clock() - current.began, current

    def _flush_outputs(self) -> None:
        done, self._unprocessed = self._unprocessed, None
        if done:
            if outputs := process_outputs(done, self.controller, self.recorder, self.handles, self._clock):
                self.deliver(outputs)
            self._sample_recorder.record_round(done)

    def _halt(self) -> None:
        if self._in_multi_step:
            self._in_multi_step = False
            self.target.halt()

    def _matcher(self, generation: Generation) -> GrammarMatcher | None:
        grammar = generation.sampling.grammar
        assert self._grammars or not grammar
        return self._grammars.matcher(grammar) if self._grammars and grammar else None

    def _token_filter(self, generation: Generation) -> TokenFilter | None:
        if not (generation.allowed_token_ids or generation.bad_words):
            return None
        return TokenFilter(generation.allowed_token_ids, generation.bad_words, self.target.info.vocab_size)

    def _masks(self, requests: list[Request], trees: Mapping[str, Tree]) -> Masks:
        masks = {}
        for request in requests:
            try:
                own = masks_for(request, trees.get(request.id, EMPTY), self.target.info.vocab_size)
            except RequestError as error:
                self._fail(request.id, error.message, error.status)
                continue
            if own or request.masked:  # The target keeps a request's masks until it gets an empty list.
                masks[request.id], request.masked = own, bool(own)
        return Masks.of(masks)

    def _prefilling(self) -> list[Request]:
        """Returns the requests that the target is prefilling, or will prefill next."""
        return [r for r in islice(self._admission, self._running_slots()) if not r.decoding]

    def _running_slots(self) -> int:
        """Estimates how many requests can run at once. It is `max_num_seqs` unless the target has a queue."""
        occupancy = self._last.occupancy
        return max(1, occupancy.running if occupancy.waiting else self.target.info.max_running)

    def _on_target(self, request_id: str) -> Request | None:
        return self._admission.sent.get(request_id)

    def _preempt(self, request: Request) -> None:
        """Marks a request as preempted. The target frees its KV cache, and will prefill it again."""
        request.decoding = False
        self._decoding.pop(request.id, None)
        self._release([request.id])

    async def _recover(self) -> None:
        held = list(self._admission.sent.values())
        self.recorder.count("target_restarts")
        for request in held:
            request.decoding = False
            request.crashes += 1
        if len(held) == 1 and held[0].crashes > ALONE_AFTER_CRASHES:
            self._fail(held[0].id, "This request crashed the target each time that it was tried.")
        self._admission.reset()
        self._sample_recorder.reset()
        self._decoding, self._last = {}, StepResult({})
        self._next_started = self._in_multi_step = False
        await self.target.recover()

    def _max_tokens(self, generation: Generation) -> int:
        limit, prompt = self.target.info.max_model_len, len(generation.prompt)
        if prompt + (generation.max_tokens or 1) > limit:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens (max_model_len), but the "
                f"request has {prompt} in the prompt and asks for {generation.max_tokens or 1} more.",
                param="max_tokens" if prompt < limit else "prompt",
                code=TOO_LONG,
            )
        return generation.max_tokens or limit - prompt

    def _fail(self, request_id: str, reason: str, status: int = 500) -> None:
        self.recorder.count("finished", label="error")
        self._remove(request_id)
        self._flush_outputs()  # The request's earlier text must be delivered before its error.
        self.deliver([(request_id, RequestError(reason, status))])

    def _remove(self, request_id: str) -> None:
        request = self.requests.pop(request_id)
        self._admission.remove(request)
        self._sample_recorder.leave(request)
        self._sample_recorder.set_busy(bool(self.requests))
        self._decoding.pop(request_id, None)
        self._predicted.discard(request_id)
        if self._admission.dropped:
            self._halt()
        self._release([request_id])

    def _release(self, ids: list[str]) -> None:
        for handle in (*self.handles, self._predictions):
            handle.release(ids)
