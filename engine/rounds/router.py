"""The router of one replica. It takes requests in, commits the tokens of each round, and delivers outputs."""

import asyncio
import weakref
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

from tokenizers import Tokenizer

from engine.contracts import Target, TrainerChannel
from engine.controller.controller import Controller
from engine.controller.proposer_handle import ProposerHandle
from engine.errors import RequestError, TargetLostError
from engine.grammar.matcher import GrammarCompiler
from engine.logs import logger
from engine.messages import Occupancy
from engine.plans import NextRound
from engine.requests.request import Generation, Output, Request
from engine.rounds import intake
from engine.rounds.admission import ALONE_AFTER_CRASHES
from engine.rounds.description import describe_replica
from engine.rounds.output_pacing import OutputPacer
from engine.rounds.output_processing import Round, process_outputs
from engine.rounds.request_tracker import RequestTracker
from engine.rounds.round_driver import RoundDriver
from engine.rounds.sample_recorder import SampleRecorder
from engine.rounds.stats_recorder import StatsRecorder
from engine.serving_state import ServingState, weights_changed

RoundOutputs = Sequence[tuple[str, Output | RequestError]]  # by request id; an error ends its request


class Router:
    """Owns a replica's requests and their tokens, from `submit` to the last output.

    It plays the part of vLLM's engine core, but the target schedules its own batches and KV cache. A round is
    one engine step, and `round_driver.py` explains how the router and the target share its work.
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
        self.target, self._tokenizer, self._grammars = target, tokenizer, grammars
        self._max_waiting, self._clock = max_waiting, clock
        self.controller, self.recorder, self._pacer = Controller(target.info), StatsRecorder(), OutputPacer()
        self._samples = SampleRecorder(target.info.shared_noise, clock)  # for the trainers of drafts
        self._tracker = RequestTracker(target)
        self.requests, self._admission = self._tracker.by_id, self._tracker.admission
        router = weakref.proxy(self)  # A reference cycle would keep the target and its models in memory.
        self._driver = RoundDriver(
            target,
            self.controller,
            self._tracker,
            self._samples,
            clock,
            while_waiting=lambda: router._flush_outputs(),
            fail_request=lambda request_id, error: router._fail(request_id, error),
        )
        self._driver.handles, self._plans = handles, self._driver.plans
        self.deliver: Callable[[RoundOutputs], None] = lambda outputs: None  # also called for errors
        self._unprocessed: Round | None = None  # the last round, until its outputs are processed
        self._has_work, self._is_in_round = asyncio.Event(), False

    @property
    def handles(self) -> list[ProposerHandle]:
        """One for each configured proposer."""
        return self._driver.handles

    @property
    def state(self) -> ServingState:
        return self._driver.state

    @property
    def occupancy(self) -> Occupancy:
        return self._tracker.occupancy

    @property
    def busy(self) -> bool:
        return bool(self.requests or self._admission.dropped or self._plans.busy)

    @property
    def is_halted(self) -> bool:
        """True if the state forbids rounds, and the target has ended its last one."""
        return self.state.is_frozen and not self._is_in_round and self._plans.next is NextRound.WAITS

    @property
    def capacity(self) -> int:
        """How many requests may run or wait."""
        return self._tracker.max_running() + self._max_waiting

    def has_group(self, group: str | None) -> bool:
        """Whether another choice of the same HTTP request is here. It would be among the latest arrivals."""
        return any(request.group == group for request in reversed(self.requests.values()))

    @property
    def trainers(self) -> Mapping[str, TrainerChannel]:
        """The trainers' channels, by proposer label. The caller closes any channel that it replaces."""
        return self._samples.trainers

    @trainers.setter
    def trainers(self, trainers: Mapping[str, TrainerChannel]) -> None:
        self._samples.trainers = dict(trainers)
        self._update_trainers_busy()

    async def prepare(self, generation: Generation) -> None:
        """Compiles a request's grammar in the background, so that `submit` does not block on it."""
        if self._grammars and generation.sampling.grammar:
            await self._grammars.prepare(generation.sampling.grammar)

    def submit(self, generation: Generation) -> Request:
        generation, info = intake.with_weights(generation, self.state), self.target.info
        max_tokens = intake.max_tokens_of(generation, info)
        handles = [*self.handles, self._driver.prediction_handle] if generation.prediction else self.handles
        if not generation.resumed:  # A stream that has failed over from another replica skips these checks.
            intake.check_method(generation, handles)
            group = generation.group or generation.id
            if not self._admission.has_room(group, self.capacity, generation.priority):
                raise self.refuse_as_busy()
        request = intake.new_request(generation, max_tokens, self._tokenizer, self._grammars, info.vocab_size)
        request.weights_to_report = self.state.weights.with_adapter(request.sampling.adapter)
        depths = [handle.depth_for(request) for handle in handles]
        request.reported_fixed_depth = max([depth for depth in depths if depth != "auto"], default=0)
        self._tracker.add(request)
        self._update_trainers_busy()
        self._plans.halt()  # Only a new plan can add the request to the target.
        self._has_work.set()
        return request

    def refuse_as_busy(self) -> RequestError:
        self.recorder.count("rejected")
        return RequestError(
            f"The server is busy: max_waiting_requests ({self._max_waiting}) is reached.", 429
        )

    def set_state(self, state: ServingState) -> None:
        """Follows the admin routes. The target's weights may change only while the router `is_halted`."""
        before, self._driver.state = self.state, state
        self._samples.fingerprint = state.weights.fingerprint
        has_new_weights = state.weights != before.weights
        # One answer may have tokens from two sets of weights only if the sets share a lineage.
        may_mix_weights = state.weights.lineage == before.weights.lineage
        for request in list(self.requests.values()) if has_new_weights or state.outage else ():
            if state.outage:
                self._fail(request.id, RequestError(state.outage, 503))
            elif not may_mix_weights and len(request.tokens) > request.prompt_length:
                self._fail(request.id, weights_changed())
            else:
                request.weights_to_report = state.weights.with_adapter(request.sampling.adapter)
        # A new `kv_epoch` discards every request's KV. New weights discard only that of unfinished prompts,
        # so that their answers are the new weights' own.
        is_all_kv_stale = state.kv_epoch != before.kv_epoch
        stale = [
            request
            for request in self._admission.sent.values()
            if is_all_kv_stale or (has_new_weights and not request.decoding)
        ]
        self._admission.resend(stale)
        for request in stale:
            self._preempt(request)
        if stale or state.is_frozen:
            self._plans.halt()
        self._update_trainers_busy()
        if self.busy:
            self._has_work.set()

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
            if self._admission.dropped:  # The target holds the request, and must stop spending rows on it.
                self._plans.halt()
        self._pacer.forget(request_id)
        if self._unprocessed:  # The id may be submitted again, and must not get the cancelled request's text.
            self._unprocessed.cancelled.add(request_id)

    def set_handles(self, handles: list[ProposerHandle]) -> None:
        for handle in self.handles:
            if handle not in handles:
                handle.release(list(self.requests))
        self._driver.handles = handles
        self._plans.halt()

    def describe(self) -> dict[str, Any]:
        """The settings in force and the costs learned, for `/stats`."""
        self._driver.update_availability()
        return describe_replica(self.target.info, self.controller.timing, self.handles)

    def wake(self) -> None:
        """Runs a round even when idle, to find out whether the target is still alive."""
        self._has_work.set()

    async def run(self) -> None:
        """The busy loop. It sleeps while there is no work, and outlasts the loss of the target."""
        while True:
            await self._has_work.wait()
            if self.is_halted:
                self._has_work.clear()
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
                self._has_work.clear()

    async def run_round(self) -> None:
        began = self._clock()
        # Sharing the running slots out fairly may take some from a request with many choices.
        for request in self._admission.rebalance(self._tracker.last_result, self.target.info):
            self.recorder.count("preemptions")
            self._preempt(request)
        self._commit(await self._driver.run_round(began))
        if not self.busy or self.state.is_frozen:  # No next round is coming to overlap the outputs with.
            self._flush_outputs()

    def _commit(self, done: Round) -> None:
        """Appends the verdicts' tokens to their requests. Text and statistics wait for `_flush_outputs`."""
        tracker, result = self._tracker, done.result
        tracker.last_result = result
        for request_id, reason in result.failed.items():
            if tracker.sent(request_id):
                self._fail(request_id, RequestError(reason, 500))
        for request_id in result.preempted:
            if request := tracker.sent(request_id):
                self._preempt(request)
        for request_id, verdict in result.verdicts.items():
            if request := tracker.sent(request_id):
                tracker.decoding[request_id] = request
                done.advanced.append((request, verdict, request.commit(verdict)))
                if request.ending:
                    self._remove(request_id)
        self._unprocessed = done

    def _flush_outputs(self) -> None:
        """Delivers the last round's text, and has the controller and the statistics learn from it."""
        done, self._unprocessed = self._unprocessed, None
        if done:
            if outputs := process_outputs(
                done, self.controller, self.recorder, self._pacer, self.handles, self._clock
            ):
                self.deliver(outputs)
            self._samples.record_round(done)

    def _preempt(self, request: Request) -> None:
        """Marks a request as preempted. The target frees its KV cache, and will prefill it again."""
        self._tracker.mark_preempted(request)
        self._release_from_proposers(request.id)

    async def _recover(self) -> None:
        """Waits for a new target. It gets every request again, except one that keeps crashing it."""
        self.deliver(self._pacer.take((), self._clock(), may_hold=False))
        self.recorder.count("target_restarts")
        in_target = list(self._admission.sent.values())
        for request in in_target:
            request.crashes += 1
        if len(in_target) == 1 and in_target[0].crashes > ALONE_AFTER_CRASHES:
            error = RequestError("This request crashed the target each time that it was tried.", 500)
            self._fail(in_target[0].id, error)
        self._tracker.resend_all()
        self._samples.reset()
        self._plans.reset()
        for handle in self.handles:
            if not handle.runs_in_router:  # A worker frees its requests when the first rank disconnects.
                handle.resend()
        await self.target.recover()

    def _fail(self, request_id: str, error: RequestError) -> None:
        self.recorder.count("finished", label="error")
        self._remove(request_id)
        self._flush_outputs()  # The request's earlier text must be delivered before its error.
        held_outputs = self._pacer.take((), self._clock(), may_hold=False)
        self.deliver([*held_outputs, (request_id, error)])

    def _remove(self, request_id: str) -> None:
        self._samples.leave(self._tracker.remove(request_id))
        self._update_trainers_busy()
        self._release_from_proposers(request_id)

    def _update_trainers_busy(self) -> None:
        """A trainer that shares the hardware works while no round runs, as in a pause."""
        self._samples.set_busy(bool(self.requests) and not self.state.is_frozen)

    def _release_from_proposers(self, request_id: str) -> None:
        for handle in (*self.handles, self._driver.prediction_handle):
            handle.release([request_id])
