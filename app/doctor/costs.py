"""A cost model of a speculative round, built from the pass times that a running server has measured."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from app.doctor import depth
from app.doctor.traffic_slice import Json
from engine.stats.counts import BETWEEN_PASSES


@dataclass(frozen=True, slots=True)
class RoundCosts:
    """Predicts the time of a round with one proposer, for any batch size and draft depth."""

    target: Json  # Seconds of a target pass, by the number of tokens in it.
    overhead: float  # Seconds that a round without speculation spends outside the model.
    draft: Json | None  # The draft model's pass times, like `target`. None for a lookup such as n-gram.
    draft_scale: float  # The draft's time under real traffic, divided by the time in `draft`.
    draft_overhead: float
    one_pass: bool

    @classmethod
    def of(cls, view: Json, replica: Json, proposer: Json, alone: bool) -> "RoundCosts":
        """`view` is one period of /stats. `alone` means that no other proposer ran in that period."""
        time, drafts = view["time"], view["speculation"]["num_drafts"]
        draft, overhead, scale = proposer["pass_seconds"], replica["overhead_seconds"], 1.0
        draft_overhead = overhead if draft else 0.0
        if drafts > 0.8 * view["speculation"]["num_rounds"] and time["decode_rounds"]:
            phases = time["phase_seconds"]
            outside = sum(phases[phase] for phase in BETWEEN_PASSES) / time["decode_rounds"]
            draft_overhead = max(0.0, outside - overhead)
            if draft and alone and time["draft_passes"]:
                batch = time["decode_seats"] / time["decode_rounds"]
                scale = phases["draft"] / time["draft_passes"] / _seconds(draft, batch)
        one_pass = bool(proposer.get("one_pass"))
        return cls(replica["pass_seconds"], overhead, draft, scale, draft_overhead, one_pass)

    def plain(self, batch: float) -> float:
        return _seconds(self.target, batch) + self.overhead

    def draft_share(self) -> float:
        """The time of one draft pass, as a fraction of one target pass."""
        return self.draft_scale * _seconds(self.draft, 1) / _seconds(self.target, 1) if self.draft else 0.0

    def at(
        self, batch: float, draft_share: float | None = None, width: float = 1
    ) -> Callable[[float], float]:
        """Returns a function from a tree's mean depth to its round's cost, in rounds without speculation.

        The tree has `width` nodes a level. `draft_share` overrides the measured time of a draft pass.
        """
        step = self.draft_scale * _seconds(self.draft, batch) if self.draft else 0.0
        step = step if draft_share is None else draft_share * _seconds(self.target, batch)
        plain = self.plain(batch)

        def cost(levels: float) -> float:
            drafting = step * (min(1, levels) if self.one_pass else levels) + self.draft_overhead
            return (self.plain(batch * (levels * width + 1)) + drafting) / plain

        return cost

    def speed(self, setting: str, rate: float, batch: float, draft_share: float | None = None) -> float:
        """The speedup if each draft token is accepted at `rate`. `setting` is a fixed depth or `auto`."""
        cost = self.at(batch, draft_share)
        if setting == "auto":
            return depth.best_speedup(depth.geometric(rate), cost)
        return depth.speedup(depth.geometric(rate, int(setting)), cost, int(setting))


def _seconds(curve: Json, rows: float) -> float:
    sizes = list(map(int, curve))
    return float(np.interp(rows, sizes, list(curve.values()))) * max(1.0, rows / sizes[-1])
