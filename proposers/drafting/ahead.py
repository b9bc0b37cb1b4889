"""Chooses the nodes that a draft with a device of its own expands while the target verifies its last trees.

The target's verdict ends in a bonus token, which is the root of the next tree. The draft guesses the
likeliest bonus tokens and grows a tree below each, so that the next proposal is often ready in advance.
"""

from collections.abc import Sequence
from dataclasses import replace
from heapq import nlargest
from operator import itemgetter

from proposers.drafting import growth
from proposers.drafting.growth import DraftNode
from proposers.drafting.state import DraftState

_GUESSED_VERDICTS = 16  # The draft prepares for this many verdicts, shared out over the requests.
_READY_ROOT_TOKENS = 0.5  # what it is worth to have the next tree's root ready, whatever its children gain
_ROWS = 6  # A pass that drafts ahead is short, since the next proposal has to wait for its end.


def best_nodes(being_verified: Sequence[DraftState]) -> dict[DraftState, list[DraftNode]]:
    """Returns the nodes of the next pass, by request."""
    num_verdicts = max(2, _GUESSED_VERDICTS // max(1, len(being_verified)))
    options = [(gain, draft, node) for draft in being_verified for node, gain in _gains(draft, num_verdicts)]
    chosen: dict[DraftState, list[DraftNode]] = {}
    for _, draft, node in nlargest(max(_ROWS, len(being_verified)), options, key=itemgetter(0)):
        chosen.setdefault(draft, []).append(node)
    return chosen


def _gains(draft: DraftState, num_verdicts: int) -> list[tuple[DraftNode, float]]:
    """The nodes that could be expanded, each with its expected gain in accepted tokens."""
    assert draft.verifying is not None
    grafted = growth.graft(draft.root, draft.verifying)
    # No bonus token can be guessed below a node of the target's tree until that node has been expanded. Such
    # nodes therefore get a whole token as their gain, which puts them first.
    gains = [(node, 1.0) for node in grafted if not node.is_expanded]
    # The price is halved, so that every node which `propose` might expand later is expanded now.
    budget = replace(draft.budget, pass_price=draft.budget.pass_price / 2)
    for bonus_node, chance in growth.likely_bonus_tokens(draft.root, grafted, budget.trust, num_verdicts):
        below = growth.frontier(bonus_node, budget)
        gains += [(node, chance * (_READY_ROOT_TOKENS + gain)) for node, gain in below]
    return gains
