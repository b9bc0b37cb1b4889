"""Presents a drafter that runs inside the target, such as one of vLLM's, to the router as a proposer."""

from collections.abc import Sequence

from engine.contracts import Proposer
from engine.messages import Ask, Proposal, TargetInfo
from engine.tree import Tree

_CONFIDENCE = 0.7  # The target reports no confidence. The controller calibrates this constant.


class TargetDrafts(Proposer):
    """Proposes the draft tokens that came with each request's last verdict."""

    def __init__(self, target: TargetInfo) -> None:
        assert target.drafter
        self.info = target.drafter

    def propose(self, asks: Sequence[Ask]) -> Proposal:
        chains = {ask.id: ask.target_draft[: ask.budget.depth] for ask in asks}
        return Proposal({i: Tree.chain(chain, [_CONFIDENCE] * len(chain)) for i, chain in chains.items()})

    def release(self, ids: Sequence[str]) -> None:
        pass
