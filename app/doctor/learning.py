"""Findings that suggest `outrider tune` or online learning, and findings about a failing trainer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from app.doctor.diagnosis import PAYS_FROM, Finding
from app.doctor.proposer_traffic import ProposerTraffic
from app.doctor.traffic_slice import Json, TrafficSlice

_LEARNING_METHODS = ("draft_model", "mtp")
_HOPELESS_BELOW, _ROOM_BELOW, _LEARNED_RATE = 0.1, 0.65, 0.8  # hit rates
_ENOUGH_GUESSES = 200
_NARROW_FROM = 0.5  # Traffic counts as narrow if this fraction of its prompt tokens hits the prefix cache.
_STARVED_SECONDS = 300
_CHOICE_OF_DRAFTER = ("no_proposer", "draft_mismatch", "draft_too_slow", "few_matches", "little_to_gain")
_TUNE = "`outrider tune MODEL --prompts FILE` ranks drafters on your own prompts and hardware."
_LEARN = (
    "with `learn: {folder: PATH}` in its settings it trains on the traffic that it serves, and a new version "
    "takes over only if it wins on unseen requests."
)


def with_tuning(findings: Sequence[Finding]) -> list[Finding]:
    """Suggests `outrider tune` once, in the first finding that another drafter could fix."""
    first = next((each for each in findings if _wants_another_drafter(each)), None)
    return [_adding(each, _TUNE) if each is first else each for each in findings]


def _wants_another_drafter(finding: Finding) -> bool:
    return finding.cause in _CHOICE_OF_DRAFTER or finding.setting.get("num_speculative_tokens") == 0


def with_learning(
    own: list[Finding], served: ProposerTraffic, rest: TrafficSlice, tokens: Json
) -> list[Finding]:
    """Adds at most one suggestion of online learning to a proposer's findings, with no predicted gain.

    `rest` is the traffic that `traffic_findings` left unexplained.
    """
    proposer = served.proposer
    if (
        served.learns
        or proposer.get("method") not in _LEARNING_METHODS
        or proposer.get("inside_target")
        or any(each.cause == "draft_too_slow" for each in own)
    ):
        return own
    rate = served.rate(rest)
    mendable = ("weak_category", "draft_mismatch") if rate >= _HOPELESS_BELOW else ("weak_category",)
    if weak := next((each for each in own if each.cause in mendable and each.severity == "warning"), None):
        sentence = f"Learning may help {served.name} too, most of all on narrow traffic: {_LEARN}"
        return [_adding(each, sentence) if each is weak else each for each in own]
    cached = tokens["cached"] / max(1, tokens["prompt"])
    if (
        cached < _NARROW_FROM
        or rest.guesses < _ENOUGH_GUESSES
        or not _HOPELESS_BELOW <= rate < _ROOM_BELOW
        or rest.seconds < PAYS_FROM * served.seconds_after(rest, served.better_guesses(rate, _LEARNED_RATE))
    ):
        return own
    message = (
        f"The traffic may be narrow, since {cached:.0%} of its prompt tokens were cached, and {served.name} "
        f"has room to improve: its first guess is right {rate:.0%} of the time."
    )
    return [*own, Finding("could_learn", message, f"Learning may help: {_LEARN}", severity="info")]


def _adding(finding: Finding, sentence: str) -> Finding:
    return replace(finding, advice=f"{finding.advice} {sentence}")


def trainer_faults(learners: Json) -> Iterator[Finding]:
    """Reports the trainers' current state, whatever period is being diagnosed."""
    for name, each in learners.items():
        serving = f"version {each['version']}" if each["version"] else "the model as it came"
        meanwhile = f"Requests go on with {serving}."
        if each["state"] == "down":
            cause = f": {each['error']}" if each["error"] else "."
            advice = f"If it does not come back by itself, see the server's log. {meanwhile}"
            yield Finding("trainer_down", f"The trainer of {name} is down{cause}", advice)
        elif each["error"]:
            advice = f"Correct it; if the disk is full, make room in its `learn.folder`. {meanwhile}"
            yield Finding("trainer_error", f"The trainer of {name} has an error: {each['error']}", advice)
        elif (waited := each["giving_way_seconds"]) >= _STARVED_SECONDS:
            yield Finding(
                "trainer_starved",
                f"The trainer of {name} gets no idle time: it has given way to requests for "
                f"{waited / 60:.0f} minutes.",
                "Give it a device of its own: a whole GPU with `device: cuda` and `gpu_fraction: 1` under "
                f"`learn`, or on a CPU spare cores with `cpu_cores` there. {meanwhile}",
            )
