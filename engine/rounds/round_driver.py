"""The router's side of one round: it asks the controller, sends plans to the first rank, and awaits reports.

The *first rank* is the target's rank 0, which vLLM calls the driver worker. A *round* is one engine step: the
proposers draft, and the target verifies. A `Plan` lets the first rank do several rounds without the router,
and those rounds are a *run*. Each round goes one of three ways:

1. The rank has begun it as part of a run. The router only follows, and may revise or halt the run.
2. The rank waits, and the router chooses the trees. That takes a lookup, a grammar, the trees of several
   proposers for one request, a drafter inside the target, or a round in which no worker drafts.
3. The rank waits, and the router starts a run in which the rank chooses the trees.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from engine.contracts import Target
from engine.controller.controller import Controller
from engine.controller.decisions import RoundDecisions
from engine.controller.proposer_handle import HandleOptions, ProposerHandle
from engine.errors import RequestError
from engine.messages import Budget, Masks, Step
from engine.plans import DraftReport, Drafts, NextRound, RoundResult
from engine.requests.masks import masks_for, unmasked_tokens
from engine.requests.request import Request
from engine.requests.thinking_budget import UNLIMITED
from engine.rounds.output_processing import Round
from engine.rounds.plan_tracker import PlanTracker
from engine.rounds.prediction import PREDICTION, PredictionProposer
from engine.rounds.request_tracker import RequestTracker
from engine.rounds.sample_recorder import SampleRecorder
from engine.serving_state import ServingState
from engine.tree import EMPTY, Tree

# This stands in for the budget of a request that was drafted for without one. It has no prices, so the
# tree is verified whole, as at a fixed depth.
_UNPLANNED = Budget(depth=1)


class RoundDriver:
    """Takes a round from the controller's budgets to the target's result. It commits no tokens."""

    def __init__(
        self,
        target: Target,
        controller: Controller,
        requests: RequestTracker,
        samples: SampleRecorder,
        clock: Callable[[], float],
        *,
        while_waiting: Callable[[], None],
        fail_request: Callable[[str, RequestError], None],
    ) -> None:
        """`while_waiting` is called whenever the rank has been given work, so that the two overlap."""
        self._target, self._controller, self._samples, self._clock = target, controller, samples, clock
        self._requests, self._admission = requests, requests.admission
        self._while_waiting, self._fail_request = while_waiting, fail_request
        self.plans = PlanTracker(target)
        self.prediction_handle = ProposerHandle(
            HandleOptions(PREDICTION, PREDICTION, needs_prediction=True), PredictionProposer(requests.by_id)
        )
        # The router may replace these two while a round waits for the rank.
        self.handles: list[ProposerHandle] = []
        self.state = ServingState()

    async def run_round(self, began: float) -> Round:
        current, prefilling = self._begin(began)
        decisions = current.decisions
        if decisions.already_started:
            self._follow_run(current)
        elif self._router_chooses(decisions):
            await self._choose_trees(current, prefilling)
        else:
            self._send_plan(decisions, self._request_changes(), prefilling)
            self._call_lookups(current, late=True)
        outcome = await self._next_report(current)
        assert isinstance(outcome, RoundResult)
        self.plans.note_result(outcome)
        self._receive_drafts(current, outcome.reports)
        for handle, proposal in current.proposals.items():
            if (report := outcome.reports.get(handle.name)) and not handle.runs_in_router:
                self._controller.note_verified_draft(decisions, handle, proposal, report.is_resident)
        current.result, current.rank_continues = outcome.step, outcome.next is not NextRound.WAITS
        current.draft_seconds += outcome.drafting
        # The router did not see a round begin that the first rank started, so it takes the rank's seconds.
        current.seconds = outcome.seconds if decisions.already_started else self._clock() - began
        return current

    def update_availability(self) -> None:
        for handle in self.handles:
            handle.available = handle.runs_in_router or self._target.can_draft(handle.name)

    def _begin(self, began: float) -> tuple[Round, list[Request]]:
        """Returns a round with the controller's budgets, and the requests that are in prefill."""
        plans, requests = self.plans, self._requests
        decoding, is_in_run = list(requests.decoding.values()), plans.next is NextRound.RUNS
        if is_in_run and plans.acknowledged.is_steady and not self._needs_revision():
            # Nothing has changed, so the round reuses the budgets of the running plan.
            decisions = replace(plans.acknowledged.without_trees(), requests=decoding, already_started=True)
            return Round(began, decisions), []
        self.update_availability()
        prefilling = requests.prefilling()
        decisions = self._controller.allotter.allot(
            decoding,
            prefilling,
            [*self.handles, self.prediction_handle] if requests.with_prediction else self.handles,
            already_started=is_in_run,
            may_probe=plans.can_revise_now or not is_in_run,  # A probe needs a plan that can reach the rank.
            expected_batch_size=requests.expected_batch_size(),
        )
        # A run ends before any mask is due, so only a new plan can need masks at once.
        if not is_in_run:
            decisions.needs_router |= _rounds_without_masks(decisions, self._admission.admitted(), {}) == 0
        return Round(began, decisions), prefilling

    def _needs_revision(self) -> bool:
        """Whether the running plan is out of date even if the controller's decisions are the same."""
        return self.plans.is_due_for_refresh or bool(self._admission.dropped)

    def _router_chooses(self, decisions: RoundDecisions) -> bool:
        """Whether the router, and not the first rank, chooses the trees of this round."""
        rank_sends_drafts = self.plans.next is NextRound.DRAFTS
        drafts_inside_target, no_worker_drafts = bool(decisions.draft_depth), not decisions.worker_budgets
        return (
            rank_sends_drafts
            or drafts_inside_target
            or no_worker_drafts
            or self._controller.waits_for_router(decisions)
        )

    def _follow_run(self, current: Round) -> None:
        """Revises or halts the running plan if the controller's decisions, or the requests, have changed."""
        decisions, plans = current.decisions, self.plans
        self._call_lookups(current, late=True)
        if self._must_halt(decisions):
            plans.halt()
        elif plans.can_revise_now and (self._needs_revision() or decisions.differs_from(plans.acknowledged)):
            self._send_plan(decisions, Step(dropped=self._admission.take_dropped()), prefilling=())

    def _must_halt(self, decisions: RoundDecisions) -> bool:
        """Whether the first rank has to wait for a new plan, because no revision can do what is needed."""
        # A request that waits in the target takes a dropped request's place, and its prefill ends the run.
        revision_can_drop = self.plans.allows_revisions and not self._requests.last_result.occupancy.waiting
        return bool(
            self._admission.unsent
            or self.state.is_frozen
            or (self._admission.dropped and not revision_can_drop)
            or (not self.plans.allows_revisions and decisions.differs_from(self.plans.acknowledged))
            or self._samples.wants_states  # A trainer needs a finished request's hidden states.
            or self._controller.waits_for_router(decisions)
        )

    async def _choose_trees(self, current: Round, prefilling: Sequence[Request]) -> None:
        """Collects every proposer's trees, and sends a plan that begins with the nodes that are chosen.

        The rank is drafting already, or must be asked to draft, or has nothing to draft.
        """
        decisions, plans, changes = current.decisions, self.plans, self._request_changes()
        added = [self._requests.by_id[new.id] for new in changes.added]
        constrained = [request for request in (*added, *decisions.requests) if request.constrained]
        must_ask_for_drafts = bool(decisions.worker_budgets) and plans.next is NextRound.WAITS
        # The decisions for later rounds are copied now, because `_receive_drafts` overwrites the budgets.
        if must_ask_for_drafts:
            # This first plan carries the probes and the changes, so the second plan must not repeat them.
            plans.send(
                decisions, changes, self._controller.orders(decisions, self.handles, ()), router_chooses=True
            )
            later_decisions, changes = decisions.for_later_rounds(), Step()
        else:
            later_decisions = decisions.without_trees()
        self._call_lookups(current, late=False)
        if must_ask_for_drafts or plans.next is NextRound.DRAFTS:
            drafts = await self._next_report(current)
            assert isinstance(drafts, Drafts)
            plans.note_drafts()
            self._receive_drafts(current, drafts.reports)
            current.draft_seconds = drafts.seconds
        self._controller.choose(decisions, current.proposals)
        step = self._step_with_trees(decisions, changes, constrained)
        # Masks last one round, so the next round needs the router too.
        later_decisions.needs_router |= bool(step.masks.indices)
        later_decisions.drop_departed(self._admission.sent)
        router_chooses = self._controller.waits_for_router(later_decisions)
        self._send_plan(
            later_decisions, step, prefilling, has_first_trees=True, router_chooses=router_chooses
        )

    def _step_with_trees(self, decisions: RoundDecisions, changes: Step, constrained: list[Request]) -> Step:
        """Requests may have left during the wait for drafts, and may fail here for their grammar."""
        sent, by_id = self._requests.sent, self._requests.by_id
        trees = {request_id: tree for request_id, tree in decisions.trees.items() if sent(request_id)}
        masks = self._masks([request for request in constrained if by_id.get(request.id) is request], trees)
        added = tuple([new for new in changes.added if sent(new.id)])
        dropped = (*changes.dropped, *self._admission.take_dropped())
        return Step(
            added, dropped, trees, masks, draft_depth=decisions.draft_depth, last_states=changes.last_states
        )

    def _masks(self, requests: list[Request], trees: Mapping[str, Tree]) -> Masks:
        """Returns the bitmasks of the allowed tokens, for each request's last token and for its nodes."""
        by_request = {}
        for request in requests:
            try:
                masks = masks_for(request, trees.get(request.id, EMPTY), self._target.info.vocab_size)
            except RequestError as error:
                self._fail_request(request.id, RequestError(error.message, error.status))
                continue
            if masks or request.masked:  # The target keeps a request's masks until it gets an empty list.
                by_request[request.id], request.masked = masks, bool(masks)
        return Masks.of(by_request)

    def _send_plan(
        self,
        decisions: RoundDecisions,
        step: Step,
        prefilling: Sequence[Request],
        has_first_trees: bool = False,
        router_chooses: bool = False,
    ) -> None:
        """With `router_chooses`, the rank sends its next drafts to the router, and waits for their trees."""
        sent_prompts = [request for request in prefilling if self._requests.sent(request.id)]
        orders = self._controller.orders(decisions, self.handles, sent_prompts)
        # The run stops before a request needs a mask, or after one round if requests are still to be sent.
        max_rounds = None
        if not router_chooses:
            max_rounds = _rounds_without_masks(decisions, self._admission.sent.values(), step.trees)
        # Zero means that masks are due now. This step carries them, so one round may run.
        if self._admission.unsent or self.state.is_frozen or max_rounds == 0:
            max_rounds = 1
        self.plans.send(
            decisions,
            step,
            orders,
            max_rounds=max_rounds,
            has_first_trees=has_first_trees,
            router_chooses=router_chooses,
        )

    async def _next_report(self, current: Round) -> Drafts | RoundResult:
        began = self._clock()
        self._while_waiting()
        report = await self._target.result()
        if not current.decisions.already_started:
            current.transport_seconds += max(0.0, self._clock() - began - report.seconds)
        return report

    def _request_changes(self) -> Step:
        """Returns a step with the requests that the target is to add and to drop."""
        is_sampled, epoch = self._samples.records, self.state.cache_epoch
        added = [request.as_new_request(is_sampled(request), epoch) for request in self._admission.take()]
        return Step(tuple(added), self._admission.take_dropped(), last_states=self._samples.wanted_states())

    def _call_lookups(self, current: Round, late: bool) -> None:
        """Calls the proposers in the router. They never yield, so no request can leave meanwhile.

        If the round has begun without them, they are `late`, and only show whether waiting would have paid.
        """
        began, decisions = self._clock(), current.decisions
        for handle, budgets in decisions.budgets.items():
            if handle.runs_in_router:
                current.proposals[handle] = handle.propose(budgets)
        if late:
            self._controller.choose(decisions, current.proposals, late=True)
        else:
            current.lookup_seconds = self._clock() - began

    def _receive_drafts(self, current: Round, reports: Mapping[str, DraftReport]) -> None:
        """Stores the workers' proposals, and replaces this round's budgets with the ones behind them.

        The rank drafted by the last plan that it had, and a guess must be judged with the trust of that plan.
        """
        for handle in self.handles if reports else ():
            if not handle.runs_in_router and (report := reports.get(handle.name)):
                planned = self.plans.acknowledged.budgets.get(handle, {})
                # A resident batch keeps drafting for a request whose budget a revision has removed.
                asked = {
                    request: planned.get(request, _UNPLANNED)
                    for request in map(self._requests.sent, report.asked)
                    if request and (request in planned or request.decoding)
                }
                current.decisions.budgets[handle] = asked
                current.proposals[handle] = handle.receive(asked, report)


def _rounds_without_masks(
    decisions: RoundDecisions, requests: Iterable[Request], first_trees: Mapping[str, Tree]
) -> int | None:
    """Returns how many rounds can run before a request needs masks, or None if none ever does."""
    constrained = [request for request in requests if request.constrained]
    # A masked request needs the router at once, since the target keeps its masks until they are lifted.
    counts = [0 if request.masked else unmasked_tokens(request) for request in constrained]
    if not counts or min(counts) >= UNLIMITED:
        return None
    depths = [budget.depth for budgets in decisions.budgets.values() for budget in budgets.values()]
    # The first trees may have been drafted under an earlier plan, with larger budgets than these.
    depths += [first_trees[request.id].depth for request in constrained if request.id in first_trees]
    return min(counts) // (max(depths, default=0) + 1)  # A round emits at most its depth and a bonus token.
