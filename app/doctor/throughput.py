"""Turns a finding's gain in decoding into a gain in throughput, which the server's other work dilutes."""

from dataclasses import replace

from app.doctor.diagnosis import Finding, percent
from app.doctor.traffic_slice import Json, TrafficSlice
from engine.stats.counts import BETWEEN_PASSES, ratio

_NOTABLE_DILUTION = 1.05  # The advice names the throughput if the decoding's gain is this many times larger.


def speculative_share(view: Json, sample: TrafficSlice) -> float | None:
    """The share of a period's busy time that went to decoding the requests that speculate."""
    phases = view["time"]["phase_seconds"]
    decode_seconds = sum(phases[phase] for phase in ("draft", "verify", *BETWEEN_PASSES))
    # A round's seconds are counted once for each of its requests.
    share = ratio(sample.seconds / sample.batch, decode_seconds + view["time"]["prefill_seconds"])
    return share and min(1.0, share)


def with_throughput(finding: Finding, share: float | None) -> Finding:
    if not (share and finding.overall_gain):
        return finding
    gain, advice = 1 / (1 - share + share / finding.overall_gain), finding.advice
    if finding.overall_gain >= _NOTABLE_DILUTION * gain:
        advice += (
            f" Prefill and other work take {percent(1 - share)} of the server's time, so its throughput "
            f"would be about {gain:.2f}x what it is now."
        )
    return replace(finding, advice=advice, throughput_gain=gain)
