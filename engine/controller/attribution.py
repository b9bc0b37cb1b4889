"""Attributes a round's accepted tokens and time to each proposer, as if it had been the only proposer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from engine.controller.candidates import Candidates
from engine.tree import ROOT


@dataclass(frozen=True, slots=True)
class RoundAttribution:
    """Splits the time of a round into plain decoding, drafting and verifying."""

    seconds: float  # of the round, less what the target's prefill added to it
    plain: float  # of a round without speculation at this batch size
    drafting: float  # the part of `seconds` that was spent waiting for drafts
    waited_for: Mapping[str, float]  # by proposer; draft models run in parallel
    mean_nodes: float  # the mean number of verified nodes per request with speculation on
    draft_prefill: float = 0.0  # the part of `drafting` that was the drafts' prefill

    def saved_seconds(self, tokens: float) -> float:
        """The seconds gained on plain decoding, if a request got this many tokens on average."""
        return tokens * self.plain - self.seconds

    def proposer_seconds(self, proposer: str, nodes: int) -> float:
        """Returns a proposer's cost: a plain round, its drafting, and its nodes' share of the extra time."""
        verify_seconds = self.seconds - self.drafting - self.plain
        if verify_seconds > 0 and self.mean_nodes:
            verify_seconds *= nodes / self.mean_nodes
        return max(0.0, self.plain + self.waited_for.get(proposer, 0.0) + verify_seconds)


def contributions(
    candidates: Candidates, tokens: Sequence[int], levels: Sequence[int]
) -> dict[str, tuple[int, int, int]]:
    """Returns each proposer's (verified nodes, depth, accepted nodes). A shared node counts for each.

    `levels` has the depth of each verified node. The target may have cut the tree, and so verified fewer
    nodes than were chosen.
    """
    accepted, result = [node for node, _ in candidates.along(tokens) if node != ROOT], {}
    for name, offer in candidates.offers.items():
        offered = offer.confidences
        if own_levels := [
            level for level, node in zip(levels, candidates.chosen, strict=False) if node in offered
        ]:
            result[name] = len(own_levels), max(own_levels), sum([node in offered for node in accepted])
    return result
