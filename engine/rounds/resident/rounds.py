"""Runs a plan's rounds with their state on the device, whenever one shape of tree suits the whole batch.

The host then handles a round as a few arrays, and keeps its books while the device works. The drafter's batch
and the target's are separate. In a round that must go through `Rank.step`, such as one with a prefill, only
the drafter's stays open.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from engine.contracts import ResidentRun
from engine.errors import DraftLostError
from engine.messages import StepResult
from engine.plans import DraftReport, Plan
from engine.rounds.draft_session import DraftSession, PlannedRequest
from engine.rounds.resident.batch_plan import BatchPlan, BatchPlanner
from engine.rounds.resident.drafts import ResidentDrafts
from engine.tree import EMPTY, Tree
from engine.tree_shape import TreeShape

# Takes request ids, the shape, and each request's greatest depth and length. Returns None if it cannot run.
OpenResident = Callable[[Sequence[str], TreeShape, Sequence[int], Sequence[int]], ResidentRun | None]

_REST_ROUNDS = 8  # between a drafter's refusal and the next try
_SOON = 0.85  # A lookahead is awaited for this share of a pass, so that no verdict waits for it.
_CALM_ROUNDS = 4  # While requests keep leaving, a batch is not opened anew just to be a little faster.
_EMPTIED = 0.45  # But it is when less than this share of its requests is left.


class ResidentRounds:
    """Opens, runs and closes the resident batches of a target and one drafter."""

    def __init__(self, open_run: OpenResident, clock: Callable[[], float]) -> None:
        self._open_run, self._clock = open_run, clock
        self._drafts: ResidentDrafts | None = None
        self._run: ResidentRun | None = None
        self._plan_batch = BatchPlanner()
        self._checked: Plan | None = None  # the plan that the drafts suit, while the batch keeps its size
        self._batch_size = 0
        self._decoding: Mapping[str, PlannedRequest] = {}
        self._resting = self._calm_rounds = 0
        self._pass_began = 0.0
        self.is_prelaunched = self._is_fused = self._is_outdated = False

    @property
    def is_open(self) -> bool:
        return self._drafts is not None

    def prepare(
        self,
        plan: Plan,
        sessions: Mapping[str, DraftSession],
        decoding: Mapping[str, PlannedRequest],
        prompts: Sequence[PlannedRequest],
    ) -> bool:
        """Returns whether the next draft is resident. `prompts` would then wait until they are decoding."""
        self._resting, self._decoding, drafts = max(0, self._resting - 1), decoding, self._drafts
        if drafts and not (self._run or drafts.is_whole):  # The target can join only a batch that is whole.
            self.close()
            drafts = None
        self._calm_rounds += 1
        checked = self._checked if drafts and self._calm_rounds != _CALM_ROUNDS else None
        if checked is plan and self._batch_size == len(decoding):
            return True
        running = drafts.plan.shape if drafts else None
        may_reopen = not drafts or self._calm_rounds >= _CALM_ROUNDS or drafts.share_left < _EMPTIED
        has_joined = len(decoding) > self._batch_size
        wanted = self._plan_batch(plan, sessions, decoding, running, may_reshape=may_reopen or has_joined)
        if self._resting or (wanted and not wanted.session.can_catch_up(prompts)):
            wanted = None
        self._checked, self._batch_size = None, len(decoding)
        self._is_outdated = not (drafts and wanted and drafts.suits(wanted)) or (
            may_reopen and drafts.is_wasteful(wanted)
        )
        if self._is_outdated and self.is_prelaunched:  # The round that has been queued runs as it is.
            return True
        # So does a round whose draft has begun. On shared cores, that draft would slow the plain passes that
        # the plan asks for, and the controller would take their time for that of plain decoding.
        if self._run and drafts and drafts.is_drafting and not plan.orders:
            return True
        if self._is_outdated:
            self.close()
            if wanted:
                self._open_drafts(wanted)
        if wanted and self._drafts:
            self._drafts.plan, self._checked, self._is_outdated = wanted, plan, False
        return self.is_open

    def move_to_device(self) -> bool:
        """Returns whether the target's batch is resident too, so that `run_round` can follow."""
        drafts = self._drafts
        assert drafts
        if self._run and (self._run.has_room or self.is_prelaunched):
            return True
        self.leave_device()
        if not drafts.is_whole:
            return False
        requests = self._decoding.values()
        depths, lengths = [drafts.depths.get(r.id, 0) for r in requests], [r.max_length for r in requests]
        self._run = run = self._open_run(list(self._decoding), drafts.plan.shape, depths, lengths)
        is_queued = drafts.plan.session.channel.info.asynchronous
        self._is_fused = bool(run and drafts.local and is_queued and run.fuse(drafts.local))
        return run is not None

    def leave_device(self) -> None:
        """Closes the target's batch, so that the target can take a step."""
        run, self._run, self.is_prelaunched = self._run, None, False
        if run:
            run.close()

    def run_round(self, goes_on: bool) -> tuple[StepResult | None, dict[str, DraftReport]]:
        """Returns no result if the drafter has failed or has no room, and the round has yet to be run."""
        run, drafts = self._run, self._drafts
        assert run and drafts
        may_queue = goes_on and run.has_room and not self._is_outdated
        if self._is_fused:
            for _ in range(may_queue + (not self.is_prelaunched)):
                run.launch(None)
            self.is_prelaunched, (_, nodes) = may_queue, run.wait()
        else:
            if not self.is_prelaunched:
                trees, failure = self._receive(drafts)
                if trees is None:
                    return None, failure
                self._pass_began = self._clock()
                run.launch(trees)
            nodes = self._verify_and_advance(run, drafts, may_queue)
        result, passes = run.commit()
        return result, {drafts.plan.name: drafts.report(nodes, passes)}

    def draft_trees(self, looks_ahead: bool) -> tuple[dict[str, Tree] | None, dict[str, DraftReport]]:
        """Returns the trees for a step of the target, or none if the drafter has failed or has no room."""
        drafts = self._drafts
        assert drafts
        nodes, failure = self._receive(drafts, looks_ahead)
        if nodes is None:
            return None, failure
        report, levels = drafts.report(nodes), drafts.plan.shape.depths
        assert report.proposal
        trees = dict.fromkeys(self._decoding, EMPTY)
        for request_id, tree in report.proposal.trees.items():
            request = self._decoding[request_id]
            deepest = min(drafts.depths[request_id], request.max_length - len(request.tokens) - 1)
            trees[request_id] = tree.first(bisect_right(levels, deepest))
        return trees, {drafts.plan.name: report}

    def follow(self, result: StepResult) -> None:
        """Gives an open batch the verdicts of a step."""
        if not (drafts := self._drafts):
            return
        verdicts = np.zeros((len(drafts.depths), drafts.plan.shape.depth + 2), np.int32)
        for request_id, (row, _) in drafts.requests.items():
            if verdict := result.verdicts.get(request_id):
                verdicts[row, : 1 + len(verdict.tokens)] = len(verdict.tokens), *verdict.tokens
        goes_on = result.verdicts.keys() <= self._decoding.keys()
        drafts.advance(verdicts, drafts.receive_lookahead() if goes_on else None, goes_on)

    def remove(self, ids: Sequence[str]) -> None:
        """Takes requests out of both batches. The caller releases them from the drafter."""
        if not self._decoding.keys().isdisjoint(ids):
            self._checked, self._calm_rounds = None, 0
        if self._run:
            self._run.remove(ids)
        if self._drafts:
            self._drafts.remove(ids)
            if not self._drafts.requests:
                self.close()

    def drop(self, ids: Sequence[str]) -> None:
        """Drops requests that are not in its batch from the target."""
        assert self._run
        self._run.drop(ids)

    def close(self) -> None:
        self.leave_device()
        drafts, self._drafts = self._drafts, None
        if drafts:
            drafts.close()

    def _open_drafts(self, wanted: BatchPlan) -> None:
        session, drafted = wanted.session, [self._decoding[request_id] for request_id in wanted.depths]
        if session.channel.poll() and session.can_catch_up(drafted):
            self._drafts = ResidentDrafts(wanted, self._decoding, self._clock, self._plan_batch.time_trip)

    def _verify_and_advance(
        self, run: ResidentRun, drafts: ResidentDrafts, may_queue: bool
    ) -> NDArray[np.int32]:
        """Waits for the round that was launched, queues the next if it can, and returns the first's trees."""
        order, self.is_prelaunched = drafts.plan.order, False
        expected = order.plain_seconds + len(drafts.plan.shape) * order.node_seconds
        lookahead = drafts.receive_lookahead(until=self._pass_began + _SOON * expected)
        if may_queue and lookahead is not None and not drafts.ahead.waits:
            run.launch(lookahead, drafts.ahead.guesses)  # The device looks the verdicts up by itself.
            self.is_prelaunched = True
        verdicts, nodes = run.wait()
        self._pass_began = self._clock()
        if lookahead is None and not self._is_outdated:
            lookahead = drafts.receive_lookahead()
        drafts.advance(verdicts, lookahead, not self._is_outdated)
        if may_queue and drafts.ready is not None:
            trees = drafts.receive()
            if not self.is_prelaunched:
                self._pass_began = self._clock()
                run.launch(trees)
            self.is_prelaunched = True
        return nodes

    def _receive(
        self, drafts: ResidentDrafts, looks_ahead: bool = True
    ) -> tuple[NDArray[np.int32] | None, dict[str, DraftReport]]:
        """Returns the next trees. Without any, both batches are closed, and a failure has a report."""
        try:
            if (nodes := drafts.receive(looks_ahead)) is not None:
                return nodes, {}
            self._resting, failure = _REST_ROUNDS, {}
        except DraftLostError:
            failure = {drafts.plan.name: drafts.failure()}
        self.close()
        return None, failure
