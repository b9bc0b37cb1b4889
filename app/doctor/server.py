"""What can be told from a live server's `/stats`."""

import math
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from app.doctor import depth
from app.doctor.costs import Costs, Json
from app.doctor.diagnosis import Diagnosis, Finding, too_little_data, verdict
from app.doctor.traffic import USUAL_RATE, Kind, traffic_findings
from engine.stats.counts import ratio

_ENOUGH_GUESSES, _ENOUGH_ROUNDS, _ENOUGH_DRAFTS = 40, 100, 20
_MISMATCH_BELOW = 0.35
_PAYS_FROM, _PAYS_WELL_FROM = 1.15, 1.25
_QUICK_DRAFT = 0.05  # of the target's time
_LEAST_DEPTH_GAIN = 1.1
_COUNTED = ("speculation", "breakdowns", "proposers", "fallbacks", "time")


def diagnose_server(stats: Json, earlier: Json | None = None) -> Diagnosis:
    """Judges the traffic since `earlier`; else that of the last ten minutes, if that is enough."""
    if earlier:
        view = {key: _less(stats[key], earlier[key]) for key in _COUNTED}
    else:
        view = stats["recent"]["10m"] if _enough(stats["recent"]["10m"]) else dict(stats)
    total = view["speculation"]
    result = Diagnosis(
        "It is too early to say whether speculation pays.",
        num_drafts=total["num_drafts"],
        mean_acceptance_length=ratio(total["num_drafts"] + total["num_accepted_tokens"], total["num_drafts"]),
        draft_acceptance_rate=ratio(total["num_accepted_tokens"], total["num_draft_tokens"]),
        acceptance_per_position=[
            n / total["num_drafts"] for n in _positions(total, "num_accepted_tokens_per_pos")
        ],
    )
    if stats["replicas"] and not stats["replicas"][0]["proposers"]:
        result.summary, result.pays = "Speculation is off.", False
        result.findings.append(
            Finding("no_proposer", "No proposer is configured.", "Set speculative_config.", severity="info")
        )
    elif not stats["replicas"] or not _enough(view):
        result.findings.append(
            too_little_data(f"{total['guesses']} guesses were checked, where {_ENOUGH_GUESSES} are needed")
        )
    else:
        _judge(result, view, stats["replicas"])
    return result


def _less(later: Any, earlier: Any) -> Any:
    """Right for counts. The doctor reads no ratio from the result."""
    if isinstance(later, dict):
        return {key: _less(value, (earlier or {}).get(key)) for key, value in later.items()}
    if isinstance(later, list):
        return [_less(*pair) for pair in zip_longest(later, earlier or (), fillvalue=0)]
    return later if later is None else later - (earlier or 0)


def _speculating(view: Json) -> dict[str, Json]:
    return {
        name: part for name, part in view["breakdowns"]["depth"].items() if name != "0" and part["num_rounds"]
    }


def _enough(view: Json) -> bool:
    rounds = sum(part["num_rounds"] for part in _speculating(view).values())
    return bool(view["speculation"]["guesses"] >= _ENOUGH_GUESSES or rounds >= _ENOUGH_ROUNDS)


def _positions(part: Json, key: str) -> list[int]:
    return list(part[key][: sum(count > 0 for count in part["num_drafts_per_pos"])])


def _judge(result: Diagnosis, view: Json, replicas: list[Json]) -> None:
    total, guessed = view["speculation"], view["proposers"]
    proposer = max(
        replicas[0]["proposers"],
        key=lambda p: (
            (n := guessed.get(p["name"], {}).get("guesses", 0)) > 0 and bool(p["pass_seconds"]),
            n,
        ),
    )
    costs, whole = Costs.of(view, replicas[0], proposer), Kind.of([total])
    rate = whole.rate if whole.guesses >= _ENOUGH_GUESSES / 2 else USUAL_RATE
    setting, part = max(_speculating(view).items(), key=lambda pair: pair[1]["num_rounds"])
    fixed = 0 if setting == "auto" else int(setting)

    def speed(rate: float) -> float:
        rates, cost = depth.geometric(rate, max(fixed, depth.DEEPEST)), costs.at(costs.batch)
        return depth.speedup(rates, cost, fixed) if fixed else depth.best_speedup(rates, cost)

    result.speedup = ratio(total["plain_equivalent_seconds"], total["speculative_seconds"])
    result.speedup_is_measured = result.speedup is not None
    result.speedup = result.speedup or speed(rate)
    result.summary, result.pays = verdict(result.speedup, result.speedup_is_measured)
    result.num_speculative_tokens = result.recommended_num_speculative_tokens = fixed or "auto"

    result.findings += traffic_findings(view, lambda before, after: speed(after) / speed(before))
    if rate < _MISMATCH_BELOW and not result.findings and (costs.draft or not result.pays):
        result.findings.append(_mismatch(proposer, rate, speed(USUAL_RATE) / speed(rate)))
    if rate >= _MISMATCH_BELOW and (fixed or result.speedup < _PAYS_FROM):
        result.findings += _hardware(costs, proposer, rate, speed(rate), len(replicas))
    if fixed and part["num_drafts"] >= _ENOUGH_DRAFTS:
        # A request's last rounds, and a lookup's short matches, do not reach the full depth.
        reached = _positions(part, "num_drafts_per_pos")
        rates = [hits / n for hits, n in zip(part["num_accepted_tokens_per_pos"], reached, strict=False)]
        rates = depth.extended([min(rates[: n + 1]) for n in range(len(rates))])
        result.recommended_num_speculative_tokens = depth.best_depth(rates, cost := costs.at(costs.batch))
        result.findings += filter(None, [depth.depth_finding(rates, cost, len(reached), _LEAST_DEPTH_GAIN)])
    result.findings += _outages(view, replicas)
    if not result.pays and not result.findings:
        result.findings.append(_unexplained(view, costs))


