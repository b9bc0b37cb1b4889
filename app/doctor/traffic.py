"""Causes that lie in the requests. Each shows as a kind of request on which guesses are worse."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from app.doctor.costs import Json
from app.doctor.diagnosis import Finding

USUAL_RATE = 0.7  # of a draft that suits its target and its text
_FEWEST_GUESSES = 25
Gain = Callable[[float, float], float]  # from one hit rate to another


@dataclass(frozen=True, slots=True)
class Kind:
    rounds: float
    guesses: float
    right: float

    @classmethod
    def of(cls, parts: Iterable[Json]) -> "Kind":
        listed = list(parts)
        return cls(*(sum(part[key] for part in listed) for key in ("num_rounds", "guesses", "right_guesses")))

    @property
    def rate(self) -> float:
        return self.right / max(1, self.guesses)

    def less(self, part: "Kind") -> "Kind":
        return Kind(self.rounds - part.rounds, self.guesses - part.guesses, self.right - part.right)

    def worse_than(self, other: "Kind", factor: float) -> bool:
        """By that factor, and by more than chance would explain."""
        if min(self.guesses, other.guesses) < _FEWEST_GUESSES:
            return False
        pooled = (self.right + other.right) / (self.guesses + other.guesses)
        spread = math.sqrt(pooled * (1 - pooled) * (1 / self.guesses + 1 / other.guesses))
        return self.rate < factor * other.rate and other.rate - self.rate > 3 * spread


def traffic_findings(view: Json, gain: Gain) -> list[Finding]:
    whole, by = Kind.of([view["speculation"]]), view["breakdowns"]
    found = [*_random(by["prompt"], whole, gain)]
    found += [*_temperature(by["temperature"], whole, gain), *_context(view, whole, gain)]
    for tag, part in by["tag"].items():
        weak = Kind.of([part])
        explained = any(abs(kind.rounds - weak.rounds) <= 0.25 * weak.rounds for _, kind in found)
        if weak.worse_than(rest := whole.less(weak), 0.65) and not explained:
            message = f"Requests tagged {tag!r} are guessed badly: {_compared(weak, rest)}."
            advice = (
                "Train a head on such prompts with `outrider train`, or pick another proposer for them with "
                "speculation.method. At a fixed depth, turn speculation off for them."
            )
            setting = {"speculation": {"num_speculative_tokens": "auto"}}
            found.append(
                (Finding("weak_category", message, advice, setting, gain(weak.rate, rest.rate)), weak)
            )
    return [finding for finding, _ in found]


def _compared(weak: Kind, rest: Kind) -> str:
    others = f", against {rest.rate:.0%} on the others" * (rest.guesses >= _FEWEST_GUESSES)
    return f"the first guess is right {weak.rate:.0%} of the time{others}"


def _usual(rest: Kind) -> float:
    return rest.rate if rest.guesses >= _FEWEST_GUESSES else USUAL_RATE


def _bound(band: str) -> float:
    return math.inf if band.startswith(">") else float(band.removeprefix("<="))


def _random(kinds: Json, whole: Kind, gain: Gain) -> Iterator[tuple[Finding, Kind]]:
    random = Kind.of([kinds["random"]] if "random" in kinds else [])
    rest = whole.less(random)
    if random.rounds >= 0.3 * whole.rounds or random.worse_than(rest, 0.65):
        message = (
            f"{random.rounds / whole.rounds:.0%} of the work is on prompts of random tokens, "
            "as load generators "
            f"send by default. Acceptance on them says nothing about real text: {_compared(random, rest)}."
        )
        advice = "Measure with real prompts, such as with `outrider bench --prompts FILE`."
        yield Finding("random_prompts", message, advice, {}, gain(random.rate, _usual(rest))), random


def _temperature(bands: Json, whole: Kind, gain: Gain) -> Iterator[tuple[Finding, Kind]]:
    for above in (1.0, 0.5):
        hot = Kind.of(part for band, part in bands.items() if _bound(band) > above)
        rest = whole.less(hot)
        alone = above >= 1 and rest.guesses < _FEWEST_GUESSES <= hot.guesses and hot.rate < 0.55
        if alone or hot.worse_than(rest, 0.8):
            message = f"A temperature above {above:g} makes tokens hard to guess: {_compared(hot, rest)}."
            advice = "Where the answers allow it, lower the temperature, or cut the tail with top_p or min_p."
            setting = {"temperature": 0.7 if above >= 1 else 0.3}
            yield Finding("high_temperature", message, advice, setting, gain(hot.rate, _usual(rest))), hot
            return


def _context(view: Json, whole: Kind, gain: Gain) -> Iterator[tuple[Finding, Kind]]:
    bands = view["breakdowns"]["context_length"]
    if (beyond := view["fallbacks"].get("draft_context", 0)) >= 0.15 * whole.rounds:
        message = (
            f"In {min(1, beyond / whole.rounds):.0%} of rounds the request is longer than the "
            "draft's context."
        )
        advice = (
            "Raise the proposer's max_model_len and kv_cache_tokens, or choose a draft with a longer context."
        )
        yield Finding("long_context", message, advice, {}, gain(0.0, _usual(whole))), Kind(beyond, 0, 0)
        return
    splits = [
        (b, Kind.of(part for band, part in bands.items() if _bound(band) > b)) for b in map(_bound, bands)
    ]
    if collapses := [(b, long) for b, long in splits if long.worse_than(whole.less(long), 0.65)]:
        bound, long = max(collapses, key=lambda split: whole.less(split[1]).rate - split[1].rate)
        rest = whole.less(long)
        message = f"Acceptance collapses past {bound:.0f} tokens of context: {_compared(long, rest)}."
        advice = (
            "Choose a draft that was trained on long texts, or add `suffix`. Until then, "
            f"max_model_len {bound:.0f} on the proposer spares it the longer requests."
        )
        yield (
            Finding(
                "long_context", message, advice, {"max_model_len": int(bound)}, gain(long.rate, rest.rate)
            ),
            long,
        )
