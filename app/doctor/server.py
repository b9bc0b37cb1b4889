"""Diagnoses a running server from its `/stats`, by collecting and ranking the findings of each cause."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from app.doctor import proposer_findings
from app.doctor.costs import MeasuredCosts
from app.doctor.diagnosis import (
    LOSES_BELOW,
    PAYS_FROM,
    Diagnosis,
    Finding,
    Period,
    summarize_speedup,
    too_little_data,
)
from app.doctor.learning import trainer_faults, with_learning, with_tuning
from app.doctor.outages import absences, faults
from app.doctor.proposer_traffic import FEWEST_GUESSES, USUAL_RATE, ProposerTraffic
from app.doctor.request_findings import traffic_findings
from app.doctor.search import better_settings
from app.doctor.throughput import speculative_share, with_throughput
from app.doctor.traffic_slice import Json, TrafficSlice
from engine.rounds.prediction import PREDICTION
from engine.stats.counts import ratio

_ENOUGH_GUESSES, _ENOUGH_ROUNDS = 40, 100
_COUNTED = ("fallbacks", "tokens", "time")
_WHEN = {
    "1m": "in the last minute",
    "10m": "in the last ten minutes",
    "all": "since the server started",
    "watched": "while it was watched",
}
_PREDICTIONS = {"name": PREDICTION, "pass_seconds": None}  # No config lists this proposer.


def diagnose_server(stats: Json, earlier: Json | None = None, period: Period | None = None) -> Diagnosis:
    """Judges the traffic since `earlier`, or of `period`; else the last ten minutes', if that is enough."""
    if earlier:
        view = {key: _subtract(stats[key], earlier[key]) for key in _COUNTED}
        sample = TrafficSlice.of(stats, earlier)
    else:
        period = period or ("10m" if _enough(TrafficSlice.of(stats["recent"]["10m"])) else "all")
        view = stats["recent"].get(period, stats)
        sample = TrafficSlice.of(view)
    total, replicas = sample.total, stats["replicas"]
    result = Diagnosis(
        "It is too early to say whether speculation pays.",
        num_drafts=total.drafts,
        mean_acceptance_length=total.mean_acceptance_length,
        draft_acceptance_rate=total.draft_acceptance_rate,
        acceptance_per_position=[n / total.drafts for n in total.accepted_per_position],
        period="watched" if earlier else period,
    )
    when, broken = _WHEN[result.period or "all"], list(faults(replicas))
    if not replicas:
        result.summary = "Nothing can be said."
        advice = "The server may be starting or restarting. If this lasts, see its log."
        result.findings.append(Finding("no_replica", "No replica is reporting.", advice))
    elif not any(replica["proposers"] for replica in replicas) and PREDICTION not in stats["proposers"]:
        result.summary = "No proposer is serving, and no request has brought a prediction."
        result.pays = False
        if not broken:
            advice = "Set speculative_config."
            result.findings.append(
                Finding("no_proposer", "No proposer is configured.", advice, severity="info")
            )
    elif not _enough(sample):
        lack = f"{sample.guesses} guesses were checked {when}, where {_ENOUGH_GUESSES} are needed"
        result.findings.append(too_little_data(lack))
    else:
        _judge(result, list(_by_proposer(sample, view, stats)), sample, view, replicas, when)
    result.findings[:0] = broken
    if result.pays is False and not result.findings:
        result.findings.append(too_little_data(f"the proposers now in force have had few rounds {when}"))
    result.findings[len(broken) : len(broken)] = trainer_faults(_learners(stats))
    result.findings = with_tuning(result.findings)
    return result


def _learners(stats: Json) -> Json:
    """A server of an earlier release does not report on learning."""
    return dict(stats["learning"]["proposers"]) if "learning" in stats else {}


def _subtract(later: Any, earlier: Any) -> Any:
    """Subtracts two /stats snapshots. Ratios come out meaningless, and the doctor reads only the counts."""
    if isinstance(later, dict):
        return {key: _subtract(value, (earlier or {}).get(key)) for key, value in later.items()}
    if isinstance(later, list):
        return [_subtract(*pair) for pair in zip_longest(later, earlier or (), fillvalue=0)]
    return later if later is None else later - (earlier or 0)


def _enough(sample: TrafficSlice) -> bool:
    return sample.guesses >= _ENOUGH_GUESSES or sample.rounds >= _ENOUGH_ROUNDS


