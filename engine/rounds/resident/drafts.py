"""Keeps one drafter's resident batch supplied with verdicts, and gets each round's trees from it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from engine.errors import DraftLostError
from engine.lookahead import NO_TREE, lookahead_of
from engine.messages import Proposal
from engine.plans import DraftReport
from engine.rounds.draft_session import PlannedRequest
from engine.rounds.resident.batch_plan import BatchPlan
from engine.tree import Tree

_SPARSEST = 0.7  # A batch is opened anew when fewer than this share of its requests are left.


class ResidentDrafts:
    """The first rank's end of a `ResidentDraft`. Its arrays keep a row for every request that it opened with.

    A draft worker may draft ahead. Each verdict is then looked up in the worker's `Lookahead`, so that the
    next round need not wait for a draft.
    """

    def __init__(
        self,
        plan: BatchPlan,
        decoding: Mapping[str, PlannedRequest],
        clock: Callable[[], float],
        time_trip: Callable[[float], None],
    ) -> None:
        self._time_trip, self._ahead_seconds = time_trip, plan.ahead_seconds
        self.plan, self.depths, self._channel, self._clock = plan, plan.depths, plan.session.channel, clock
        self.requests = {i: (row, decoding[i]) for row, i in enumerate(plan.depths)}  # those that are left
        members = [request for _, request in self.requests.values()]
        self.local = plan.session.begin_resident(plan.order, members, plan.shape, plan.ahead.guesses)
        self.ahead = plan.ahead
        self._ahead_since: float | None = None  # when the drafter was asked for the lookahead that it owes
        self._live = np.ones(len(members), bool)
        self.ready: NDArray[np.int32] | None = None  # the next trees, if they were found in the lookahead
        self.is_drafting = False  # True if `advance` has started the next draft
        self._is_lost = False
        self._passes: Sequence[tuple[int, float]] = ()  # These four are for the next report.
        self._waited, self._tries, self._hits = 0.0, 0, 0

    @property
    def is_whole(self) -> bool:
        return len(self.requests) == len(self.depths)

    @property
    def share_left(self) -> float:
        return len(self.requests) / len(self.depths)

    def is_wasteful(self, wanted: BatchPlan) -> bool:
        """Whether many requests have left, or the batch should start or stop drafting ahead."""
        return self.share_left < _SPARSEST or bool(wanted.ahead.guesses) != bool(self.ahead.guesses)

    def suits(self, wanted: BatchPlan) -> bool:
        """Whether the batch can go on. It may draft for a request that the plan has given up."""
        return (
            (wanted.session, wanted.shape) == (self.plan.session, self.plan.shape)
            and wanted.depths.items() <= self.depths.items()
            and wanted.depths.keys() <= self.requests.keys()
        )

    def receive(self, looks_ahead: bool = True) -> NDArray[np.int32] | None:
        """Returns the next trees, or None if the drafter has closed the batch. Raises DraftLostError."""
        nodes, self.ready, self.is_drafting = self.ready, None, False
        if self._is_lost:
            raise DraftLostError
        if nodes is None and (nodes := self._wait()) is not None and looks_ahead and self.ahead.guesses:
            self._ahead_since = self._clock()
            self._channel.draft_ahead(None, nodes)
        return nodes

    def receive_lookahead(self, until: float | None = None) -> NDArray[np.int32] | None:
        """Returns the large trees below the trees that are being verified, if the drafter has made them.

        With `until`, the target is still busy. The wait then ends at that time, and can be taken up later.
        """
        if self._ahead_since is None or (until and not self._channel.has_reply(until - self._clock())):
            return None
        asked, self._ahead_since = self._ahead_since, None
        try:
            nodes = self._wait()
        except DraftLostError:
            self._is_lost = True
            return None
        self._time_trip(self._clock() - asked - self._ahead_seconds)
        return nodes

    def advance(
        self, verdicts: NDArray[np.int32], lookahead: NDArray[np.int32] | None, goes_on: bool
    ) -> None:
        """Gives the drafter a round's verdicts. If the batch `goes_on`, its next draft starts at once."""
        goes_on, self._ahead_since = goes_on and not self._all_end(verdicts), None
        if goes_on and lookahead is not None:
            trees = lookahead_of(self.plan.shape, self.ahead.guesses).find(lookahead, verdicts)
            self._tries, hits = len(self.requests), int(np.count_nonzero(trees[self._live, 0] != NO_TREE))
            if hits == self._tries or not self.ahead.waits:
                self.ready, self._hits, self._ahead_since = trees, hits, self._clock()
                return self._channel.draft_ahead(verdicts, trees)
        self.is_drafting = goes_on
        self._channel.advance(verdicts, goes_on)

    def report(self, nodes: NDArray[np.int32], fused: Sequence[tuple[int, float]] = ()) -> DraftReport:
        """Describes a round's trees to the router. `fused` are the passes that ran in the target's graph."""
        shape, rows, passes = self.plan.shape, nodes.tolist(), tuple(fused or self._passes)
        parents, confidences = shape.parents, shape.confidences(self.plan.rate)
        trees = {
            request_id: Tree(tuple(rows[row]), parents, confidences)
            for request_id, (row, _) in self.requests.items()
            if rows[row][0] != NO_TREE
        }
        seconds = sum([own for _, own in passes])
        proposal = Proposal(trees, {}, {}, passes, seconds, self._tries, self._hits)
        waited, self._waited, self._passes, self._tries, self._hits = self._waited, 0.0, (), 0, 0
        return DraftReport(list(self.requests), proposal, seconds if fused else waited, is_resident=True)

    def failure(self) -> DraftReport:
        return DraftReport(list(self.requests), None, self._waited)

    def remove(self, ids: Sequence[str]) -> None:
        """Notes that these requests are being released from the drafter."""
        for request_id in ids:
            if left := self.requests.pop(request_id, None):
                self._live[left[0]] = False

    def close(self) -> None:
        self.plan.session.end_resident([request for _, request in self.requests.values()])

    def _wait(self) -> NDArray[np.int32] | None:
        began = self._clock()
        try:
            drafted = self._channel.receive_nodes(self.plan.order.deadline)
        finally:
            self._waited += self._clock() - began
        if drafted is None:
            return None
        self._passes = drafted[1] or self._passes
        return drafted[0]

    def _all_end(self, verdicts: NDArray[np.int32]) -> bool:
        return all(
            request.ends_with(verdicts[row, 1 : 1 + verdicts[row, 0]].tolist())
            for row, request in self.requests.values()
        )
