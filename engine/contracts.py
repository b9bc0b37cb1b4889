"""The interfaces between the router, the target model, the proposers and the trainers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from engine.grammar.matcher import GrammarCompiler
from engine.messages import Ask, HiddenStates, Proposal, ProposerInfo, Step, StepResult, TargetInfo
from engine.plans import Drafts, Plan, RoundResult
from engine.samples import TrainingSample
from engine.tree import Tree
from engine.tree_shape import TreeShape

# The reasons that a proposer gives for returning no tree. It then holds no state for that request.
DRAFT_CONTEXT = "draft_context"
DRAFT_MEMORY = "draft_memory"
DRAFT_LOST = "draft_lost"
# The reasons for which the controller did not ask a proposer.
LOAD, NOT_PAYING, DRAFT_TOO_SLOW = "load", "not_paying", "draft_too_slow"
FALLBACKS = (DRAFT_CONTEXT, DRAFT_MEMORY, DRAFT_LOST, LOAD, NOT_PAYING, DRAFT_TOO_SLOW)

# Takes token positions by request id, and aux layers. Returns the target's hidden states there.
StateSource = Callable[[Mapping[str, range], Sequence[int]], HiddenStates]


class Target(Protocol):
    """The served model as the router sees it. It schedules itself, and its KV cache can be rebuilt."""

    info: TargetInfo

    def can_draft(self, proposer: str) -> bool:
        """Whether the first rank can reach this proposer now."""

    def send(self, plan: Plan) -> None:
        """Starts a run of rounds, for which the first rank must be waiting, or revises the running plan."""

    def halt(self) -> None:
        """Ends the run after the current round."""

    async def result(self) -> Drafts | RoundResult:
        """Waits for the rank's next report. Raises TargetLostError if the target has died or stalled."""

    async def recover(self) -> None:
        """Waits until a target is ready again. That target holds no requests."""


# A draft's trees as [requests, nodes] tokens, and the rows and seconds of each pass that was waited for.
ShapedDraft = tuple[NDArray[np.int32], Sequence[tuple[int, float]]]


class ResidentDraft(Protocol):
    """A drafter's batch whose state is on the device. Any other call for one of its requests closes it."""

    def advance(self, verdicts: NDArray[np.int32]) -> None:
        """Takes a row for each request: its number of new tokens, and then `depth + 1` tokens."""

    def draft(self) -> ShapedDraft | None:
        """Returns None, and closes the batch, if it has run out of memory or context."""

    def settle(self) -> None:
        """Does what need not delay the last draft: the host's books, and any drafting ahead."""

    def close(self) -> None: ...


class ResidentRun(Protocol):
    """A target's batch whose state is on the device. The target takes no step until it is closed."""

    has_room: bool  # whether another round may be launched

    def fuse(self, draft: ResidentDraft) -> None:
        """Makes a colocated drafter's passes part of each round, so that they are one graph."""

    def launch(self, nodes: NDArray[np.int32] | None) -> None:
        """Queues a round with these trees for the drafted requests, or with those of the fused drafter."""

    def wait(self) -> NDArray[np.int32]:
        """Waits for the oldest round, and returns its verdicts for `ResidentDraft.advance`."""

    def commit(self) -> tuple[StepResult, list[list[int]], Sequence[tuple[int, float]]]:
        """Books that round. Returns its result, its trees' tokens, and a fused drafter's passes."""

    def drop(self, ids: Sequence[str]) -> None:
        """Drops requests that are not in the batch."""

    def close(self) -> None: ...


class Rank(Protocol):
    """One tensor-parallel process of a target. All ranks get the same calls and reach the same verdicts."""

    def reset(self) -> TargetInfo:
        """Drops every request, so that a new router can take over."""

    def step(self, step: Step) -> StepResult: ...

    def open_resident(
        self, ids: Sequence[str], shape: TreeShape, depths: Sequence[int], max_lengths: Sequence[int]
    ) -> ResidentRun | None:
        """Moves these requests' state to the device, if it can. A depth of 0 marks an undrafted request."""
        return None

    def states(self, positions: Mapping[str, range], aux_layers: Sequence[int]) -> HiddenStates: ...


class Proposer(ABC):
    """Drafts a tree of tokens for each request. A wrong draft costs time, but never changes the output."""

    info = ProposerInfo()
    # The process that hosts the proposer sets these two.
    states: StateSource | None = None
    grammars: GrammarCompiler | None = None

    @abstractmethod
    def propose(self, asks: Sequence[Ask]) -> Proposal: ...

    @abstractmethod
    def release(self, ids: Sequence[str]) -> None: ...

    def expect(self, asks: Sequence[Ask], trees: Mapping[str, Tree]) -> None:  # noqa: B027
        """Tells the proposer which trees the target is verifying, and which prompts it is prefilling."""

    def work_ahead(self) -> bool:
        """Does a short piece of drafting while the target verifies. Returns False when no work is left."""
        return False

    def open_resident(
        self, asks: Sequence[Ask], shape: TreeShape, ahead: bool = False
    ) -> ResidentDraft | None:
        """Takes the asks' tokens, and moves their requests' state to the device if it can."""
        raise NotImplementedError

    @property
    def held_blocks(self) -> int:
        return 0


class ProposerChannel(Protocol):
    """The first rank's connection to a colocated or remote proposer. Calls take effect in the order made."""

    info: ProposerInfo

    def poll(self) -> bool:
        """Does what is due to recover from a failure, and returns whether the proposer can be called."""

    def send(self, asks: Sequence[Ask]) -> None:
        """Starts a call, which `receive` ends."""

    def receive(self, seconds: float) -> Proposal:
        """Raises DraftLostError if the proposer has failed, or has not answered within `seconds`."""

    def begin_resident(self, asks: Sequence[Ask], shape: TreeShape, ahead: bool) -> ResidentDraft | None:
        """Opens a resident batch, and starts its first draft. Returns the batch if it is in this process."""

    def advance(self, verdicts: NDArray[np.int32], drafts_now: bool) -> None:
        """Gives that batch its verdicts. Without `drafts_now`, its next draft waits for `receive_nodes`."""

    def receive_nodes(self, seconds: float) -> ShapedDraft | None:
        """As `receive`, for that batch. Returns None if the proposer has refused it or has closed it."""

    def end_resident(self) -> None: ...

    def expect(self, asks: Sequence[Ask], trees: Mapping[str, Tree]) -> None: ...

    def release(self, ids: Sequence[str]) -> None: ...

    def close(self) -> None: ...


class TrainerChannel(Protocol):
    """The router's connection to the trainer of one proposer. No call blocks."""

    with_states: bool  # whether its samples must include the target's hidden states

    @property
    def ready(self) -> bool:
        """True if the trainer can accept a training sample now."""

    def send_sample(self, sample: TrainingSample) -> None: ...

    def set_busy(self, busy: bool) -> None: ...

    def close(self) -> None: ...
