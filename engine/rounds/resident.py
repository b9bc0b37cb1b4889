"""Runs a plan's rounds with their state on the device, whenever one shape of tree suits the whole batch.

The host then handles a round as a few arrays, and keeps its books while the device works. Any round that
does not qualify goes through `Rank.step`, with a tree of its own for each request.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from msgspec import structs

from engine.contracts import ResidentRun
from engine.errors import DraftLostError
from engine.messages import Budget, Proposal, StepResult
from engine.plans import DraftOrder, DraftReport, Plan
from engine.rounds.draft_session import DraftSession, PlannedRequest
from engine.tree import Tree
from engine.tree_shape import MOST_NODES, TreeShape, best_shape

# Takes request ids, the shape, and each request's greatest depth and length. Returns None if it cannot run.
OpenResident = Callable[[Sequence[str], TreeShape, Sequence[int], Sequence[int]], ResidentRun | None]

_AHEAD_REQUESTS = 4  # Drafting ahead gains only if every verdict is guessed, which in more is too rare.
_BETTER_SHAPE = 1.03  # A new shape needs a new graph, so it must promise this many times the gain.
_REST_ROUNDS = 8  # between a refusal and the next try


class _Batch(NamedTuple):
    name: str  # of the drafter
    session: DraftSession
    order: DraftOrder
    shape: TreeShape
    depths: dict[str, int]  # the greatest depth of each drafted request, in the batch's order
    rate: float


class ResidentRounds:
    """Opens, runs and closes the resident batches of a target and one drafter."""

    def __init__(self, open_run: OpenResident, clock: Callable[[], float]) -> None:
        self._open_run, self._clock = open_run, clock
        self._run: ResidentRun | None = None
        self._shape: TreeShape | None = None
        self._session: DraftSession
        self._checked: tuple[Plan, int] | None = None  # the plan and the batch size that the run suits
        self._resting = 0
        self.is_prelaunched = self._is_fixed = self._is_ahead = self._is_outdated = False
        self._name, self._members, self._depths = "", dict[str, PlannedRequest](), dict[str, int]()

    def prepare(
        self, plan: Plan, sessions: Mapping[str, DraftSession], decoding: Mapping[str, PlannedRequest]
    ) -> bool:
        """Returns whether the next round is resident. If it is not, the models hold their requests again."""
        self._resting = max(0, self._resting - 1)
        usable = self._run and self._run.has_room and sessions.get(self._name) is self._session
        if usable and self._checked and self._checked[0] is plan and self._checked[1] == len(decoding):
            return True
        wanted = None if self._resting else self._wanted(plan, sessions, decoding)
        self._is_outdated = not (usable and wanted and self._suits(wanted, decoding))
        if self._is_outdated and self.is_prelaunched:  # The round that has been queued runs as it is.
            return True
        if self._is_outdated:
            self.close()
            if wanted:
                self._open(wanted, decoding)
        if wanted and self._run:
            self._checked, self._is_outdated = (plan, len(decoding)), False
            self._deadline, self._confidences = wanted.order.deadline, wanted.shape.confidences(wanted.rate)
        return self._run is not None

    def drop(self, ids: Sequence[str]) -> None:
        """Drops requests that are not in the batch from the target."""
        assert self._run
        self._run.drop(ids)

    def holds(self, ids: Sequence[str]) -> bool:
        return self._run is not None and not self._members.keys().isdisjoint(ids)

    def run_round(self, goes_on: bool) -> tuple[StepResult | None, dict[str, DraftReport]]:
        """Returns no result if the drafter has failed or has no room, and the round has yet to be run."""
        run, shape, began = self._run, self._shape, self._clock()
        assert run and shape
        if self._is_fused:
            if not self.is_prelaunched:
                run.launch(None)
            self.is_prelaunched = goes_on and run.has_room and not self._is_outdated
            if self.is_prelaunched:
                run.launch(None)
            run.wait()
            result, trees, passes = run.commit()
            waited = sum([seconds for _, seconds in passes])
        else:
            try:
                drafted = self._session.channel.receive_nodes(self._deadline)
            except DraftLostError:
                self.close()
                return None, {self._name: DraftReport(list(self._depths), None, self._clock() - began)}
            if drafted is None:
                self._refuse()
                return None, {}
            (nodes, passes), waited = drafted, self._clock() - began
            run.launch(nodes)
            # The next draft is made while the host keeps its books.
            self._session.channel.advance(
                verdicts := run.wait(), goes_on and not self._ends(verdicts.tolist())
            )
            result, trees, _ = run.commit()
        drafts = {
            request_id: Tree(tuple(tokens), shape.parents, self._confidences)
            for request_id, tokens in zip(self._depths, trees, strict=True)
            if request_id in result.verdicts
        }
        proposal = Proposal(drafts, passes=tuple(passes), seconds=sum([seconds for _, seconds in passes]))
        if self._is_ahead and not self._is_fused:
            proposal = replace(proposal, ahead_tries=len(drafts), ahead_hits=0 if passes else len(drafts))
        report = DraftReport(list(drafts), proposal, waited)
        return structs.replace(result, next_started=self.is_prelaunched), {self._name: report}

    def close(self) -> None:
        run, self._run, self.is_prelaunched = self._run, None, False
        if run:
            run.close()
            self._session.end_resident([self._members[request_id] for request_id in self._depths])

    def _wanted(
        self, plan: Plan, sessions: Mapping[str, DraftSession], decoding: Mapping[str, PlannedRequest]
    ) -> _Batch | None:
        """The resident batch that carries out the plan, if one does. It leaves out any probes."""
        orders = [(name, order) for name, order in plan.orders.items() if order.requests]
        name, order = orders[0] if len(orders) == 1 else ("", DraftOrder())
        if not ((session := sessions.get(name)) and session.channel.info.resident):
            return None
        budgets = {
            request_id: order.budgets[order.requests[request_id]]
            for request_id in decoding
            if request_id in order.requests and request_id not in order.once
        }
        if not (shape := self._choose_shape(session, order, budgets, len(decoding))):
            return None
        depths = {i: _depth_limit(budget, decoding[i], shape) for i, budget in budgets.items()}
        return _Batch(name, session, order, shape, depths, fmean([each.rate for each in budgets.values()]))

    def _choose_shape(
        self, session: DraftSession, order: DraftOrder, budgets: Mapping[str, Budget], batch: int
    ) -> TreeShape | None:
        info = session.channel.info
        if not (budgets and 2 * len(budgets) >= batch) or order.greedy:
            return None
        if order.ahead and not info.asynchronous:  # A CPU has no time for a tree below every likely verdict.
            return None
        deepest = max(budgets.values(), key=lambda budget: budget.depth)
        automatic = [budget for budget in budgets.values() if budget.prices]
        if not automatic:
            running = self._shape if self._run and self._shape and self._shape.is_chain else None
            if running and running.depth >= deepest.depth and self._is_fixed:
                return running  # The router shortens a chain only near its request's end.
            self._is_fixed = True
            return TreeShape.chain(deepest.depth) if deepest.depth <= MOST_NODES else None
        if len(automatic) < len(budgets) or not info.asynchronous:
            return None  # Where waiting for a pass is free, a tree does better to grow by confidence.
        costs = fmean([budget.rate for budget in automatic]), deepest.prices, deepest.step_price
        best, before, self._is_fixed = best_shape(*costs, deepest.depth), self._shape, False
        return before if before and _BETTER_SHAPE * before.gain(*costs) >= best.gain(*costs) else best

    def _suits(self, wanted: _Batch, decoding: Mapping[str, PlannedRequest]) -> bool:
        """Whether the open batch can go on. It may draft for a request that the plan has given up."""
        same = wanted.session is self._session and wanted.shape == self._shape
        return (
            same and decoding.keys() == self._members.keys() and wanted.depths.items() <= self._depths.items()
        )

    def _open(self, wanted: _Batch, decoding: Mapping[str, PlannedRequest]) -> None:
        self._name, session, order, shape, depths, _ = wanted
        self._session, self._shape, self._depths, self._members = session, shape, depths, dict(decoding)
        drafted = [decoding[request_id] for request_id in depths]
        if not (session.channel.poll() and session.is_caught_up(drafted, shape.depth + 1)):
            return
        limits = [depths.get(i, 0) for i in decoding], [request.max_length for request in decoding.values()]
        self._run = self._open_run(list(decoding), shape, *limits)
        if not self._run:
            self._resting = _REST_ROUNDS
            return
        self._is_ahead = order.ahead and len(drafted) <= _AHEAD_REQUESTS
        draft = session.begin_resident(order, drafted, shape, self._is_ahead)
        self._is_fused = bool(draft and session.channel.info.asynchronous)
        if draft and self._is_fused:
            self._run.fuse(draft)

    def _refuse(self) -> None:
        self.close()
        self._resting = _REST_ROUNDS

    def _ends(self, verdicts: Sequence[Sequence[int]]) -> bool:
        """Whether a drafted request ends with these verdicts. The batch then changes."""
        for request_id, verdict in zip(self._depths, verdicts, strict=True):
            request, count = self._members[request_id], verdict[0]
            if len(request.tokens) + count >= request.max_length:
                return True
            if not request.sampling.stop_token_ids.isdisjoint(verdict[1 : 1 + count]):
                return True
        return False


def _depth_limit(budget: Budget, request: PlannedRequest, shape: TreeShape) -> int:
    """The device itself keeps a request within its length, so only a depth that was asked for counts."""
    is_asked = not budget.prices and len(request.tokens) + budget.depth + 1 < request.max_length
    return min(budget.depth, shape.depth) if is_asked else shape.depth
