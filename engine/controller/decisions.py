"""The record of what the controller has decided for a round."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from engine.controller.candidates import Candidates
from engine.controller.proposer_handle import ProposerHandle
from engine.messages import Budget
from engine.requests.request import Request
from engine.tree import Tree


@dataclass(slots=True)
class RoundDecisions:
    """The controller's decisions for one round: the proposers' budgets, and then the trees to verify."""

    requests: Sequence[Request]  # the decoding requests
    already_started: bool = False  # True if the first rank has begun this round without the router.
    token_rate: float = 0.0  # the recent tokens per second, which turns seconds into prices
    budgets: defaultdict[ProposerHandle, dict[Request, Budget]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    # The budgets of these requests are not repeated in later rounds. They are probes, or a prompt's prefill.
    first_round_only: defaultdict[ProposerHandle, set[Request]] = field(
        default_factory=lambda: defaultdict(set)
    )
    fallbacks: list[str] = field(default_factory=list)  # a cause for each draft that a request goes without
    speculating: set[str] = field(default_factory=set)  # the ids of the requests that allow speculation
    candidates: dict[str, Candidates] = field(default_factory=dict)  # the proposed nodes, by request id
    # The proposer of each request whose only draft was a resident one. Such a request needs no candidates.
    sole_drafts: dict[str, ProposerHandle] = field(default_factory=dict)
    trees: dict[str, Tree] = field(default_factory=dict)  # the nodes that are verified, by request id
    needs_router: bool = False  # True if the first rank cannot choose such a round's trees by itself
    expected_batch_size: int = 0  # the requests that decode, or soon will
    # True if drafts are left out so that a plain round can be timed. Urgent requests, and those that ask for
    # their own depth, are still drafted for.
    is_plain_check: bool = False
    is_tentative: bool = False  # True if it drafts with a proposer whose acceptance is not known yet
    # True if it drafts for a request with a fixed depth or an urgent one, even at a loss of throughput.
    is_exempt_from_audit: bool = False
    # For each request that is more urgent than the batch, the price of its first node, in its own tokens.
    urgent_prices: dict[Request, float] = field(default_factory=dict)
    draft_depth: int = 0  # for a drafter inside the target, which drafts the next round's chains now

    @property
    def worker_budgets(self) -> dict[ProposerHandle, dict[Request, Budget]]:
        """The budgets of the proposers that the first rank calls."""
        return {
            handle: budgets
            for handle, budgets in self.budgets.items()
            if budgets and not handle.runs_in_router
        }

    @property
    def is_steady(self) -> bool:
        """True if the first rank drafts for every request that speculates, so that nothing is left to try."""
        return not (
            self.fallbacks
            or self.is_plain_check
            or self.is_tentative
            or any(handle.runs_in_router for handle in self.budgets)
            or any(self.first_round_only.values())
        )

    def differs_from(self, earlier: "RoundDecisions") -> bool:
        """Whether other requests are to be drafted for than under `earlier`, probes included."""
        if self.budgets == earlier.budgets and not any(self.first_round_only.values()):
            return False
        now, before = self.worker_budgets, earlier.for_later_rounds().worker_budgets
        if now.keys() != before.keys():
            return True
        for handle, budgets in now.items():
            joined, left = budgets.keys() - before[handle].keys(), before[handle].keys() - budgets.keys()
            # A request that has merely ended or been preempted is no reason to revise the plan.
            if joined or any(request.decoding and not request.ending for request in left):
                return True
        return False

    def without_trees(self) -> "RoundDecisions":
        """Returns a copy of what was decided before drafting, without this round's requests and trees."""
        return RoundDecisions(
            requests=(),
            token_rate=self.token_rate,
            budgets=self.budgets.copy(),
            first_round_only=self.first_round_only.copy(),
            fallbacks=self.fallbacks.copy(),
            speculating=self.speculating,
            needs_router=self.needs_router,
            expected_batch_size=self.expected_batch_size,
            is_plain_check=self.is_plain_check,
            is_tentative=self.is_tentative,
            is_exempt_from_audit=self.is_exempt_from_audit,
            urgent_prices=self.urgent_prices,
        )

    def for_later_rounds(self) -> "RoundDecisions":
        """As `without_trees`, and without the budgets that are for the first round only."""
        later = self.without_trees()
        while later.first_round_only:
            handle, served = later.first_round_only.popitem()
            later.budgets[handle] = {
                request: budget for request, budget in self.budgets[handle].items() if request not in served
            }
        return later

    def drop_departed(self, remaining_ids: Container[str]) -> None:
        """Drops the budgets of the requests that have left."""
        for handle, budgets in self.worker_budgets.items():
            self.budgets[handle] = {
                request: budget for request, budget in budgets.items() if request.id in remaining_ids
            }
