"""Estimates a trained head's speedup from its acceptance and measured pass times, and advises the user."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from engine.controller import cost_model
from engine.controller.costs import PassTimeCurve
from proposers.training.replay import ReplayResult

_MIN_SPEEDUP = 1.1  # Serving adds costs that are not timed here, so a smaller gain may vanish.
_MIN_LEAD = 1.05  # A head must beat the n-gram lookup by this factor, since a lookup needs no worker.
_ENOUGH_ROUNDS = 50
_GOOD_RATE = 0.7  # the acceptance rate of a well-trained head at each position


@dataclass(frozen=True, slots=True)
class SpeedupEstimate:
    """Whether a head is worth serving. The fields are keys of `outrider train --json`."""

    worth_serving: bool | None  # None if too few rounds were scored to tell
    predicted_speedup: float  # for one request, over plain decoding, at the best depth
    best_num_speculative_tokens: int
    lookup_speedup: float
    verdict: str
    advice: str


def estimate_speedup(
    head: ReplayResult, lookup: ReplayResult, pass_seconds: Mapping[int, float]
) -> SpeedupEstimate:
    costs = PassTimeCurve(pass_seconds, max(head.depth, lookup.depth) + 1)
    (speedup, depth), (ngram, _) = (_best(each, _rates(each), costs) for each in (head, lookup))
    rounds = head.acceptance.rounds
    figures = f"about {speedup:.2f}x the speed of plain decoding, where the ngram lookup gives {ngram:.2f}x"
    worth: bool | None = speedup >= max(_MIN_SPEEDUP, _MIN_LEAD * ngram)
    if rounds < _ENOUGH_ROUNDS:
        worth = None
        verdict = f"It is too early to say whether this head is worth serving: {rounds} rounds were scored."
        advice = "Train into a new folder, with more prompts and more --minutes."
    elif worth:
        verdict = f"This head is worth serving: on this device it gives one request {figures}."
        advice = "That is an estimate. `outrider bench` measures it on the running server."
    else:
        verdict = f"This head is not worth serving: on this device it gives one request {figures}."
        advice = _advice(head, ngram, costs)
    return SpeedupEstimate(worth, speedup, depth, ngram, verdict, advice)


def _advice(head: ReplayResult, ngram: float, costs: PassTimeCurve) -> str:
    lookup = """Serve with --speculative-config '{"method": "ngram"}' instead."""
    now = lookup if ngram >= _MIN_SPEEDUP else "Serve without it."
    good, _ = _best(head, cost_model.geometric(_GOOD_RATE, head.depth), costs)
    if good < max(_MIN_SPEEDUP, _MIN_LEAD * ngram):
        return (
            f"{now} More training is unlikely to help: a head that is right {_GOOD_RATE:.0%} of the time "
            f"would give {good:.2f}x here."
        )
    return (
        f"{now} Its first guess is right {sum(_rates(head)[:1]):.0%} of the time, and {_GOOD_RATE:.0%} would "
        f"give {good:.2f}x. To get nearer, train on more prompts in a new folder, or raise --minutes."
    )


def _rates(scored: ReplayResult) -> list[float]:
    return [count / scored.acceptance.rounds for count in scored.acceptance.accepted_per_position]


def _best(scored: ReplayResult, rates: Sequence[float], costs: PassTimeCurve) -> tuple[float, int]:
    """Returns the highest speedup of any depth, and that depth. A round with no draft costs a plain pass."""
    drafting = scored.acceptance.drafts / max(1, scored.acceptance.rounds)
    model = cost_model.RoundCostModel(
        costs, draft_pass_seconds=lambda _: scored.seconds / scored.depth / max(drafting, 1e-9)
    )
    chains = [1 + drafting * (cost - 1) for cost in model.chain_costs(1, 1, scored.depth)]
    depth = max(range(1, scored.depth + 1), key=lambda depth: cost_model.speedup(rates, chains, depth))
    return cost_model.speedup(rates, chains, depth), depth
