"""Findings about requests with low acceptance: by prompt, temperature, context, adapter or tag."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from app.doctor.diagnosis import LOSES_BELOW, Finding, percent
from app.doctor.proposer_traffic import USUAL_RATE, ProposerTraffic
from app.doctor.traffic_slice import TrafficSlice
from engine.stats.counts import TEMPERATURE_BOUNDS, band
from engine.stats.prompts import RANDOM

_FEWEST_GUESSES = 25  # Each side of a comparison needs this many first draft tokens.
_TAG_DISCOUNT = 0.8  # Tags rank lower, since a tag often marks requests that another cause explains.
_COOLER = {1.0: 0.7, 0.5: 0.3}  # Maps a temperature to the one recommended for requests above it.
_IF_AS_WELL = "With guesses as good as on the others"


@dataclass(frozen=True, slots=True)
class _Suspect:
    cause: str
    weak: TrafficSlice
    evidence: float  # in standard errors
    bound: float = 0.0
    name: str = ""  # of a tag or an adapter


def traffic_findings(served: ProposerTraffic, judge_context: bool) -> tuple[list[Finding], TrafficSlice]:
    """Returns the findings, and the traffic that they leave unexplained.

    The clearest cause is found first and its requests are set aside, so no request counts for two causes.
    """
    rest, named = served.sample, list[_Suspect]()
    settled = set[str]() if judge_context else {"long_context"}
    while suspects := [each for each in _suspects(rest) if each.evidence and each.cause not in settled]:
        named.append(clearest := max(suspects, key=lambda each: each.evidence))
        settled |= {clearest.cause} - {"weak_category", "weak_adapter"}
        rest = rest.without(clearest.weak)
    return [_finding(served, suspect, rest) for suspect in named], rest


def _suspects(sample: TrafficSlice) -> Iterator[_Suspect]:
    if random := sample.by("prompt").get(RANDOM):
        common = random.rounds >= 0.3 * sample.rounds
        yield _Suspect("random_prompts", random, math.inf if common else _evidence(random, sample, 0.65))
    for bound in _COOLER:
        hot = _above(sample, "temperature", bound)
        alone = bound >= 1 and sample.guesses - hot.guesses < _FEWEST_GUESSES <= hot.guesses
        evidence = float(hot.rate < 0.55) if alone else _evidence(hot, sample, 0.8)
        yield _Suspect("high_temperature", hot, evidence, bound)
    for bound in sorted(map(_bound, sample.by("context_length"))):
        long = _above(sample, "context_length", bound)
        yield _Suspect("long_context", long, _evidence(long, sample, 0.65), bound)
    for adapter, weak in sample.by("adapter").items():
        yield _Suspect("weak_adapter", weak, _evidence(weak, sample, 0.8), name=adapter)
    for tag, weak in sample.by("tag").items():
        yield _Suspect("weak_category", weak, _TAG_DISCOUNT * _evidence(weak, sample, 0.65), name=tag)


def _above(sample: TrafficSlice, name: str, bound: float) -> TrafficSlice:
    return TrafficSlice.join(part for label, part in sample.by(name).items() if _bound(label) > bound)


def _bound(label: str) -> float:
    return math.inf if label.startswith(">") else float(label.removeprefix("<="))


def _evidence(weak: TrafficSlice, whole: TrafficSlice, factor: float) -> float:
    """The z-score by which `weak` has a lower hit rate than the rest, or 0 if the gap is small or chance."""
    others = whole.guesses - weak.guesses
    if min(weak.guesses, others) < _FEWEST_GUESSES:
        return 0.0
    usual = (whole.right - weak.right) / others
    if weak.rate >= factor * usual:
        return 0.0
    errors = (usual - weak.rate) / math.sqrt(whole.rate * (1 - whole.rate) * (1 / weak.guesses + 1 / others))
    return errors if errors > 3 else 0.0


def _finding(served: ProposerTraffic, suspect: _Suspect, rest: TrafficSlice) -> Finding:
    weak, cause, bound = suspect.weak, suspect.cause, suspect.bound
    compared, usual = f"the first guess of {served.name} is right {weak.rate:.0%} of the time", USUAL_RATE
    if is_compared := rest.guesses >= _FEWEST_GUESSES:
        compared, usual = f"{compared}, against {rest.rate:.0%} on the others", rest.rate
    if cause == "random_prompts":
        message = (
            f"{percent(weak.rounds / served.sample.rounds)} of the work of {served.name} is on prompts of "
            "random tokens, as load generators send by default. Acceptance on them says nothing of real text"
        )
        advice = "Measure with real prompts, such as with `outrider bench --prompts FILE`."
        if weak.guesses < _FEWEST_GUESSES:
            return Finding(cause, f"{message}.", advice)
        finding = Finding(cause, f"{message}: {compared}.", advice)
        better = served.better_guesses(weak.rate, usual)
        return served.with_predicted_gain(finding, weak, better, _IF_AS_WELL) if is_compared else finding
    if cause == "high_temperature":
        cooler = _COOLER[bound]
        known = rest.by("temperature").get(band(cooler, TEMPERATURE_BOUNDS))
        usual = known.rate if known and known.guesses >= _FEWEST_GUESSES else usual
        message = f"A temperature above {bound:g} makes tokens hard to guess: {compared}."
        advice = f"Where the answers allow it, set temperature to {cooler} or less on those requests."
        finding = Finding(cause, message, advice, {"temperature": cooler})
    elif cause == "long_context":
        message = f"Acceptance collapses past {bound:.0f} tokens of context: {compared}."
        finding = Finding(cause, message, "Choose a draft that was trained on long texts.")
    elif cause == "weak_adapter":
        message = f"Requests for the adapter {suspect.name!r} are guessed badly: {compared}."
        advice = (
            "Its answers differ from those that the drafter knows. Let the drafter learn them with `learn`, "
            "or pick a proposer that was trained for this adapter with speculation.method."
        )
        finding = Finding(cause, message, advice)
    else:
        message = f"Requests tagged {suspect.name!r} are guessed badly: {compared}."
        advice = (
            "Train a head on such prompts with `outrider train`, or pick another proposer for them with "
            "speculation.method."
        )
        finding = Finding(cause, message, advice)

    condition = "" if finding.setting else _IF_AS_WELL
    promised = served.with_predicted_gain(finding, weak, served.better_guesses(weak.rate, usual), condition)
    if promised.predicted_gain is None:
        advice = "That costs no time now: here, better guesses would make those requests no quicker."
        return Finding(cause, message, advice, severity="info")
    share = weak.seconds / served.whole.seconds
    if cause == "long_context" and served.costs.runs_model and served.speedup(weak) < LOSES_BELOW:
        meanwhile = f"Until then, set max_model_len to {bound:.0f} on {served.name}, to spare it those."
        finding = replace(
            finding, advice=f"{finding.advice} {meanwhile}", setting={"max_model_len": int(bound)}
        )
        return finding.with_gain(1 / served.speedup(weak), share)
    if not is_compared:
        unknown = "No other requests have been seen, so how much that gains is not known."
        return replace(finding, advice=f"{finding.advice} {unknown}", time_share=share)
    return promised