def _mismatch(proposer: Json, rate: float, gain: float) -> Finding:
    message = (
        f"The drafter barely works: the first guess of {proposer['name']} is right {rate:.0%} of the time."
    )
    advice = (
        "It does not match the target. Choose a draft of the same family and tuning, or fit "
        "a head with `outrider train`."
        if proposer["pass_seconds"]
        else "A lookup helps only where answers repeat earlier text. Add a draft model or a head."
    )
    return Finding("draft_mismatch", message, advice, {}, gain)


def _hardware(costs: Costs, proposer: Json, rate: float, now: float, replicas: int) -> Iterator[Finding]:
    """Where guesses are good, yet no depth would pay."""
    rates = depth.geometric(rate)

    def best(batch: float, draft_share: float | None = None) -> float:
        return depth.best_speedup(rates, costs.at(batch, draft_share))

    if best(costs.batch) >= _PAYS_FROM:
        return
    if best(1) < _PAYS_FROM and costs.draft_share() > 4 * _QUICK_DRAFT:
        message = (
            f"The draft is too slow: one of its passes takes {costs.draft_share():.0%} of one "
            "of the target's, "
            f"which being right {rate:.0%} of the time does not repay."
        )
        moving = "" if proposer.get("inside_target") else " give it a device of its own,"
        advice = f"Choose a smaller draft or a head,{moving} or use `suffix` alone."
        yield Finding("draft_too_slow", message, advice, {}, best(1, _QUICK_DRAFT) / now)
    elif costs.batch >= 2 and best(1) >= _PAYS_FROM:
        seats = next((n for n in range(int(costs.batch), 0, -1) if best(n) >= _PAYS_WELL_FROM), 1)
        wanted = math.ceil(replicas * costs.batch / seats)
        message = (
            f"The load is too high: {costs.batch:.0f} requests at once keep the target's "
            "arithmetic busy, so a "
            f"guess costs as much as a token. Speculation pays here up to {seats} per replica."
        )
        advice = (
            f"For quicker answers raise num_replicas to {wanted}, each on devices of its own. "
            "Throughput needs no change."
        )
        gain = best(seats) / now * costs.plain(costs.batch) / costs.plain(seats)
        yield Finding("load_too_high", message, advice, {"num_replicas": wanted}, gain)


def _outages(view: Json, replicas: list[Json]) -> Iterator[Finding]:
    for cause, what, advice in (
        ("draft_lost", "dead, restarting or late", "See the server's log."),
        ("draft_memory", "out of cache", "Raise the proposer's kv_cache_tokens."),
    ):
        if (share := view["fallbacks"].get(cause, 0) / view["speculation"]["num_rounds"]) >= 0.1:
            yield Finding(cause, f"The draft was {what} in {min(1, share):.0%} of rounds.", advice)
    if error := replicas[0].get("proposer_error"):
        yield Finding(
            "proposer_error", f"The last change of proposers failed: {error}", "Correct it, and deploy again."
        )


def _unexplained(view: Json, costs: Costs) -> Finding:
    total = view["speculation"]
    if total["num_drafts"] < 0.3 * total["num_rounds"] and not costs.draft:
        message = "The lookup seldom finds a match: these answers do not repeat earlier text."
        return Finding("few_matches", message, "Add a draft model or a head.")
    message = (
        f"Guesses save too little here: a plain round takes only {1000 * costs.plain(costs.batch):.1f} ms, "
        f"and one with a guess {costs.at(costs.batch)(1):.2f}x that."
    )
    return Finding(
        "little_to_gain", message, "Speculation suits larger targets, and answers that are not very short."
    )
