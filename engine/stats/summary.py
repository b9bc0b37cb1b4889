"""Formats the statistics as the JSON of `/stats` and of a response, and as the periodic log line."""

from dataclasses import asdict
from typing import Any

from engine.stats.cluster import WINDOWS, ClusterStats
from engine.stats.counts import BETWEEN_PASSES, PHASES, Acceptance, Counts, ratio

DIMENSIONS = ("proposer", "tag", "adapter", "temperature", "context_length", "prompt", "depth", "replica")
_ENOUGH_GUESSES = 20
_USELESS_BELOW = 0.1
_ENOUGH_ROUNDS = 20
_SWITCHED_OFF_FROM = 0.8  # the share of a proposer's rounds that were declined; the others may be probes


def acceptance_json(part: Acceptance) -> dict[str, Any]:
    return {
        "num_rounds": part.rounds,
        "num_emitted_tokens": part.tokens,
        "num_drafts": part.drafts,
        "num_draft_tokens": part.draft_tokens,
        "num_accepted_tokens": part.accepted_tokens,
        "num_accepted_tokens_per_pos": part.accepted_per_position,
        "num_drafts_per_pos": part.proposed_per_position,
        "guesses": part.guesses,
        "right_guesses": part.right_guesses,
        "speculative_seconds": part.seconds,
        "plain_equivalent_seconds": part.plain_seconds,
        "draft_prefill_seconds": part.draft_prefill_seconds,
        "hit_rate": ratio(part.right_guesses, part.guesses),
        "mean_acceptance_length": part.mean_acceptance_length,
        "draft_acceptance_rate": part.draft_acceptance_rate,
        "system_efficiency": part.system_efficiency,
        "tokens_per_round": ratio(part.tokens, part.rounds),
        "speedup": part.speedup,
        "num_seats": part.batch_sizes,
    }


def response_json(part: Acceptance, depth: int) -> dict[str, Any]:
    """vLLM's `metrics.speculative_decoding`. `depth` is the fixed depth, if there is one."""
    depth = max(depth, part.depth)
    return {
        "mean_acceptance_length": part.mean_acceptance_length,
        "draft_acceptance_rate": part.draft_acceptance_rate,
        "acceptance_histogram": [part.accepted[length] for length in range(depth + 1)],
        "num_spec_steps": part.drafts,
        "num_draft_tokens": part.draft_tokens,
        "num_accepted_draft_tokens": part.accepted_tokens,
        "num_spec_tokens": depth,
    }


def counts_json(counts: Counts) -> dict[str, Any]:
    phases = {phase: counts.get("phase_seconds", phase) for phase in PHASES}
    outside = sum(phases[phase] for phase in BETWEEN_PASSES)
    return {
        "speculation": acceptance_json(counts.total),
        "breakdowns": {
            dimension: {value: acceptance_json(part) for value, part in counts.by(dimension).items()}
            for dimension in DIMENSIONS
        },
        "untagged": acceptance_json(_untagged(counts)),
        "kinds": [
            kind._asdict() | acceptance_json(part) for kind, part in counts.kinds.items() if part.rounds
        ],
        "proposers": {
            name: _proposer_json(counts, name, part) for name, part in counts.by("proposer").items()
        },
        "speed": _speed_json(counts, outside + phases["draft"] + phases["verify"]),
        "fallbacks": {cause: n for cause, n in counts.labelled("fallbacks").items() if n},
        "time": {
            "decode_rounds": counts.get("decode_rounds"),
            "decode_seats": counts.get("decode_seats"),
            "draft_passes": counts.get("draft_passes"),
            "phase_seconds": phases,
            "share_outside_models": ratio(outside, outside + phases["draft"] + phases["verify"]),
            "prefill_seconds": counts.get("prefill_seconds"),
            "statistics_seconds": counts.get("statistics_seconds"),
        },
        "drafting_ahead": {
            "tries": counts.get("ahead_tries"),
            "hits": counts.get("ahead_hits"),
            "hit_rate": ratio(counts.get("ahead_hits"), counts.get("ahead_tries")),
        },
        "tokens": {kind: counts.get(f"{kind}_tokens") for kind in ("prompt", "cached", "generation")},
    }


