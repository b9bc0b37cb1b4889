"""What a round costs and gives. The controller, the doctor, `tune` and `train` all ask this model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

PassSeconds = Callable[[float], float]  # by the rows of the pass

DEEPEST = 16  # of a chain that `auto` drafts, and so of any advice
_ALIKE = 0.01  # Of two depths whose speeds are this close, the lower is better.


def geometric(rate: float, depth: int = DEEPEST) -> list[float]:
    """The chance of acceptance at each position of a chain whose every guess is right at `rate`."""
    return [rate**position for position in range(1, depth + 1)]


@dataclass(frozen=True, slots=True)
class RoundCostModel:
    """The seconds of a round with one proposer, from measured passes. Those include the context's cost."""

    target: PassSeconds
    overhead: float = 0.0  # the host's seconds between two plain passes
    draft: PassSeconds | None = None  # None for a lookup
    call: float = 0.0  # the host's further seconds in a round that drafts
    one_pass: bool = False  # whether one pass of the draft gives every level

    def plain(self, batch: float) -> float:
        return self.target(batch) + self.overhead

    def extra(self, batch: float, num_drafted: float, levels: float, nodes: float) -> float:
        """The seconds added to a round if `num_drafted` of its requests each get a tree of this size."""
        if not levels:
            return 0.0
        passes = min(1.0, levels) if self.one_pass else levels
        drafting = passes * self.draft(num_drafted) if self.draft else 0.0
        return self.call + drafting + self.target(batch + num_drafted * nodes) - self.target(batch)

    def chain_costs(
        self, batch: float, num_drafted: float, deepest: int = DEEPEST, num_beneficiaries: float = 0
    ) -> list[float]:
        """A drafted request's share of a round for each depth from 0, in shares of a plain round.

        The whole batch shares a plain round, unless only the speed of `num_beneficiaries` requests counts.
        """
        share = self.plain(batch) / (num_beneficiaries or batch)
        return [
            1 + self.extra(batch, num_drafted, depth, depth) / num_drafted / share
            for depth in range(deepest + 1)
        ]

    def prefill(self, tokens: float, most_rows: int) -> float:
        """The seconds that the draft takes to read a text, in passes that also draft."""
        if not self.draft:
            return 0.0
        whole, rest = divmod(tokens, most_rows)
        # The rest joins a pass that runs anyway, so only what it adds to that pass counts.
        return whole * self.draft(most_rows) + self.draft(1 + rest) - self.draft(1)


def speedup(rates: Sequence[float], costs: Sequence[float], depth: int, prefill: float = 0.0) -> float:
    """Over plain decoding. `prefill` is the draft's for each token of the answer, in the unit of `costs`."""
    return 1 / (costs[depth] / (1 + sum(rates[:depth])) + prefill) if depth else 1.0


def best_depth(rates: Sequence[float], costs: Sequence[float], prefill: float = 0.0) -> int:
    """Returns 0 if no depth beats plain decoding."""
    speeds = [speedup(rates, costs, depth, prefill) for depth in range(min(len(rates) + 1, len(costs)))]
    enough = (1 - _ALIKE) * max(speeds)
    return next(depth for depth, speed in enumerate(speeds) if speed >= enough)


def best_speedup(rates: Sequence[float], costs: Sequence[float], prefill: float = 0.0) -> float:
    return speedup(rates, costs, best_depth(rates, costs, prefill), prefill)
