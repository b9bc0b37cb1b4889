"""The record of what the controller has decided for a round."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from engine.controller.candidates import Candidates
from engine.controller.proposer_handle import ProposerHandle
from engine.messages import Budget
from engine.requests.request import Request
from engine.tree import Tree


@dataclass(slots=True)
class RoundPlan:
    """The controller's decisions for one round: the proposers' budgets, and then the trees to verify."""

    requests: Sequence[Request]
    already_started: bool = False  # The first rank has begun this round by itself.
    token_rate: float = 0.0
    budgets: defaultdict[ProposerHandle, dict[Request, Budget]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    # These requests are asked for in this round alone, as for a probe or a prompt's prefill.
    once: defaultdict[ProposerHandle, set[Request]] = field(default_factory=lambda: defaultdict(set))
    fallbacks: list[str] = field(default_factory=list)  # a cause for each draft that a request goes without
    speculating: set[str] = field(default_factory=set)  # the ids of the requests that allow speculation
    candidates: dict[str, Candidates] = field(default_factory=dict)
    # The proposer of each request whose only draft was a resident one. Such a request needs no candidates.
    sole_drafts: dict[str, ProposerHandle] = field(default_factory=dict)
    trees: dict[str, Tree] = field(default_factory=dict)
    needs_router: bool = False  # True if the first rank cannot choose such a round's trees by itself
    running: int = 0  # the requests that decode, or soon will
    is_plain_check: bool = False  # True if nothing is drafted, so that a plain round is timed
    is_tentative: bool = False  # True if it drafts with a proposer whose acceptance is not known yet
    # True if it drafts for a request with a fixed depth or an urgent one, even at a loss of throughput.
    is_exempt: bool = False
    # For each request that is more urgent than the batch, the price of its first node, in its own tokens.
    urgent: dict[Request, float] = field(default_factory=dict)
    draft_depth: int = 0  # for a drafter inside the target, which drafts the next round's chains now

    @property
    def worker_budgets(self) -> dict[ProposerHandle, dict[Request, Budget]]:
        """The budgets of the proposers that the first rank calls."""
        return {handle: own for handle, own in self.budgets.items() if own and not handle.local}

    @property
    def is_steady(self) -> bool:
        """True if the first rank drafts for every request that speculates, so that nothing is left to try."""
        lookups = any(handle.local for handle in self.budgets)
        return not (
            self.fallbacks or self.is_plain_check or self.is_tentative or lookups or any(self.once.values())
        )

    def differs_from(self, running: "RoundPlan") -> bool:
        """Whether other requests are to be drafted for than under the `running` plan, probes included."""
        if self.budgets == running.budgets and not any(self.once.values()):
            return False
        ordered, before = self.worker_budgets, running.copy_budgets(with_once=False).worker_budgets
        # A request that has merely ended or been preempted is no reason to revise the plan.
        return ordered.keys() != before.keys() or any(
            not own.keys() <= before[handle].keys()
            or any(request.decoding and not request.ending for request in before[handle].keys() - own.keys())
            for handle, own in ordered.items()
        )

    def copy_budgets(self, with_once: bool = True) -> "RoundPlan":
        """A copy of the budgets, without this round's requests and trees."""
        later = RoundPlan((), False, self.token_rate, self.budgets.copy(), self.once.copy())
        later.fallbacks, later.speculating = self.fallbacks.copy(), self.speculating
        later.needs_router, later.running = self.needs_router, self.running
        later.is_plain_check, later.is_tentative = self.is_plain_check, self.is_tentative
        later.is_exempt, later.urgent = self.is_exempt, self.urgent
        while later.once and not with_once:
            handle, once = later.once.popitem()
            later.budgets[handle] = {r: each for r, each in self.budgets[handle].items() if r not in once}
        return later

    def keep(self, is_held: Callable[[str], object]) -> None:
        """Drops the budgets of the requests that have left."""
        for handle, own in self.worker_budgets.items():
            self.budgets[handle] = {request: each for request, each in own.items() if is_held(request.id)}