def _by_proposer(sample: TrafficSlice, view: Json, stats: Json) -> Iterator[ProposerTraffic]:
    """Splits the traffic by proposer, leaving out proposers that have since been removed."""
    described = {
        p["name"]: (r, p) for r in reversed(stats["replicas"]) for p in (_PREDICTIONS, *r["proposers"])
    }
    for name, part in sample.by("proposer").items():
        if name in described:
            replica, proposer = described[name]
            ever = stats["proposers"].get(name, {})
            rate = ever["hit_rate"] if ever.get("guesses", 0) >= FEWEST_GUESSES else USUAL_RATE
            costs = MeasuredCosts.of(view, replica, proposer)
            yield ProposerTraffic(part, costs, rate, sample, name in _learners(stats))


def _judge(
    result: Diagnosis,
    everyone: list[ProposerTraffic],
    sample: TrafficSlice,
    view: Json,
    replicas: Sequence[Json],
    when: str,
) -> None:
    result.speedup = sample.speedup
    if result.speedup is None and everyone:
        seconds = sum(each.sample.seconds for each in everyone)
        plain_seconds = sum(each.sample.seconds * each.speedup(each.sample) for each in everyone)
        result.speedup = ratio(plain_seconds, seconds)
    if result.speedup is None:
        result.findings.append(too_little_data(f"no round without prefill ran {when}"))
        return
    result.speedup_is_measured = sample.speedup is not None
    result.summary, result.pays = summarize_speedup(result.speedup, result.speedup_is_measured, when)

    judged = [each for each in everyone if each.enough]
    found, changes = _causes(judged, view, replicas)
    if not any(finding.severity == "warning" for finding in found) and not any(faults(replicas)):
        least = LOSES_BELOW if result.pays else PAYS_FROM
        lagging = [each for each in judged if each.speedup(each.sample) < least]
        lagging.sort(key=lambda each: each.sample.seconds, reverse=True)
        found += [proposer_findings.unexplained(each, replicas[0]["proposers"]) for each in lagging]
    share = speculative_share(view, sample)
    result.findings += [with_throughput(each, share) for each in sorted(found, key=lambda each: each.rank)]

    if changes:
        setting, first = min(changes, key=lambda pair: pair[1].rank)
        result.num_speculative_tokens = setting if setting == "auto" else int(setting)
        result.recommended_num_speculative_tokens = first.setting["num_speculative_tokens"]
    elif depths := sample.by("depth"):
        usual = max(depths, key=lambda setting: depths[setting].seconds)
        result.num_speculative_tokens = usual if usual == "auto" else int(usual)
        result.recommended_num_speculative_tokens = result.num_speculative_tokens
    if not result.pays:
        result.summary += f" {_keep_or_not([finding for _, finding in changes], result)}"


def _keep_or_not(changes: Sequence[Finding], result: Diagnosis) -> str:
    off = [finding for finding in changes if finding.setting["num_speculative_tokens"] == 0]
    if sum(finding.time_share or 0 for finding in off) > 0.5:
        return "Turn it off."
    if changes or (result.speedup or 1) < LOSES_BELOW:
        return "Keep it on, but see the findings."
    return "Keep it on: turning it off would gain little or nothing."


def _causes(
    judged: list[ProposerTraffic], view: Json, replicas: Sequence[Json]
) -> tuple[list[Finding], list[tuple[str, Finding]]]:
    """Returns all findings, and separately those of the search, each with the depth that it changes."""
    # Fallbacks are not counted by proposer, so they are blamed on the draft with the most empty rounds.
    models = [each for each in judged if each.costs.runs_model]
    absent = max(models, key=lambda each: each.sample.rounds - each.sample.total.drafts, default=None)
    found, changes, rated = (
        list[Finding](),
        list[tuple[str, Finding]](),
        list[tuple[ProposerTraffic, float]](),
    )
    for served in judged:
        missed = list(absences(served, view["fallbacks"], replicas[0])) if served is absent else []
        in_requests, rest = traffic_findings(served, all(each.cause != "long_context" for each in missed))
        own = [*missed, *in_requests, *proposer_findings.mismatch(served, rest, replicas[0]["proposers"])]
        changes += better_settings(served, rest, judged)
        rated.append((served, rate := served.rate(rest if rest.guesses >= FEWEST_GUESSES else served.sample)))
        found += with_learning(
            [*own, *proposer_findings.slow_draft(served, rate)], served, rest, view["tokens"]
        )
    return [
        *found,
        *(finding for _, finding in changes),
        *proposer_findings.high_load(rated, len(replicas)),
    ], changes
