"""Findings about a kernel that failed its check, and a proposer that is down or has missed rounds."""

from collections.abc import Iterator, Sequence

from app.doctor.diagnosis import Finding
from app.doctor.proposer_traffic import LEAST_GAIN, ProposerTraffic
from app.doctor.traffic_slice import Json
from engine.contracts import DRAFT_CONTEXT, DRAFT_LOST, DRAFT_MEMORY

_LEAST_SHARE = {DRAFT_LOST: 0.1, DRAFT_MEMORY: 0.1, DRAFT_CONTEXT: 0.15}  # of the draft's rounds


def faults(replicas: Sequence[Json]) -> Iterator[Finding]:
    """Reports failed kernels, failed proposer updates and drafts that are down. None needs traffic."""
    errors, down, kernels = (dict[str, list[Json]]() for _ in range(3))
    for replica in replicas:
        for model in (replica, *replica["proposers"]):
            for fault in model.get("kernel_faults", ()):
                kernels.setdefault(f"{model.get('name', 'the target')}: {fault}", []).append(replica)
        if error := replica.get("proposer_error"):
            errors.setdefault(error, []).append(replica)
        for proposer in replica["proposers"]:
            if not proposer["available"]:
                down.setdefault(proposer["name"], []).append(replica)
    for error, where in errors.items():
        serving = ", ".join(each["name"] for each in where[0]["proposers"] if each["available"])
        yield Finding(
            "proposer_error",
            f"The last change of proposers failed{_on(where, replicas)}: {error}",
            "Correct it, and run `outrider update` again. "
            f"Until then requests are served with {serving or 'no proposer'}.",
        )
    for fault, where in kernels.items():
        yield Finding(
            "kernel_fault",
            f"A kernel failed its check{_on(where, replicas)} for {fault}",
            "The server's log has the cause. On a GPU, `backend: vllm` runs the target with vLLM's kernels.",
        )
    for name, where in down.items():
        yield Finding(
            DRAFT_LOST,
            f"The draft {name} is down or still loading{_on(where, replicas)}, so requests go on without it.",
            "If it does not come back by itself, the server's log has the cause.",
        )


def _on(where: Sequence[Json], replicas: Sequence[Json]) -> str:
    if len(where) == len(replicas):
        return ""
    return f" on replica{'s' * (len(where) > 1)} " + ", ".join(str(each["replica"]) for each in where)


def absences(served: ProposerTraffic, fallbacks: Json, replica: Json) -> Iterator[Finding]:
    """Reports the rounds that a draft missed because it was down, out of KV cache or out of context."""
    name, sample, longest = served.name, served.sample, replica["max_model_len"]
    texts = {
        DRAFT_LOST: (f"{name} was dead, restarting or late", "The server's log has the cause."),
        DRAFT_MEMORY: (f"{name} was out of cache", "Double its kv_cache_tokens."),
        DRAFT_CONTEXT: (
            f"the request was longer than the context of {name}",
            f"Set its max_model_len to {longest}, with kv_cache_tokens to match, or choose a draft with a "
            "context that long.",
        ),
    }
    setting, usual = max(sample.by("depth").items(), key=lambda pair: pair[1].rounds)
    gain = served.speed(setting, served.rate(sample), usual.batch)
    for cause, (what, advice) in texts.items():
        rounds = min(sample.rounds, fallbacks.get(cause, 0))
        if rounds < _LEAST_SHARE[cause] * sample.rounds or (
            cause == DRAFT_LOST and not served.proposer["available"]
        ):
            continue
        message = f"In {rounds / sample.rounds:.0%} of its rounds {what}."
        named = "long_context" if cause == DRAFT_CONTEXT else cause
        if gain >= LEAST_GAIN:
            change = {"max_model_len": longest} if cause == DRAFT_CONTEXT else {}
            finding = Finding(named, message, advice, change)
            seconds = min(sample.seconds, rounds * served.costs.plain(sample.batch))
            yield finding.with_gain(gain, seconds / served.whole.seconds)
        elif cause == DRAFT_LOST:
            yield Finding(named, message, advice)
        else:
            advice = "That costs no time now: at these costs, the draft would make those rounds no quicker."
            yield Finding(named, message, advice, severity="info")
