"""The plans that a router gives its target's first rank, and the reports that come back for each round."""

from collections.abc import Mapping, Sequence
from enum import IntEnum

from msgspec import Struct

from engine.messages import Budget, Proposal, Step, StepResult, WireMessage


class DraftOrder(Struct, frozen=True, array_like=True):
    """What the first rank asks of one proposer in each round of a plan."""

    budgets: Sequence[Budget] = ()  # Many requests have the same budget, so each is sent once.
    requests: Mapping[str, int] = {}  # the index of each request's budget
    first_round_only: frozenset[str] = frozenset()  # the requests that only get a probe or a prefill
    deadline: float = 0.0  # the seconds after which a round goes on without the proposer
    corrections: Sequence[float] = ()  # the controller's calibration of this proposer's confidences
    greedy: bool = False  # set if the target's sampling noise cannot be shared
    ahead: bool = False  # whether the proposer drafts ahead while the target verifies
    prompts: Sequence[str] = ()  # the requests whose prompts it prefills ahead
    # These two tell it how long it has for that: the target's plain pass, and one more node for each request.
    plain_seconds: float = 0.0
    node_seconds: float = 0.0
    has_urgent_requests: bool = False  # set if urgent requests have larger budgets than the others


class Plan(WireMessage, frozen=True):
    """Tells the first rank which rounds to run. It runs them until it is halted, or something changes.

    The rank drafts a round's trees and verifies them by itself. But only the router can merge the trees of
    several proposers, or apply a grammar. So with `router_chooses`, the rank sends the drafts and waits, and
    the next plan's `step` has the trees that the router chose.
    """

    number: int
    step: Step = Step()  # the requests to add and drop, and perhaps the first round's trees
    orders: Mapping[str, DraftOrder] = {}  # by proposer
    rounds: int = 1
    has_first_trees: bool = False  # If True, `orders` and `router_chooses` apply only to later rounds.
    router_chooses: bool = False
    revises: bool = False  # If True, it replaces a plan that is running, and may only drop requests.


class DraftReport(Struct, frozen=True, array_like=True):
    """The outcome of one call to a proposer."""

    asked: Sequence[str]
    proposal: Proposal | None  # None if the proposer failed or was too late
    seconds: float  # from the start of the round
    is_resident: bool = False  # If True, the confidences are those of the shape, and not the draft's own.


class Drafts(WireMessage, frozen=True):
    """The drafts of a round whose trees the router chooses. The rank then waits for the next plan."""

    reports: Mapping[str, DraftReport]
    seconds: float


class NextRound(IntEnum):
    """What the first rank does after a round."""

    WAITS = 0  # for a plan
    RUNS = 1  # the next round by itself, and sends its `RoundResult`
    DRAFTS = 2  # the next round, and sends its `Drafts`


class RoundResult(WireMessage, frozen=True):
    """The outcome of one round. If the rank chose the trees, each is the first nodes of a reported draft."""

    step: StepResult
    plan: int  # the number of the plan that the round followed
    reports: Mapping[str, DraftReport] = {}
    drafting: float = 0.0  # the part of `seconds` before the target's step
    seconds: float = 0.0
    next: NextRound = NextRound.WAITS
