"""Findings about a proposer: a mismatched or slow draft model, or too high a load.

Advice to choose another draft names no gain, since nothing has been measured of that draft.
"""

import math
from collections.abc import Iterator, Sequence

from app.doctor.diagnosis import PAYS_FROM, Finding
from app.doctor.forecast import Forecast
from app.doctor.proposer_traffic import FEWEST_GUESSES, LEAST_GAIN, ProposerTraffic
from app.doctor.traffic_slice import Json, TrafficSlice
from engine.rounds.prediction import PREDICTION

MISMATCH_BELOW = 0.35
_WORTHWHILE_FROM, _PAYS_WELL_FROM = 1.15, 1.25
_QUICK_DRAFT = 0.05  # The time of a quick draft pass, as a fraction of a target pass.


def mismatch(served: ProposerTraffic, rest: TrafficSlice, configured: Sequence[Json]) -> Iterator[Finding]:
    explained = rest.guesses < FEWEST_GUESSES and rest.rounds < served.sample.rounds
    rate, pays = served.rate(rest), served.speedup(served.sample) >= PAYS_FROM
    if explained or rate >= MISMATCH_BELOW or (pays and not served.costs.runs_model):
        return
    useful = pays or (served.whole.speedup or 0) >= PAYS_FROM
    message = (
        f"The drafter {'is weak' if useful else 'barely works'}: the first guess of {served.name} is right "
        f"{rate:.0%} of the time."
    )
    advice = (
        "It does not match the target. Choose a draft of the same family and tuning, or fit a head with "
        "`outrider train`."
        if served.costs.runs_model
        else _lookup_advice(served, configured)
    )
    yield Finding("draft_mismatch", message, advice, time_share=served.sample.seconds / served.whole.seconds)


def _lookup_advice(served: ProposerTraffic, configured: Sequence[Json]) -> str:
    if served.name == PREDICTION:
        return "A prediction helps only where the answer repeats long stretches of it. Send a closer one."
    more = "" if any(each["pass_seconds"] for each in configured) else " Add a draft model or a head."
    return f"A lookup helps only where answers repeat earlier text.{more}"


def _cost_bound_traffic(served: ProposerTraffic, rate: float) -> TrafficSlice:
    """The traffic whose acceptance is good, but for which no depth gives a worthwhile speedup."""
    return TrafficSlice.join(
        own
        for own in served.sample.by("depth").values()
        if rate >= MISMATCH_BELOW and (own.speedup or 0) < _WORTHWHILE_FROM
        if served.speed("auto", rate, own.batch) < _WORTHWHILE_FROM
    )


def slow_draft(served: ProposerTraffic, rate: float) -> Iterator[Finding]:
    costs, stuck = served.costs, _cost_bound_traffic(served, rate)
    if not stuck.rounds:
        return
    if served.speed("auto", rate, 1) < _WORTHWHILE_FROM and costs.draft_share() > 4 * _QUICK_DRAFT:
        message = (
            f"The draft is too slow: a pass of {served.name} takes {costs.draft_share():.0%} of one of the "
            f"target's, which uses up what a hit rate of even {rate:.0%} would gain."
        )
        moving = "" if served.proposer.get("inside_target") else ", or give it a device of its own"
        advice = f"Choose a smaller draft or a head{moving}, so that a pass takes about {_QUICK_DRAFT:.0%}."
        yield Finding("draft_too_slow", message, advice, time_share=stuck.seconds / served.whole.seconds)


def high_load(rated: Sequence[tuple[ProposerTraffic, float]], replicas: int) -> Iterator[Finding]:
    """Yields at most one finding, since all proposers share the replicas. `rated` has their hit rates."""
    crowded = [
        (served, rate, stuck)
        for served, rate in rated
        if (stuck := _cost_bound_traffic(served, rate)).batch >= 2
        if served.speed("auto", rate, 1) >= _WORTHWHILE_FROM
    ]
    if not crowded:
        return
    whole = TrafficSlice.join(stuck for _, _, stuck in crowded)
    served, rate, stuck = max(crowded, key=lambda each: each[2].seconds)
    sizes = range(2, math.ceil(min(whole.batch, stuck.batch)))
    limit = next((n for n in reversed(sizes) if served.speed("auto", rate, n) >= _PAYS_WELL_FROM), 1)
    wanted = math.ceil(replicas * whole.batch / limit)
    gain = whole.seconds / sum(_seconds_at_load(*each, replicas / wanted) for each in crowded)
    message = (
        f"The load is too high: {whole.batch:.0f} requests at once keep the target's arithmetic busy, so a "
        f"guess costs nearly as much as a token. Speculation pays well here up to {limit} per replica."
    )
    advice = f"For quicker answers raise num_replicas to {wanted}, each on devices of its own."
    if gain >= LEAST_GAIN:
        finding = Finding("load_too_high", message, advice, {"num_replicas": wanted})
        yield finding.with_gain(gain, whole.seconds / served.whole.seconds)


def _seconds_at_load(served: ProposerTraffic, rate: float, part: TrafficSlice, shrink: float) -> float:
    """The time that `part` would take if every batch size were multiplied by `shrink`."""

    def pace(setting: str, batch: float) -> float:
        return served.speed(setting, rate, batch) / served.costs.plain(batch)

    return served.seconds_after(
        part, lambda setting, own: pace(setting, max(1.0, shrink * own.batch)) / pace(setting, own.batch)
    )


def unexplained(served: ProposerTraffic, configured: Sequence[Json]) -> Finding:
    sample, costs = served.sample, served.costs
    if sample.total.drafts < 0.3 * sample.rounds and not costs.runs_model:
        message = (
            f"{served.name} seldom finds a match: it drafts in {sample.total.drafts / sample.rounds:.0%} of "
            "its rounds."
        )
        return Finding("few_matches", message, _lookup_advice(served, configured))
    message = (
        f"The guesses of {served.name} save too little here: a plain round takes "
        f"{1000 * costs.plain(sample.batch):.1f} ms, and one with a guess "
        f"{Forecast.at_rate(costs, 0.0, sample.batch, 1).costs[1]:.2f}x that."
    )
    advice = "Speculation suits larger targets, and answers that are not very short."
    return Finding("little_to_gain", message, advice)
