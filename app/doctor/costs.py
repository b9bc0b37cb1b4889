"""Fills the engine's cost model with the times that a running server has measured."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from app.doctor.traffic_slice import Json
from engine.controller.cost_model import RoundCostModel


@dataclass(frozen=True, slots=True)
class MeasuredCosts:
    """The costs of rounds with one proposer, on one replica."""

    replica: Json  # The replica's entry in /stats.
    proposer: Json  # The proposer's entry in that.
    prompt_share: float  # The prompt tokens that missed the prefix cache, for each generated token.

    @classmethod
    def of(cls, view: Json, replica: Json, proposer: Json) -> "MeasuredCosts":
        """`view` is one period of /stats."""
        tokens = view["tokens"]
        return cls(replica, proposer, (tokens["prompt"] - tokens["cached"]) / max(1, tokens["generation"]))

    @property
    def runs_model(self) -> bool:
        return bool(self.proposer["pass_seconds"])

    def at(self, batch: float) -> RoundCostModel:
        calls = self.proposer.get("call_seconds")
        return RoundCostModel(
            partial(_seconds, self.replica["pass_seconds"]),
            self.replica["overhead_seconds"],
            partial(_seconds, self.proposer["pass_seconds"]) if self.runs_model else None,
            _seconds(calls, batch) if calls else 0.0,
            bool(self.proposer.get("one_pass")),
            self.replica.get("request_seconds", 0.0),
        )

    def plain(self, batch: float) -> float:
        return self.at(batch).plain_seconds(batch)

    def draft_share(self) -> float:
        """The time of one draft pass, as a fraction of one target pass."""
        model = self.at(1)
        return model.draft_pass_seconds(1) / model.target_pass_seconds(1) if model.draft_pass_seconds else 0.0

    def prefill(self, batch: float) -> float:
        """The draft's prefill for each generated token, as a fraction of that token's plain time."""
        if not self.runs_model or self.proposer.get("inside_target"):
            return 0.0
        rows, seconds = list(self.proposer["pass_seconds"].items())[-1]
        return float(self.prompt_share * seconds / int(rows) * batch / self.plain(batch))


def _seconds(curve: Json, rows: float) -> float:
    sizes = list(map(int, curve))
    return float(np.interp(rows, sizes, list(curve.values()))) * max(1.0, rows / sizes[-1])
