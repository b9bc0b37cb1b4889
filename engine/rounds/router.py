"""The router of one replica. It plans the rounds that the first rank runs, and commits their tokens."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from time import perf_counter
from typing import Any

from tokenizers import Tokenizer

from engine.contracts import Target, TrainerChannel
from engine.controller.controller import Controller
from engine.controller.proposer_handle import HandleOptions, ProposerHandle
from engine.controller.round_plan import RoundPlan
from engine.errors import RequestError, TargetLostError
from engine.grammar.matcher import GrammarCompiler
from engine.logs import logger
from engine.messages import Budget, Masks, Occupancy, Step, StepResult
from engine.plans import DraftReport, Drafts, NextRound, RoundResult
from engine.requests.masks import masks_for, unmasked_tokens
from engine.requests.request import Generation, Output, Request
from engine.requests.thinking_budget import UNLIMITED
from engine.rounds import intake
from engine.rounds.admission import ALONE_AFTER_CRASHES, FairAdmission
from engine.rounds.description import describe_replica
from engine.rounds.output_pacing import OutputPacer
from engine.rounds.output_processing import Round, process_outputs
from engine.rounds.plan_tracker import PlanTracker
from engine.rounds.prediction import PREDICTION, PredictionProposer
from engine.rounds.sample_recorder import SampleRecorder
from engine.rounds.stats_recorder import StatsRecorder
from engine.serving_state import ServingState, weights_changed
from engine.tree import EMPTY, Tree

_UNPLANNED = Budget(depth=1)

RoundOutputs = Sequence[tuple[str, Output | RequestError]]  # by request id; an error ends its request


class Router:
    """Owns a replica's requests and their tokens, and follows the target round by round.

    It plays the part of vLLM's engine core, but the target schedules its own batches and KV cache, and runs
    the rounds of a plan by itself. The router chooses a round's trees for a lookup or a grammar, or when no
    worker drafts.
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
            PredictionProposer(self.requests),
        )
        self._predicted: set[str] = set()  # the requests that have a prediction
        self.deliver: Callable[[RoundOutputs], None] = lambda outputs: None  # also called for errors
        self._tokenizer, self._max_waiting, self._clock = tokenizer, max_waiting, clock
        self._admission, self._pacer = FairAdmission(), OutputPacer()
        self._training_recorder = SampleRecorder(target.info.shared_noise, clock)
        self._decoding: dict[str, Request] = {}
        self._last = StepResult({})
        self._plans = PlanTracker(target)
        self._unprocessed: Round | None = None  # the last round, until its outputs are processed
        self._work = asyncio.Event()
        self.state, self._is_in_round = ServingState(), False

    @property
    def occupancy(self) -> Occupancy:
        running = min(self._last.occupancy.running, len(self.requests))
        return Occupancy(running, len(self.requests) - running, self._last.occupancy.held_blocks)

    @property
    def busy(self) -> bool:
        return bool(self.requests or self._admission.dropped or self._plans.busy)

    @property
    def is_halted(self) -> bool:
        """True if the state forbids rounds, and the first rank has ended its last one."""
        return self.state.is_frozen and not (self._is_in_round or self._plans.next)

    @property
    def capacity(self) -> int:
        """How many requests may run or wait."""
        return self._running_slots() + self._max_waiting

    def has_group(self, group: str | None) -> bool:
        return any(request.group == group for request in reversed(self.requests.values()))

    @property
    def trainers(self) -> Mapping[str, TrainerChannel]:
        """The trainers' channels, by proposer label. The caller closes any channel that it replaces."""
        return self._training_recorder.trainers

    @trainers.setter
    def trainers(self, trainers: Mapping[str, TrainerChannel]) -> None:
        self._training_recorder.trainers = dict(trainers)
        self._tell_trainers()

    async def prepare(self, generation: Generation) -> None:
        """Compiles a request's grammar in the background, so that `submit` does not block on it."""
        if self._grammars and generation.sampling.grammar:
            await self._grammars.prepare(generation.sampling.grammar)

    def submit(self, generation: Generation) -> Request:
        generation, info = intake.with_weights(generation, self.state), self.target.info
        max_tokens = intake.max_tokens_of(generation, info)
        handles = [*self.handles, self._predictions] if generation.prediction else self.handles
        if not generation.resumed:  # A stream that has failed over from another replica skips these checks.
            intake.check_method(generation, handles)
            if not self._admission.has_room(
                generation.group or generation.id, self.capacity, generation.priority
            ):
                raise self.refuse_as_busy()
        request = intake.new_request(generation, max_tokens, self._tokenizer, self._grammars, info.vocab_size)
        request.unsent_weights = self.state.weights.with_adapter(request.sampling.adapter)
        request.fixed_depth = max(
            (d for handle in handles if (d := handle.depth_for(request)) != "auto"), default=0
        )
        assert request.id not in self.requests
        self.requests[request.id] = request
        self._admission.add(request)
        self._tell_trainers()
        if request.prediction:
            self._predicted.add(request.id)
        self._plans.halt()
        self._work.set()
        return request

    def refuse_as_busy(self) -> RequestError:
        self.recorder.count("rejected")
        return RequestError(
            f"The server is busy: max_waiting_requests ({self._max_waiting}) is reached.", 429
        )

    def set_state(self, state: ServingState) -> None:
        """Follows the admin routes. The target's weights may change only while the router `is_halted`."""
        before, self.state = self.state, state
        self._training_recorder.fingerprint = state.weights.fingerprint
        is_updated = state.weights != before.weights
        for request in list(self.requests.values()) if is_updated or state.outage else ():
            if state.outage:
                self._fail(request.id, RequestError(state.outage, 503))
            elif (
                state.weights.lineage != before.weights.lineage
                and len(request.tokens) > request.prompt_length
            ):
                self._fail(request.id, weights_changed())
            else:
                request.unsent_weights = state.weights.with_adapter(request.sampling.adapter)
        # A prompt that the old weights have begun starts again, so that its answer is the new weights' own.
        is_kv_stale, sent = state.kv_epoch != before.kv_epoch, self._admission.sent.values()
        stale = [request for request in sent if is_kv_stale or (is_updated and not request.decoding)]
        self._admission.resend(stale)
        for request in stale:
            self._preempt(request)
        if stale or state.is_frozen:
            self._plans.halt()
        self._tell_trainers()
        if self.busy:
            self._work.set()

    def abort_all(self) -> None:
        """Ends every request with the tokens that it has. The router must be halted."""
        for request in list(self.requests.values()):
            self.recorder.count("finished", label="abort")
            request.abort()
            self._remove(request.id)
            self.deliver(self._pacer.take([request], self._clock(), may_hold=False))

    def cancel(self, request_id: str) -> None:
        if request_id in self.requests:
            self.recorder.count("finished", label="abort")
            self._remove(request_id)
            if self._admission.dropped:
                self._plans.halt()
        self._pacer.forget(request_id)
        if self._unprocessed:  # The id may be submitted again, and must not get the cancelled request's text.
            self._unprocessed.cancelled.add(request_id)

    def set_handles(self, handles: list[ProposerHandle]) -> None:
        for handle in self.handles:
            if handle not in handles:
                handle.release(list(self.requests))
        self.handles = handles
        self._plans.halt()

    def describe(self) -> dict[str, Any]:
        """The settings in force and the costs learned, for `/stats`."""
        self._update_availability()
        return describe_replica(self.target.info, self.controller, self.handles)

    def wake(self) -> None:
        """Runs a round even when idle, to find out whether the target is still alive."""
        self._work.set()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            if self.is_halted:
                self._work.clear()
                continue
            self._is_in_round = True
            try:
                await self.run_round()
                self._is_in_round = False
            except TargetLostError as error:
                logger.warning("The target was lost, and its requests will resume: %s", error)
                self._is_in_round = False
                await self._recover()
            if not self.busy:
                self._work.clear()

    async def run_round(self) -> None:
        current, prefilling = self._begin()
        if current.plan.already_started:
            self._revise_run(current)
        elif self._router_chooses(current.plan):
            await self._choose_trees(current, prefilling)
        else:
            self._start_run(current, prefilling)
        outcome = await self._wait(current)
        assert isinstance(outcome, RoundResult)
        self._plans.follow(outcome)
        self._receive_drafts(current, outcome.reports)
        for handle, proposal in current.proposals.items():
            if (report := outcome.reports.get(handle.name)) and not handle.local:
                self.controller.note_verified_draft(current.plan, handle, proposal, report.is_resident)
        current.drafting, current.rank_continues = current.drafting + outcome.drafting, bool(outcome.next)
        # The router did not see a round begin that the first rank started, so it takes the rank's seconds.
        current.whole = outcome.seconds if current.plan.already_started else self._clock() - current.began
        self._commit(current, outcome.step)
        if not self.busy or self.state.is_frozen:
            self._flush_outputs()

    def _begin(self) -> tuple[Round, list[Request]]:
        """Returns a round with the controller's budgets, and the requests that are in prefill."""
        began, plans = self._clock(), self._plans
        # Sharing the running slots out fairly may take some from a request with many choices.
        for request in self._admission.share(self._last, self.target.info):
            self.recorder.count("preemptions")
            self._preempt(request)
        decoding, started = list(self._decoding.values()), plans.next is NextRound.RUNS
        prefilling = self._prefilling() if len(decoding) < len(self.requests) else []
        if started and plans.in_force.is_steady and not (plans.is_stale or self._admission.dropped):
            # Nothing has changed, so the round reuses the budgets of the running plan.
            plan = replace(plans.in_force.copy_budgets(), requests=decoding, already_started=True)
            return Round(began, plan), []
        self._update_availability()
        handles = [*self.handles, self._predictions] if self._predicted else self.handles
        may_probe = plans.may_revise or not started  # A probe needs a plan that can reach the first rank.
        plan = self.controller.allotter.allot(
            decoding, prefilling, handles, started, may_probe, self._expected_batch()
        )
        # A running plan ends before any mask is due, so only a new plan can need masks at once.
        plan.needs_router |= not started and _unmasked_rounds(plan, self._admission) == 0
        return Round(began, plan), prefilling

    def _router_chooses(self, plan: RoundPlan) -> bool:
        """Whether the router, and not the first rank, chooses the trees of this round."""
        rank_sends_drafts = self._plans.next is NextRound.DRAFTS
        drafts_inside_target, no_worker_drafts = bool(plan.draft_depth), not plan.worker_budgets
        return (
            rank_sends_drafts
            or drafts_inside_target
            or no_worker_drafts
            or self.controller.waits_for_router(plan)
        )

    def _start_run(self, current: Round, prefilling: Sequence[Request]) -> None:
        """Sends a plan in which the first rank chooses every round's trees."""
        self._send(current.plan, self._changes(), prefilling)
        self._look_up(current, late=True)

    def _revise_run(self, current: Round) -> None:
        """Revises or halts the running plan if the controller, or the requests, have changed since."""
        plan, plans, admission = current.plan, self._plans, self._admission
        self._look_up(current, late=True)
        if self._must_halt(plan):
            plans.halt()
        elif plans.may_revise and (admission.dropped or plans.is_stale or plan.differs_from(plans.in_force)):
            dropped, admission.dropped = tuple(admission.dropped), []
            self._send(plan, Step(dropped=dropped), ())

    def _must_halt(self, plan: RoundPlan) -> bool:
        """Whether the first rank has to wait for a new plan, since a revision cannot add requests."""
        # A request that waits in the target takes a dropped request's place, and its prefill ends the run.
        drops = self._admission.dropped and (self._last.occupancy.waiting or not self._plans.is_revisable)
        return bool(
            self._admission.unsent
            or self.state.is_frozen
            or drops
            or self._training_recorder.wants_states  # A trainer needs a finished request's hidden states.
            or self.controller.waits_for_router(plan)
        )

    async def _choose_trees(self, current: Round, prefilling: Sequence[Request]) -> None:
        """Collects the drafts and the lookups' trees, and sends a plan that begins with the chosen trees."""
        plan, plans, step = current.plan, self._plans, self._changes()
        constrained = self._constrained(plan, step)
        must_request_drafts = bool(plan.worker_budgets) and plans.next is NextRound.WAITS
        # A request for drafts carries the probes and the added and dropped requests, which are sent once.
        following_rounds = plan.copy_budgets(with_once=not must_request_drafts)
        if must_request_drafts:
            plans.send(plan, step, self.controller.orders(plan, self.handles, ()), consults=True)
            step = Step()
        self._look_up(current, late=False)
        if must_request_drafts or plans.next is NextRound.DRAFTS:
            drafts = await self._wait(current)
            assert isinstance(drafts, Drafts)
            plans.follow(None)
            self._receive_drafts(current, drafts.reports)
            current.drafting = drafts.seconds
        self.controller.choose(plan, current.proposals)
        trees = {i: tree for i, tree in plan.trees.items() if self._sent_request(i)}
        masks = self._masks([r for r in constrained if self.requests.get(r.id) is r], trees)
        # A request may have left during the wait, or have failed for its grammar.
        dropped, self._admission.dropped = (*step.dropped, *self._admission.dropped), []
        added = tuple([each for each in step.added if self._sent_request(each.id)])
        step = Step(added, dropped, trees, masks, draft_depth=plan.draft_depth, last_states=step.last_states)
        # Masks last one round, so the next needs the router too.
        following_rounds.needs_router |= bool(masks.indices)
        following_rounds.keep(self._sent_request)
        self._send(
            following_rounds,
            step,
            prefilling,
            chosen=True,
            consults=self.controller.waits_for_router(following_rounds),
        )

    def _send(
        self,
        plan: RoundPlan,
        step: Step,
        prefilling: Sequence[Request],
        chosen: bool = False,
        consults: bool = False,
    ) -> None:
        """`chosen` means that `step` has the first trees, and `consults` that the rank waits for the next."""
        orders = self.controller.orders(
            plan, self.handles, [r for r in prefilling if self._sent_request(r.id)]
        )
        # The run stops before a request needs a mask, or after one round if requests are still to be sent.
        most_rounds = None if consults else _unmasked_rounds(plan, self._admission.sent.values())
        # Zero means that masks are due now. This step carries them, so one round may run.
        if self._admission.unsent or self.state.is_frozen or most_rounds == 0:
            most_rounds = 1
        self._plans.send(plan, step, orders, most_rounds=most_rounds, chosen=chosen, consults=consults)

    async def _wait(self, current: Round) -> Drafts | RoundResult:
        """Waits for the first rank's next report, and meanwhile processes the last round's outputs."""
        began = self._clock()
        self._flush_outputs()
        report = await self.target.result()
        if not current.plan.already_started:
            current.travel += max(0.0, self._clock() - began - report.seconds)
        return report

    def _changes(self) -> Step:
        """Returns the requests that the target is to add and to drop."""
        records, epoch = self._training_recorder.records, self.state.cache_epoch
        added = tuple([request.as_new_request(records(request), epoch) for request in self._admission.take()])
        dropped, self._admission.dropped = tuple(self._admission.dropped), []
        return Step(added, dropped, last_states=self._training_recorder.wanted_states())

    def _constrained(self, plan: RoundPlan, step: Step) -> list[Request]:
        requests = (*[self.requests[added.id] for added in step.added], *plan.requests)
        return [request for request in requests if request.constrained]

    def _look_up(self, current: Round, late: bool) -> None:
        """Calls the proposers in the router. They never yield, so no request can leave meanwhile.

        If the round has begun without them, they are `late`, and only show whether waiting would have paid.
        """
        began, plan = self._clock(), current.plan
        for handle, budgets in plan.budgets.items():
            if handle.local:
                current.proposals[handle] = handle.propose(budgets)
        if late:
            self.controller.choose(plan, current.proposals, late=True)
        else:
            current.looking_up = self._clock() - began

    def _receive_drafts(self, current: Round, reports: Mapping[str, DraftReport]) -> None:
        """Takes in the drafts, which were made under the plan in force, and not under this round's own."""
        for handle in self.handles if reports else ():
            if not handle.local and (report := reports.get(handle.name)):
                budgets = self._plans.in_force.budgets.get(handle, {})
                requests = [self._sent_request(request_id) for request_id in report.asked]
                # A resident batch goes on drafting for a request that the plan has given up.
                asked = {
                    r: budgets.get(r, _UNPLANNED) for r in requests if r and (r in budgets or r.decoding)
                }
                current.plan.budgets[handle] = asked
                current.proposals[handle] = handle.receive(asked, report)

    def _update_availability(self) -> None:
        for handle in self.handles:
            handle.available = bool(handle.local) or self.target.can_draft(handle.name)

    def _commit(self, current: Round, result: StepResult) -> None:
        """Appends the verdicts' tokens to their requests. Text and statistics wait for `_flush_outputs`."""
        self._last = result
        for request_id, reason in result.failed.items():
            if self._sent_request(request_id):
                self._fail(request_id, RequestError(reason, 500))
        for request_id in result.preempted:
            if request := self._sent_request(request_id):
                self._preempt(request)
        for request_id, verdict in result.verdicts.items():
            if request := self._sent_request(request_id):
                self._decoding[request_id] = request
                current.advanced.append((request, verdict, request.commit(verdict)))
                if request.ending:
                    self._remove(request_id)
        current.result, self._unprocessed = result, current

    def _flush_outputs(self) -> None:
        done, self._unprocessed = self._unprocessed, None
        if done:
            if outputs := process_outputs(
                done, self.controller, self.recorder, self._pacer, self.handles, self._clock
            ):
                self.deliver(outputs)
            self._training_recorder.record_round(done)

    def _masks(self, requests: list[Request], trees: Mapping[str, Tree]) -> Masks:
        masks = {}
        for request in requests:
            try:
                own = masks_for(request, trees.get(request.id, EMPTY), self.target.info.vocab_size)
            except RequestError as error:
                self._fail(request.id, RequestError(error.message, error.status))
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

    def _expected_batch(self) -> int:
        """Estimates the batch once the queued prompts are prefilled, as far as the KV cache has room."""
        occupancy, info = self._last.occupancy, self.target.info
        room = (
            occupancy.running * info.total_blocks // occupancy.held_blocks
            if occupancy.held_blocks
            else info.max_running
        )
        return min(len(self.requests), info.max_running, room)

    def _sent_request(self, request_id: str) -> Request | None:
        return self._admission.sent.get(request_id)

    def _preempt(self, request: Request) -> None:
        """Marks a request as preempted. The target frees its KV cache, and will prefill it again."""
        request.decoding = False
        self._decoding.pop(request.id, None)
        self._release([request.id])

    async def _recover(self) -> None:
        self.deliver(self._pacer.take((), self._clock(), may_hold=False))
        held = list(self._admission.sent.values())
        self.recorder.count("target_restarts")
        for request in held:
            request.decoding = False
            request.crashes += 1
        if len(held) == 1 and held[0].crashes > ALONE_AFTER_CRASHES:
            self._fail(
                held[0].id, RequestError("This request crashed the target each time that it was tried.", 500)
            )
        self._admission.reset()
        self._training_recorder.reset()
        self._decoding, self._last = {}, StepResult({})
        self._plans.reset()
        for handle in self.handles:
            if not handle.local:
                handle.resend()
        await self.target.recover()

    def _fail(self, request_id: str, error: RequestError) -> None:
        self.recorder.count("finished", label="error")
        self._remove(request_id)
        self._flush_outputs()  # The request's earlier text must be delivered before its error.
        held = self._pacer.take((), self._clock(), may_hold=False)
        self.deliver([*held, (request_id, error)])

    def _remove(self, request_id: str) -> None:
        request = self.requests.pop(request_id)
        self._admission.remove(request)
        self._training_recorder.leave(request)
        self._tell_trainers()
        self._decoding.pop(request_id, None)
        self._predicted.discard(request_id)
        self._release([request_id])

    def _tell_trainers(self) -> None:
        """A trainer that shares the hardware works while no round runs, as in a pause."""
        self._training_recorder.set_busy(bool(self.requests) and not self.state.is_frozen)

    def _release(self, ids: list[str]) -> None:
        for handle in (*self.handles, self._predictions):
            handle.release(ids)


def _unmasked_rounds(plan: RoundPlan, requests: Iterable[Request]) -> int | None:
    """Returns how many rounds can run before a request needs masks, or None if none ever does."""
    # The target keeps a request's last masks until the router lifts them.
    if not (free := [0 if each.masked else unmasked_tokens(each) for each in requests if each.constrained]):
        return None
    deepest = max([budget.depth for own in plan.budgets.values() for budget in own.values()], default=0)
    return min(free) // (deepest + 1) if min(free) < UNLIMITED else None
