"""The interfaces between the router, the target model, the proposers and the trainers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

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
# The same, but it returns each request's states as a torch tensor that has not left the target's device.
DeviceStateSource = Callable[[Mapping[str, range], Sequence[int]], Mapping[str, Any]]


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
    """A drafter's batch whose state is on the device. A call to propose for one of its requests closes it.

    A request that is released leaves the batch, but keeps its row in the arrays.
    """

    def advance(self, verdicts: NDArray[np.int32]) -> None:
        """Takes a row for each request: its number of new tokens, and then `depth + 1` tokens."""

    def draft(self, verifying: NDArray[np.int32] | None = None) -> ShapedDraft | None:
        """Returns the next trees, or the `Lookahead` of the trees that the target is `verifying`.

        Returns None, and closes the batch, if it has run out of memory or context.
        """

    def settle(self) -> None:
        """Brings the host's books up to date, which need not delay the last draft."""

    def close(self) -> None: ...


class ResidentRun(Protocol):
    """A target's batch whose state is on the device. The target takes no step until it is closed."""

    @property
    def has_room(self) -> bool:
        """Whether another round may be launched."""

    def fuse(self, draft: ResidentDraft) -> bool:
        """Queues a colocated drafter's passes with each round, with no wait between them, if it can."""

    def launch(self, nodes: NDArray[np.int32] | None, guesses: int = 0) -> None:
        """Queues a round with these trees for the drafted requests, or with those of the fused drafter.

        With `guesses`, the nodes are a `Lookahead`, in which the device finds the last round's verdicts.
        """

    def wait(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Waits for the oldest round. Returns its verdicts for `ResidentDraft.advance`, and its trees."""

    def commit(self) -> tuple[StepResult, Sequence[tuple[int, float]]]:
        """Books that round. Returns its result, and a fused drafter's passes."""

    def remove(self, ids: Sequence[str]) -> None:
        """Takes requests out of the batch. They get no verdict from a round that is under way."""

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
    # The process that hosts the proposer sets these.
    states: StateSource | None = None
    device_states: DeviceStateSource | None = None  # only in the first rank of a native target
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

    def open_resident(self, asks: Sequence[Ask], shape: TreeShape, guesses: int = 0) -> ResidentDraft | None:
        """Takes the asks' tokens, and moves their requests' state to the device if it can.

        `guesses` is the number of verdicts for which it will be asked to draft ahead.
        """
        raise NotImplementedError

    @property
    def held_blocks(self) -> int:
        return 0


class ProposerChannel(Protocol):
    """The first rank's connection to a colocated or remote proposer. Calls take effect in the order made."""

    info: ProposerInfo
    is_colocated: bool

    def poll(self) -> bool:
        """Does what is due to recover from a failure, and returns whether the proposer can be called."""

    def send(self, asks: Sequence[Ask]) -> None:
        """Starts a call, which `receive` ends."""

    def receive(self, seconds: float) -> Proposal:
        """Raises DraftLostError if the proposer has failed, or has not answered within `seconds`."""

    def begin_resident(self, asks: Sequence[Ask], shape: TreeShape, guesses: int) -> ResidentDraft | None:
        """Opens a resident batch, and starts its first draft. Returns the batch if it is in this process."""

    def advance(self, verdicts: NDArray[np.int32], drafts_now: bool) -> None:
        """Gives that batch its verdicts. Without `drafts_now`, its next draft waits for `receive_nodes`."""

    def draft_ahead(self, verdicts: NDArray[np.int32] | None, verifying: NDArray[np.int32]) -> None:
        """Gives a draft worker any new verdicts, and starts the `Lookahead` of the trees that follow them."""

    def has_reply(self, seconds: float) -> bool:
        """Waits at most `seconds` for the lookahead, without taking it."""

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
