"""The doctor's result: a `Diagnosis` with its `Finding`s. Their fields are the keys of the JSON output."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

Period = Literal["1m", "10m", "all"]
PAYS_FROM, LOSES_BELOW = 1.05, 0.95
_LEAST_OVERALL_GAIN = 1.01  # A finding that gains less than this is shown as a note, not a warning.
_UNKNOWN_GAIN = 0.1


@dataclass(frozen=True, slots=True)
class Finding:
    """One cause of lost speed, with advice and, where known, the config change that would fix it."""

    cause: str
    message: str
    advice: str
    setting: dict[str, Any] = field(default_factory=dict)
    predicted_gain: float | None = None  # The affected requests' speed after the change, over that before.
    severity: Literal["warning", "info"] = "warning"
    time_share: float | None = None  # The affected requests' fraction of all speculative decoding time.
    overall_gain: float | None = None  # Like `predicted_gain`, but for all requests that speculate.
    predicted_speedup: float | None = None  # The affected requests' speed after it, over plain decoding.
    throughput_gain: float | None = None  # Like `overall_gain`, but of all the server's work, with prefill.
    rough_gain: float | None = None  # An overall gain that is too uncertain to report. It only ranks.

    @property
    def rank(self) -> tuple[bool, float]:
        """Warnings come first, and of those the one that saves most time. An unknown gain counts as small."""
        gain = self.overall_gain or self.rough_gain or 1 + _UNKNOWN_GAIN * (self.time_share or 0)
        return self.severity == "info", -gain

    def with_gain(self, gain: float, share: float = 1.0, condition: str = "") -> "Finding":
        """Returns a copy that states the speedup `gain`, for requests that take `share` of the time."""
        share = min(1.0, share)
        overall = 1 / (1 - share + share / gain)
        if share > 0.995:
            effect = f"Decoding would be about {gain:.2f}x as fast as now."
        else:
            effect = (
                f"The requests concerned, which take {percent(share)} of the decoding time, would run about "
                f"{gain:.2f}x as fast as now. Overall that is {overall:.2f}x as fast as now."
            )
        if condition:
            effect = f"{condition}, {effect[0].lower()}{effect[1:]}"
        return replace(
            self,
            advice=f"{self.advice} {effect}",
            predicted_gain=gain,
            severity=self.severity if overall >= _LEAST_OVERALL_GAIN else "info",
            time_share=share,
            overall_gain=overall,
        )


@dataclass(slots=True)
class Diagnosis:
    summary: str
    pays: bool | None = None
    speedup: float | None = None
    speedup_is_measured: bool = False
    num_drafts: int | None = 0
    mean_acceptance_length: float | None = None
    draft_acceptance_rate: float | None = None
    acceptance_per_position: list[float] = field(default_factory=list)
    num_speculative_tokens: int | str | None = None
    recommended_num_speculative_tokens: int | str | None = None
    findings: list[Finding] = field(default_factory=list)
    period: Period | Literal["watched"] | None = None  # None for a log

    def to_json(self) -> dict[str, Any]:
        return asdict(self, dict_factory=lambda pairs: {k: v for k, v in pairs if k != "rough_gain"})


def percent(share: float) -> str:
    return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"


def too_little_data(what: str) -> Finding:
    advice = "Send more of your usual traffic, and ask again."
    return Finding("too_little_data", f"There is too little data to judge: {what}.", advice, severity="info")


def summarize_speedup(speedup: float, measured: bool, when: str = "") -> tuple[str, bool]:
    """Returns the summary sentence and whether speculation pays, both from the rounded speedup."""
    shown = round(speedup, 2)
    pays = shown >= PAYS_FROM
    what = "pays" if pays else "does not pay" if shown < LOSES_BELOW else "makes little difference"
    how = f"{shown:.2f}x the speed of plain decoding{f' {when}' if when else ''}"
    if measured:
        return f"Speculation {what}: it {'ran' if when else 'runs'} at {how}.", pays
    return f"Speculation probably {what}: about {how}.", pays
