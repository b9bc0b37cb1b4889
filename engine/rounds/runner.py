"""The first rank's loop. It drafts, verifies and commits round after round, as the router's plan says."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from time import perf_counter

from msgspec import structs

from engine.contracts import ProposerChannel
from engine.controller.pruning import paying_nodes
from engine.messages import Budget, NewRequest, Step, StepResult
from engine.plans import DraftOrder, DraftReport, Drafts, NextRound, Plan, RoundResult
from engine.rounds.draft_session import DraftSession, PlannedRequest
from engine.rounds.resident.rounds import OpenResident, ResidentRounds
from engine.tree import EMPTY, Tree

Reports = Mapping[str, DraftReport]


class RoundRunner:
    """Runs a plan's rounds. The caller alternates between `turn` and reading the router's messages.

    A run of rounds ends when the router has something to decide: after a prefill, a preemption, a failure or
    a proposer's fallback. A request that reaches its end is left out, until the router drops it.
    """

    def __init__(
        self,
        step: Callable[[Step], StepResult],
        open_resident: OpenResident = lambda *_: None,
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        self._step, self._clock, self._resident = step, clock, ResidentRounds(open_resident, clock)
        self.sessions: dict[str, DraftSession] = {}  # by proposer
        self._round_number = 0
        self._clear()

    def _clear(self) -> None:
        self._requests: dict[str, PlannedRequest] = {}
        self._decoding: dict[str, PlannedRequest] = {}  # the prefilled requests that have not ended
        self._added: dict[str, NewRequest] = {}  # These three are for the target's next step.
        self._dropped: list[str] = []
        self._last_states: dict[str, range] = {}
        self._plan, self._rounds_left, self._halted = Plan(0), 0, False
        self._revision: Plan | None = None
        self._chosen: Step | None = None  # the router's trees and masks for the next round
        self._reports: Reports = {}  # the drafts of the current round
        self._is_fresh = False  # True until the plan's orders have been carried out once
        self._prelaunched: Collection[str] = ()  # the requests whose next plain pass has already started
        self._num_waiting = 0  # the requests that wait in the target for a slot or for memory
        self._due = NextRound.WAITS
        self._unsent: RoundResult | None = None

    @property
    def busy(self) -> bool:
        """True if `turn` has work to do."""
        return bool(self._due or self._unsent)

    def connect(self, channels: Mapping[str, ProposerChannel]) -> None:
        """Switches to these proposers. One whose channel is the same keeps its requests."""
        for name, session in list(self.sessions.items()):
            if channels.get(name) is not session.channel:
                self._resident.close()
                self.sessions.pop(name).close()
        self.sessions |= {name: DraftSession(c) for name, c in channels.items() if name not in self.sessions}

    def available(self) -> frozenset[str]:
        """The proposers that can draft now."""
        return frozenset([name for name, session in self.sessions.items() if session.channel.poll()])

    def reset(self) -> None:
        self._resident.close()
        self._release(list(self._requests))
        self._clear()

    def leave_device(self) -> None:
        """Closes a resident batch that the last run has left open."""
        self._resident.close()

    def receive(self, plan: Plan) -> None:
        if not plan.revises:
            self._adopt(plan)
            self._due = (
                NextRound.DRAFTS if plan.router_chooses and not plan.has_first_trees else NextRound.RUNS
            )
        elif self.busy:
            self._revision = plan
        else:  # The run has ended meanwhile, and the router will send a new plan.
            self._update_requests(plan.step)

    def halt(self) -> None:
        """Ends the run. A round that the last result has announced, or whose pass has started, still runs."""
        self._halted = True

    def turn(self) -> Drafts | RoundResult | None:
        """Does the next piece of work. A result is held for one turn, so that it can heed a late `halt`."""
        if self._unsent:
            return self._finish(self._unsent)
        due, self._due = self._due, NextRound.WAITS
        self._adopt_revision()
        began = self._clock()
        if due is NextRound.DRAFTS:
            self._resident.close()
            self._reports = self._draft(began)
            return Drafts(self._reports, self._clock() - began)
        self._unsent = result = self._run_round(began)
        return None if self._may_go_on(result) else self._finish(result)

    def _adopt(self, plan: Plan) -> None:
        self._update_requests(plan.step)
        self._plan, self._rounds_left, self._is_fresh = plan, plan.rounds, True
        self._chosen, self._halted = (
            plan.step if plan.has_first_trees else None,
            self._halted and plan.revises,
        )
        for session in self.sessions.values():
            session.release_too_long(self._requests)

    def _adopt_revision(self) -> None:
        """A plain pass that has been queued keeps its requests."""
        if self._revision and not self._prelaunched:
            revision, self._revision = self._revision, None
            self._adopt(revision)

    def _update_requests(self, step: Step) -> None:
        self._forget([*step.dropped, *[added.id for added in step.added]])
        self._dropped += step.dropped
        self._last_states |= step.last_states
        for added in step.added:
            self._added[added.id] = added
            self._requests[added.id] = PlannedRequest(
                added.id, list(added.tokens), added.prompt_length, added.sampling, added.max_length
            )

    def _forget(self, ids: Sequence[str]) -> None:
        self._release(ids)
        for request_id in ids:
            self._requests.pop(request_id, None)
            self._added.pop(request_id, None)

    def _release(self, ids: Sequence[str]) -> None:
        if not ids:
            return
        self._resident.remove(ids)
        for request_id in ids:
            self._decoding.pop(request_id, None)
        for session in self.sessions.values():
            session.release(ids)

    def _run_round(self, began: float) -> RoundResult:
        chosen, self._chosen, resident = self._chosen, None, self._resident
        self._round_number, self._rounds_left = self._round_number + 1, self._rounds_left - 1
        if self._prelaunched:
            chosen = Step(trees=dict.fromkeys(self._prelaunched, EMPTY))
        if chosen:
            resident.close()
            return self._take_step(began, chosen, {})
        reports: Reports = {}
        if resident.prepare(self._plan, self.sessions, self._decoding, self._prompts()):
            if self._stay_on_device():
                result, reports = resident.run_round(goes_on=self._rounds_left > 0 and not self._halted)
                if result:
                    return self._end_device_round(began, result, reports)
            else:
                trees, reports = resident.draft_trees(looks_ahead=not self._added)
                if trees is not None:
                    self._reports, self._is_fresh = reports, False
                    return self._take_step(began, Step(trees=trees), reports)
        # A drafter that has just failed has reported so, and is not asked again.
        self._reports = reports = reports or self._draft(began)
        return self._take_step(began, Step(trees=self._choose(reports)), reports)

    def _take_step(self, began: float, chosen: Step, reports: Reports) -> RoundResult:
        self._draft_ahead({} if self._resident.is_open else chosen.trees)
        drafted = self._clock()
        result = self._step(self._complete(chosen))
        self._resident.follow(result)
        self._commit(result)
        self._prelaunched = result.verdicts if result.next_started and not result.failed else ()
        return RoundResult(result, self._plan.number, reports, drafted - began, self._clock() - began)

    def _end_device_round(self, began: float, result: StepResult, reports: Reports) -> RoundResult:
        self._reports, self._is_fresh = reports, False
        self._commit(result)
        drafting = max([report.seconds for report in reports.values()])
        seconds = max(self._clock() - began, drafting + result.model_seconds)
        return RoundResult(result, self._plan.number, reports, drafting, seconds)

    def _prompts(self) -> list[PlannedRequest]:
        """The requests in prefill whose prompts this round would give a proposer."""
        once = (
            [i for order in self._plan.orders.values() for i in order.first_round_only]
            if self._is_fresh
            else []
        )
        return [self._requests[i] for i in once if i in self._requests and i not in self._decoding]

    def _stay_on_device(self) -> bool:
        """Returns False if the round has to go through `Rank.step`. If not, it carries out the drops."""
        resident, may_admit = self._resident, self._added or (self._dropped and self._num_waiting)
        if not resident.is_prelaunched and (may_admit or self._last_states):
            resident.leave_device()
            return False
        if (stays := resident.move_to_device()) and self._dropped:
            resident.drop(self._dropped)
            self._dropped = []
        return stays

    def _draft(self, began: float) -> Reports:
        calls, reports = [], {}
        for name, order in self._plan.orders.items():
            if budgets := self._budgets(order):
                if (session := self.sessions.get(name)) and session.channel.poll():
                    calls.append((name, session, session.send(order, budgets), order.deadline))
                else:  # Nobody was asked, so no request is suspected of the failure.
                    reports[name] = DraftReport((), None, 0.0)
        self._is_fresh = False
        for name, session, asked, deadline in calls:
            proposal = session.receive(began + deadline - self._clock())
            reports[name] = DraftReport(asked, proposal, self._clock() - began)
        return reports

    def _budgets(self, order: DraftOrder) -> list[tuple[PlannedRequest, Budget]]:
        """The order's budgets for this round, with no draft that would pass its request's last token."""
        budgets = []
        for request_id, index in order.requests.items():
            budget = order.budgets[index]
            request = (self._decoding if budget.depth else self._requests).get(request_id)
            if not request or (request_id in order.first_round_only and not self._is_fresh):
                continue
            if (room := request.max_length - len(request.tokens) - 1) >= budget.depth:
                budgets.append((request, budget))
            elif room > 0:
                budgets.append((request, replace(budget, depth=room)))
        return budgets

    def _choose(self, reports: Reports) -> dict[str, Tree]:
        trees = dict.fromkeys(self._decoding, EMPTY)
        for name, report in reports.items():
            if not (proposal := report.proposal):  # The failed draft may have begun under an earlier plan.
                continue
            order = self._plan.orders[name]
            for request_id in report.asked:
                budget, tree = order.budgets[order.requests[request_id]], proposal.trees.get(request_id)
                if tree and request_id in trees:
                    trees[request_id] = paying_nodes(tree, budget, order.corrections, self._round_number)
                elif request_id in proposal.behind and budget.depth and budget.is_fixed_depth:
                    del trees[request_id]  # A request with a fixed depth waits for its draft's prefill.
        return trees

    def _draft_ahead(self, trees: Mapping[str, Tree]) -> None:
        for name, order in self._plan.orders.items():
            if order.ahead and (session := self.sessions.get(name)) and session.channel.poll():
                proposal = self._reports[name].proposal if name in self._reports else None
                own = {i: trees[i] for i in proposal.trees if i in trees} if proposal else {}
                session.expect(order, [self._requests[i] for i in order.prompts if i in self._requests], own)

    def _complete(self, chosen: Step) -> Step:
        """Adds what the target has yet to hear to a round's trees."""
        step = structs.replace(
            chosen,
            added=tuple(self._added.values()),
            dropped=tuple(self._dropped),
            last_states=self._last_states,
            prelaunch=self._next_is_plain(chosen.trees),
        )
        self._added, self._dropped, self._last_states = {}, [], {}
        return step

    def _next_is_plain(self, trees: Mapping[str, Tree]) -> bool:
        """Whether the next round should be a plain one for the same requests, as far as can be known now."""
        if self._halted or self._revision or self._plan.router_chooses or self._rounds_left <= 0:
            return False
        orders = self._plan.orders.values()
        return (
            all(
                len(order.requests) == (0 if self._is_fresh else len(order.first_round_only))
                for order in orders
            )
            and len(trees) == len(self._decoding)
            and all(len(each.tokens) + 1 < each.max_length for each in self._decoding.values())
        )

    def _commit(self, result: StepResult) -> None:
        ended = []
        for request_id, verdict in result.verdicts.items():
            request = self._requests[request_id]
            had_ended = request_id not in self._decoding and request_id in self._prelaunched
            if had_ended or request.ends_with(verdict.tokens):
                ended.append(request_id)
            else:
                self._decoding[request_id] = request
            request.tokens += verdict.tokens
        self._num_waiting = result.occupancy.waiting
        self._forget(list(result.failed))
        self._release([*ended, *result.preempted])

    def _may_go_on(self, done: RoundResult) -> bool:
        result = done.step
        if self._halted or result.prefill_rows or result.preempted or result.failed or not result.verdicts:
            return False
        if any(not each.proposal or each.proposal.fallbacks for each in self._reports.values()):
            return False
        return bool(self._decoding) and (self._rounds_left > 0 or self._revision is not None)

    def _finish(self, done: RoundResult) -> RoundResult:
        if self._prelaunched or self._resident.is_prelaunched:
            self._due, self._halted = NextRound.RUNS, not self._may_go_on(done)
        elif not self._may_go_on(done):
            self._adopt_revision()
        elif not self._plan.router_chooses:
            self._due = NextRound.RUNS
        elif any(order.requests for order in self._plan.orders.values()):
            self._due = NextRound.DRAFTS
        self._unsent, self._reports = None, {}
        return structs.replace(done, next=self._due)
