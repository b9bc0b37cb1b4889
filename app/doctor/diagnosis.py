"""What the doctor has to say."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal


class DoctorError(Exception):
    """Its message is written for the user."""


@dataclass(frozen=True, slots=True)
class Finding:
    cause: str
    message: str
    advice: str
    setting: dict[str, Any] = field(default_factory=dict)
    predicted_gain: float | None = (
        None  # the speed after the change over that before, for the requests concerned
    )
    severity: Literal["warning", "info"] = "warning"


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

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def too_little_data(what: str) -> Finding:
    advice = "Send more of your usual traffic, and ask again."
    return Finding("too_little_data", f"There is too little data to judge: {what}.", advice, severity="info")


def verdict(speedup: float, measured: bool) -> tuple[str, bool]:
    how = f"{speedup:.2f}x the speed of plain decoding"
    if measured:
        return (
            f"Speculation {'pays' if speedup >= 1.05 else 'does not pay'}: it runs at {how}.",
            speedup >= 1.05,
        )
    return (
        f"Speculation probably {'pays' if speedup >= 1.05 else 'does not pay'}: about {how}.",
        speedup >= 1.05,
    )
