"""What a round costs on a live server, from the times that it has measured."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from app.doctor.depth import Cost
from engine.stats.counts import BETWEEN_PASSES

Json = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Costs:
    target: Json  # seconds of a pass, by rows
    overhead: float  # of a plain round, outside the model
    draft: Json | None  # None for a lookup
    draft_scale: float  # the draft's measured time over what its curve says
    draft_overhead: float
    one_pass: bool
    batch: float  # the mean

    @classmethod
    def of(cls, view: Json, replica: Json, proposer: Json) -> "Costs":
        time, drafts = view["time"], view["speculation"]["num_drafts"]
        batch = max(1.0, time["decode_seats"] / max(1, time["decode_rounds"]))
        draft, overhead, scale = proposer["pass_seconds"], replica["overhead_seconds"], 1.0
        draft_overhead = overhead if draft else 0.0
        if drafts > 0.8 * view["speculation"]["num_rounds"] and time["decode_rounds"]:
            phases = time["phase_seconds"]
            outside = sum(phases[phase] for phase in BETWEEN_PASSES) / time["decode_rounds"]
            draft_overhead = max(0.0, outside - overhead)
            if draft and time["draft_passes"]:
                scale = phases["draft"] / time["draft_passes"] / _seconds(draft, batch)
        return cls(
            replica["pass_seconds"],
            overhead,
            draft,
            scale,
            draft_overhead,
            bool(proposer.get("one_pass")),
            batch,
        )

    def plain(self, batch: float) -> float:
        return _seconds(self.target, batch) + self.overhead

    def draft_share(self) -> float:
        """One pass of the draft, in passes of the target."""
        return self.draft_scale * _seconds(self.draft, 1) / _seconds(self.target, 1) if self.draft else 0.0

    def at(self, batch: float, draft_share: float | None = None) -> Cost:
        """With `draft_share`, as if a pass of the draft took that share of the target's."""
        step = self.draft_scale * _seconds(self.draft, batch) if self.draft else 0.0
        step = step if draft_share is None else draft_share * _seconds(self.target, batch)

        def cost(depth: int) -> float:
            drafting = step * (1 if self.one_pass else depth) + self.draft_overhead
            return (self.plain(batch * (depth + 1)) + drafting) / self.plain(batch)

        return cost


def _seconds(curve: Json, rows: float) -> float:
    sizes = list(map(int, curve))
    return float(np.interp(rows, sizes, list(curve.values()))) * max(1.0, rows / sizes[-1])
