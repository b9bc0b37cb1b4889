"""Searches the settings for the fastest one: `auto`, off, or another of the configured proposers.

A fixed depth is never advised, because `auto` reaches the best one and follows it when the load changes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from app.doctor.depth import depth_finding
from app.doctor.diagnosis import LOSES_BELOW, PAYS_FROM, Finding
from app.doctor.forecast import Forecast
from app.doctor.proposer_traffic import FEWEST_GUESSES, ProposerTraffic
from app.doctor.traffic_slice import TrafficSlice
from engine.rounds.prediction import PREDICTION

_ENOUGH_DRAFTS, _ENOUGH_DRAFT_TOKENS = 20, 200  # Either suffices, since a few deep rounds can be slow.
_LEAST_GAIN, _LEAST_GAIN_IF_LOSING = 1.1, 1.03
_ERRORS = 1.64  # The true hit rate lies within this many standard errors nine times in ten.
_WIDEST_RANGE = 1.15  # A speed whose range is wider than this factor gets no number.
_SETTLED_ROUNDS = 500  # Over fewer rounds, a loss of `auto` may be no more than its first tries.
_ALIKE_BATCHES = 1.25


@dataclass(frozen=True, slots=True)
class _Estimate:
    """A speed over plain decoding, with the range that chance in the hit rate leaves open."""

    low: float
    speedup: float
    high: float

    @classmethod
    def of_auto(cls, forecast: Forecast, evidence: TrafficSlice) -> "_Estimate":
        low, high = (forecast.shifted(evidence, errors).speedup("auto") for errors in (-_ERRORS, _ERRORS))
        return cls(low, forecast.speedup("auto"), high)

    def times(self, factor: float) -> "_Estimate":
        return _Estimate(factor * self.low, factor * self.speedup, factor * self.high)


def better_settings(
    served: ProposerTraffic, rest: TrafficSlice, everyone: Sequence[ProposerTraffic]
) -> Iterator[tuple[str, Finding]]:
    """Yields a finding for each depth setting of a proposer's traffic that another setting would beat.

    `rest` is the traffic that `traffic_findings` left unexplained.
    """
    others = [each for each in everyone if each is not served and PREDICTION not in (each.name, served.name)]
    for setting, own in served.sample.by("depth").items():
        now = served.speedup(own)
        # Speculation is not turned off if it pays for the unexplained requests at this depth.
        healthy = rest.by("depth").get(setting)
        is_needed = bool(healthy and (healthy.speedup or 0) >= PAYS_FROM)
        choices = [*_other_depth(served, own, setting, is_needed), *_other_proposers(served, own, others)]
        least = now * (_LEAST_GAIN if now >= 1 else _LEAST_GAIN_IF_LOSING)
        if choices := [(finding, speed) for finding, speed in choices if speed.speedup >= least]:
            finding, speed = max(choices, key=lambda choice: choice[1].low)
            yield setting, _with_promise(finding, speed, now, own.seconds / served.whole.seconds)


def _other_depth(
    served: ProposerTraffic, own: TrafficSlice, setting: str, is_needed: bool
) -> Iterator[tuple[Finding, _Estimate]]:
    if setting == "auto":
        if own.rounds >= _SETTLED_ROUNDS * own.batch and served.speedup(own) < LOSES_BELOW and not is_needed:
            message = f"Even at the depths that it chooses itself, {served.name} costs more than it saves."
            advice = "Set num_speculative_tokens to 0, which turns speculation off."
            yield Finding("does_not_pay", message, advice, {"num_speculative_tokens": 0}), _Estimate(1, 1, 1)
        return
    if own.total.drafts < _ENOUGH_DRAFTS and own.total.draft_tokens < _ENOUGH_DRAFT_TOKENS:
        return
    forecast = Forecast.from_fixed_depth(served.costs, own, depth := int(setting))
    speed, best = _Estimate.of_auto(forecast, own), forecast.best_depth
    # What the model misses at this depth, such as a busy host, is taken to remain at a greater one.
    if best > depth:
        speed = speed.times(min(1.0, served.speedup(own) / forecast.speedup(setting)))
    whose = f" on {served.name}" if len(served.whole.by("proposer")) > 1 else ""
    is_all = own.rounds == served.whole.rounds
    if speed.high < PAYS_FROM and best < depth and not is_needed and served.speedup(own) < 1:
        yield depth_finding(forecast.rates, depth, 0, 0, whose, is_all), _Estimate(1, 1, 1)
    elif best != depth:
        yield depth_finding(forecast.rates, depth, best, "auto", whose, is_all), speed


def _other_proposers(
    served: ProposerTraffic, own: TrafficSlice, others: Sequence[ProposerTraffic]
) -> Iterator[tuple[Finding, _Estimate]]:
    for other in others:
        if (speed := _speed_at(other, own.batch)) and speed.low >= max(PAYS_FROM, served.speedup(own)):
            message = (
                f"On the requests that it serves, {other.name} does better than {served.name} on its own."
            )
            advice = (
                f"Set speculation.method to {other.name} and num_speculative_tokens to auto on the requests "
                f"that {served.name} serves, if they are of the same kind."
            )
            setting = {"method": other.name, "num_speculative_tokens": "auto"}
            yield Finding("better_proposer", message, advice, setting), speed


def _speed_at(served: ProposerTraffic, batch: float) -> _Estimate | None:
    """A proposer's speed with `auto`. Where that was measured under a like load, the measurement wins."""
    sample = served.sample
    if sample.guesses < FEWEST_GUESSES or not served.proposer.get("available"):
        return None
    speed = _Estimate.of_auto(Forecast.at_rate(served.costs, sample.rate, batch), sample)
    for setting, own in sorted(sample.by("depth").items(), key=lambda pair: pair[0] != "auto"):
        if own.guesses < FEWEST_GUESSES or not 1 / _ALIKE_BATCHES <= own.batch / batch <= _ALIKE_BATCHES:
            continue
        if setting != "auto" and own.total.drafts:
            return _Estimate.of_auto(Forecast.from_fixed_depth(served.costs, own, int(setting)), own)
        if own.speedup:
            return speed.times(own.speedup / speed.speedup)
    # A lookup's hit rate does not tell how often it finds a match.
    return speed if served.costs.runs_model else None


def _with_promise(finding: Finding, speed: _Estimate, now: float, share: float) -> Finding:
    if share < 0.995:
        ran = f"These requests ran at {now:.2f}x the speed of plain decoding."
        finding = replace(finding, message=f"{finding.message} {ran}")
    promised = finding.with_gain(speed.speedup / now, share)
    if speed.high > _WIDEST_RANGE * speed.low:
        thin = "Too few guesses have been checked to say how much that gains."
        advice = f"{finding.advice} {thin}"
        return replace(
            finding, advice=advice, time_share=promised.time_share, rough_gain=promised.overall_gain
        )
    reached = f"They would then run at {speed.speedup:.2f}x the speed of plain decoding."
    if share >= 0.995:
        reached = f"That is {speed.speedup:.2f}x the speed of plain decoding."
    return replace(promised, advice=f"{promised.advice} {reached}", predicted_speedup=speed.speedup)
