"""Predicts the speed of some traffic under any depth, from its acceptance and the engine's cost model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from app.doctor.costs import MeasuredCosts
from app.doctor.traffic_slice import TrafficSlice
from engine.controller import cost_model
from engine.controller.cost_model import DEEPEST

_MOST_RATE = 0.99


@dataclass(frozen=True, slots=True)
class Forecast:
    """The terms of `cost_model.speedup` for one proposer on one kind of traffic."""

    rates: Sequence[float]  # the chance of acceptance at each position
    costs: Sequence[float]  # of a round at each depth from 0, in plain rounds
    prefill: float

    @classmethod
    def at_rate(cls, costs: MeasuredCosts, rate: float, batch: float, deepest: int = DEEPEST) -> "Forecast":
        """For chains whose every guess is right at `rate`."""
        chains = costs.at(batch).chain_costs(batch, batch, deepest)
        return cls(cost_model.geometric(rate, deepest), chains, costs.prefill(batch))

    @classmethod
    def from_fixed_depth(cls, costs: MeasuredCosts, own: TrafficSlice, fixed: int) -> "Forecast":
        """From the acceptance by position over all rounds, since a lookup often drafts few tokens or none."""
        total, unreached = own.total, [0.0] * (fixed - own.total.depth)
        rates = extended(([n / total.rounds for n in total.accepted_per_position] + unreached)[:fixed])
        reach = ([n / total.rounds for n in total.proposed_per_position] + unreached)[:fixed]
        levels = [0.0, *accumulate(reach + reach[-1:] * (len(rates) - fixed))]
        model, width = costs.at(own.batch), total.draft_tokens / sum(total.proposed_per_position)
        extra = [
            model.extra_seconds(own.batch, own.batch, n, n * width) / model.plain_seconds(own.batch)
            for n in levels
        ]
        if not own.speedup:
            return cls(rates, [1 + each for each in extra], costs.prefill(own.batch))
        # The cost model gives the whole batch this depth. A lower measured cost scales the model down.
        prefill = total.draft_prefill_seconds / total.plain_seconds
        seen = max(0.0, (1 + sum(rates[:fixed])) * (1 / own.speedup - prefill) - 1)
        scale = seen / extra[fixed] if extra[fixed] > seen else 1.0
        return cls(rates, [1 + scale * each for each in extra], prefill)

    @property
    def best_depth(self) -> int:
        return cost_model.best_depth(self.rates, self.costs, self.prefill)

    def speedup(self, setting: str) -> float:
        """Over plain decoding. `setting` is a fixed depth or `auto`, which finds the best depth."""
        depth = self.best_depth if setting == "auto" else int(setting)
        return cost_model.speedup(self.rates, self.costs, depth, self.prefill)

    def shifted(self, own: TrafficSlice, errors: float) -> "Forecast":
        """The forecast if the true hit rate lay this many standard errors above the one that `own` shows."""
        rate = (own.right + 0.5) / (own.guesses + 1)
        other = rate + errors * math.sqrt(rate * (1 - rate) / (own.guesses + 1))
        factor = min(max(0.0, other), max(rate, _MOST_RATE)) / rate
        return replace(self, rates=[min(1.0, each * factor**n) for n, each in enumerate(self.rates, 1)])


def extended(rates: Sequence[float]) -> list[float]:
    """Extrapolates the acceptance rates by position, at the pace at which the last few fell."""
    known = [1.0, *rates]
    before = sum(known[-3:-1])
    pace = min(0.95, sum(known[-2:] if len(known) > 2 else rates) / before) if before else 0.0
    return [*rates, *(known[-1] * pace**n for n in range(1, DEEPEST + 1 - len(rates)))]
