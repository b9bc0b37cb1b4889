"""A resident run over several ranks. The first rank forwards each call, and the others repeat it."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from engine.contracts import ResidentDraft, ResidentRun
from engine.messages import StepResult
from engine.wire.protocol import CommitRound, EndRun, LaunchRound, LeaveRun, ToFollower


class LeadingRun:
    """The first rank's `ResidentRun`."""

    def __init__(self, own: ResidentRun, forward: Callable[[ToFollower], None]) -> None:
        self._own, self._forward = own, forward

    @property
    def has_room(self) -> bool:
        return self._own.has_room

    def fuse(self, draft: ResidentDraft) -> bool:
        """Only the first rank has the drafter, so the others must be sent its trees."""
        return False

    def launch(self, nodes: NDArray[np.int32] | None, guesses: int = 0) -> None:
        assert nodes is not None
        self._forward(LaunchRound(nodes.tolist(), guesses))
        self._own.launch(nodes, guesses)

    def wait(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        return self._own.wait()

    def commit(self) -> tuple[StepResult, Sequence[tuple[int, float]]]:
        self._forward(CommitRound())
        return self._own.commit()

    def remove(self, ids: Sequence[str]) -> None:
        self._forward(LeaveRun(removed=ids))
        self._own.remove(ids)

    def drop(self, ids: Sequence[str]) -> None:
        self._forward(LeaveRun(dropped=ids))
        self._own.drop(ids)

    def close(self) -> None:
        self._forward(EndRun())
        self._own.close()


def repeat_call(run: ResidentRun, call: LaunchRound | CommitRound | LeaveRun | EndRun) -> ResidentRun | None:
    """Returns the run, unless the call has closed it."""
    if isinstance(call, LaunchRound):
        run.launch(np.array(call.nodes, np.int32), call.guesses)
    elif isinstance(call, CommitRound):
        run.wait()
        run.commit()
    elif isinstance(call, LeaveRun):
        run.remove(call.removed)
        run.drop(call.dropped)
    else:
        run.close()
        return None
    return run
