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

    target_pass_seconds: PassSeconds
    overhead_seconds: float = 0.0  # the host's time between two plain passes
    draft_pass_seconds: PassSeconds | None = None  # None for a lookup
    call_seconds: float = 0.0  # the host's further time in a round that drafts
    one_pass: bool = False  # whether one pass of the draft gives every level
    request_seconds: float = 0.0  # what each further request adds to a round, whatever its rows

    def plain_seconds(self, batch: float) -> float:
        return self.target_pass_seconds(batch) + self.overhead_seconds + self.request_seconds * (batch - 1)

    def extra_seconds(self, batch: float, num_drafted: float, levels: float, nodes: float) -> float:
        """The seconds added to a round if `num_drafted` of its requests each get a tree of this size."""
        if not levels:
            return 0.0
        passes = min(1.0, levels) if self.one_pass else levels
        drafting = passes * self.draft_pass_seconds(num_drafted) if self.draft_pass_seconds else 0.0
        return (
            self.call_seconds
            + drafting
            + self.target_pass_seconds(batch + num_drafted * nodes)
            - self.target_pass_seconds(batch)
        )

    def chain_costs(
        self, batch: float, num_drafted: float, deepest: int = DEEPEST, num_beneficiaries: float = 0
    ) -> list[float]:
        """A drafted request's share of a round for each depth from 0, in shares of a plain round.

        The whole batch shares a plain round, unless only the speed of `num_beneficiaries` requests counts.
        """
        share = self.plain_seconds(batch) / (num_beneficiaries or batch)
        return [
            1 + self.extra_seconds(batch, num_drafted, depth, depth) / num_drafted / share
            for depth in range(deepest + 1)
        ]

    def prefill_seconds(self, tokens: float, most_rows: int) -> float:
        """The seconds that the draft takes to read a text, in passes that also draft."""
        if not self.draft_pass_seconds:
            return 0.0
        whole, rest = divmod(tokens, most_rows)
        full_pass = self.draft_pass_seconds(most_rows)
        # The rest joins a pass that runs anyway, so only what it adds to that pass counts. Many prompts may
        # share that pass, so a token never costs less than it does in a full one.
        added = self.draft_pass_seconds(1 + rest) - self.draft_pass_seconds(1)
        return whole * full_pass + max(added, rest / most_rows * full_pass)


def speedup(
    acceptance_by_position: Sequence[float],
    cost_by_depth: Sequence[float],
    depth: int,
    prefill_cost: float = 0.0,
) -> float:
    """Returns the speed of chains of this depth, over that of plain decoding.

    Both costs are in plain rounds. `prefill_cost` is the draft's prefill for each token of the answer.
    """
    if not depth:
        return 1.0
    tokens_per_round = 1 + sum(acceptance_by_position[:depth])
    return 1 / (cost_by_depth[depth] / tokens_per_round + prefill_cost)


def best_depth(
    acceptance_by_position: Sequence[float], cost_by_depth: Sequence[float], prefill_cost: float = 0.0
) -> int:
    """Returns 0 if no depth beats plain decoding."""
    depths = range(min(len(acceptance_by_position) + 1, len(cost_by_depth)))
    speedups = [speedup(acceptance_by_position, cost_by_depth, depth, prefill_cost) for depth in depths]
    good_enough = (1 - _ALIKE) * max(speedups)
    return next(depth for depth in depths if speedups[depth] >= good_enough)


def best_speedup(acceptance_by_position: Sequence[float], cost_by_depth: Sequence[float]) -> float:
    return speedup(acceptance_by_position, cost_by_depth, best_depth(acceptance_by_position, cost_by_depth))