def _untagged(counts: Counts) -> Acceptance:
    rest = Acceptance()
    rest.add(counts.total)
    for part in counts.by("tag").values():
        rest.add(part, -1)
    return rest if rest.rounds else Acceptance()  # Subtracting floats leaves a small remainder.


def _speed_json(counts: Counts, decode_seconds: float) -> dict[str, Any]:
    between, first = "inter_token_latency", "time_to_first_token"
    busy, tokens = decode_seconds + counts.get("prefill_seconds"), counts.get("generation_tokens")
    return {
        "tokens_per_second": ratio(counts.observed(between), counts.get(between, "sum")),
        "busy_tokens_per_second": ratio(tokens, busy) if tokens else None,
        first: {
            "count": counts.observed(first),
            "mean": ratio(counts.get(first, "sum"), counts.observed(first)),
            "p50": counts.quantile(first, 0.5),
            "p95": counts.quantile(first, 0.95),
        },
    }


def _proposer_json(counts: Counts, proposer: str, part: Acceptance) -> dict[str, Any]:
    declined = counts.get("declined", proposer)
    guesses, right = counts.get("guesses", proposer), counts.get("right_guesses", proposer)
    return {
        "guesses": guesses,
        "right_guesses": right,
        "hit_rate": ratio(right, guesses),
        "useless": guesses >= _ENOUGH_GUESSES and right < _USELESS_BELOW * guesses,
        "num_rounds": part.rounds,
        "declined_rounds": declined,
        "switched_off": part.rounds >= _ENOUGH_ROUNDS and declined >= _SWITCHED_OFF_FROM * part.rounds,
    }


def _learning_json(cluster: ClusterStats, now: float) -> dict[str, Any]:
    learning = cluster.learning
    return {
        "promotions": sum(each.promotions for each in learning.values()),
        "rollbacks": sum(each.rollbacks for each in learning.values()),
        "proposers": {
            label: asdict(each) | {"giving_way_seconds": cluster.giving_way_seconds(label, now)}
            for label, each in learning.items()
        },
    }


def cluster_json(cluster: ClusterStats, now: float) -> dict[str, Any]:
    total, live = cluster.total(), cluster.live(now)
    return {
        **counts_json(total),
        "requests": {
            "running": sum(report.occupancy.running for report in live),
            "waiting": sum(report.occupancy.waiting for report in live),
            "preemptions": total.get("preemptions"),
            "rejected": total.get("rejected"),
            "finished": total.labelled("finished"),
            "target_restarts": total.get("target_restarts"),
        },
        "kv_cache": {
            "held_blocks": sum(report.occupancy.held_blocks for report in live),
            "total_blocks": sum(report.total_blocks for report in live),
        },
        "recent": {name: counts_json(cluster.window(seconds, now)) for name, seconds in WINDOWS.items()},
        "replicas": [{"replica": report.replica, **report.details} for report in live],
        "learning": _learning_json(cluster, now),
    }


def log_line(part: Acceptance, seconds: float) -> str:
    """Returns vLLM's log line, so that the same tools can parse it, with three more figures at its end."""
    positions = ", ".join(f"{count / part.drafts:.3f}" for count in part.accepted_per_position)
    speedup = "n/a" if part.speedup is None else f"{part.speedup:.2f}x"
    return (
        f"SpecDecoding metrics: Mean acceptance length: {part.mean_acceptance_length or 1:.2f}, "
        f"Accepted throughput: {part.accepted_tokens / seconds:.2f} tokens/s, "
        f"Drafted throughput: {part.draft_tokens / seconds:.2f} tokens/s, "
        f"Accepted: {part.accepted_tokens} tokens, Drafted: {part.draft_tokens} tokens, "
        f"Per-position acceptance rate: {positions or '0.000'}, "
        f"Avg Draft acceptance rate: {100 * (part.draft_acceptance_rate or 0):.1f}%, "
        f"Drafts: {part.drafts}, System efficiency: {part.system_efficiency or 0:.3f}, Speedup: {speedup}"
    )
