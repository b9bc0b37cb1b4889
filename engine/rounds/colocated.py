"""The channel to a proposer that runs in the first rank's own process."""

import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from engine.contracts import DRAFT_LOST, Proposer, ResidentDraft, ShapedDraft
from engine.errors import DraftLostError
from engine.logs import logger
from engine.messages import Ask, Proposal
from engine.tree import Tree
from engine.tree_shape import TreeShape

# A proposer is rebuilt after this many failures in a row. The router has isolated a faulty request by then.
_MOST_FAILURES = 4
_REBUILD_SECONDS = 30.0  # the least time between two rebuilds


class ColocatedProposer:
    """Calls a proposer directly. An error in it costs its drafts, and does not end the rank."""

    is_colocated = True

    def __init__(self, build: Callable[[], Proposer]) -> None:
        self._build = build
        self.proposer: Proposer | None = build()
        self.info = self.proposer.info
        self._asks: Sequence[Ask] = ()
        self._held: set[str] = set()
        self._resident: ResidentDraft | None = None
        self._failures, self._rebuild_at = 0, 0.0

    def poll(self) -> bool:
        if self._failures >= _MOST_FAILURES and time.monotonic() >= self._rebuild_at:
            self._rebuild()
        return self.proposer is not None

    def send(self, asks: Sequence[Ask]) -> None:
        self._asks = asks  # The work waits for `receive`, so that the calls to draft workers start first.

    def receive(self, seconds: float) -> Proposal:
        asks, lost = self._claim(self._asks)
        with self._guarded() as proposer:
            proposal = proposer.propose(asks) if asks else Proposal({})
        if any(proposal.trees.values()):
            self._failures = 0
        self._held.difference_update(proposal.fallbacks)
        return replace(proposal, fallbacks={**proposal.fallbacks, **lost}) if lost else proposal

    def begin_resident(self, asks: Sequence[Ask], shape: TreeShape, guesses: int) -> ResidentDraft | None:
        known, lost = self._claim(asks)
        with suppress(DraftLostError), self._guarded() as proposer:
            self._resident = proposer.open_resident(known, shape) if known else None
        if lost:
            self.end_resident()
        return self._resident

    def advance(self, verdicts: NDArray[np.int32], drafts_now: bool) -> None:
        if self._resident:
            self._resident.advance(verdicts)

    def draft_ahead(self, verdicts: NDArray[np.int32] | None, verifying: NDArray[np.int32]) -> None:
        raise AssertionError("On the target's own device, drafting ahead would only delay the target.")

    def has_reply(self, seconds: float) -> bool:
        return True

    def receive_nodes(self, seconds: float) -> ShapedDraft | None:
        with self._guarded():
            return self._resident.draft() if self._resident else None

    def end_resident(self) -> None:
        resident, self._resident = self._resident, None
        if resident:
            resident.close()

    def expect(self, asks: Sequence[Ask], trees: Mapping[str, Tree]) -> None:
        with suppress(DraftLostError), self._guarded() as proposer:
            proposer.expect(self._claim(asks)[0], trees)
            while proposer.work_ahead():
                pass

    def release(self, ids: Sequence[str]) -> None:
        own = [request_id for request_id in ids if request_id in self._held]
        self._held.difference_update(own)
        with suppress(DraftLostError), self._guarded() as proposer:
            proposer.release(own)

    def close(self) -> None:
        """The proposer stays loaded, for the next router."""

    def unload(self) -> None:
        """Frees the proposer's memory at once, even if the garbage collector has frozen it."""
        self.proposer, self._resident, self._held, self._failures = None, None, set(), 0
        gc.unfreeze()
        gc.collect()
        gc.freeze()

    def _claim(self, asks: Sequence[Ask]) -> tuple[list[Ask], dict[str, str]]:
        """Separates the requests that the proposer can go on with from those that a failure has lost."""
        self._held.update([ask.id for ask in asks if not ask.start])
        lost = {ask.id: DRAFT_LOST for ask in asks if ask.id not in self._held}
        return [ask for ask in asks if ask.id not in lost], lost

    @contextmanager
    def _guarded(self) -> Iterator[Proposer]:
        if not (proposer := self.proposer):
            raise DraftLostError
        try:
            yield proposer
        except Exception:
            logger.exception("A colocated proposer failed; decoding goes on without it")
            held, self._held = self._held, set()
            self._failures += 1
            with suppress(Exception):  # A proposer that cannot even release its requests is soon rebuilt.
                proposer.release(list(held))
            raise DraftLostError from None

    def _rebuild(self) -> None:
        self.unload()
        try:
            self.proposer = self._build()
        except Exception:
            logger.exception("A colocated proposer could not be built again")
            self._failures = _MOST_FAILURES
        self._rebuild_at = time.monotonic() + _REBUILD_SECONDS
