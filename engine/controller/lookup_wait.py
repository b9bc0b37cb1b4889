"""Decides whether the first rank should wait for the router's lookups before each pass.

A lookup's tree can only be verified if the rank stops and waits for it, which costs a round trip. The router
calls its lookups even when the rank does not wait, so that it always knows what waiting would have gained.
"""

from collections.abc import Sequence

from engine.controller.candidates import MUST_VERIFY
from engine.controller.decisions import RoundDecisions
from engine.controller.timing import TimingEstimator

_MOST_CREDIT_ROUNDS = 2  # The credit is capped at the time of this many plain rounds.
# Beside a draft model, a wait for lookups that takes at most this share of a round always pays.
_FREE_WAIT_SHARE = 0.02
_MOST_DRAFT_MODEL_TOKENS = 3.0  # the most that a draft model is expected to gain for a request in a round


class LookupWaitPolicy:
    """Keeps a credit of seconds, which lookups earn and round trips spend. The rank waits while it lasts."""

    def __init__(self, timing: TimingEstimator) -> None:
        self._timing, self._credit_seconds = timing, timing.plain_seconds(1)
        self._is_worth_waiting = True

    def should_wait(self, decisions: RoundDecisions) -> bool:
        return self._is_worth_waiting and _has_lookups(decisions)

    def observe(
        self, decisions: RoundDecisions, scores: Sequence[Sequence[float]], net_tokens: float
    ) -> None:
        """Takes each request's node scores, and what the best nodes gain in tokens after paying for rows."""
        if decisions.needs_router or not (decisions.requests and _has_lookups(decisions)):
            return
        plain_seconds = self._timing.plain_seconds(len(decisions.requests))
        wait_seconds = self._timing.round_trip(len(decisions.candidates))
        # A budget of depth 1 is a probe or an answer's end, and gains next to nothing.
        draft_model_rates = {
            request.id: budget.rate
            for budgets in decisions.worker_budgets.values()
            for request, budget in budgets.items()
            if budget.depth > 1
        }
        gained_tokens = net_tokens
        if draft_model_rates:
            gained_tokens = _tokens_beyond_draft_model(decisions, scores, draft_model_rates)
            wait_seconds -= _FREE_WAIT_SHARE * plain_seconds
        credit_seconds = self._credit_seconds + gained_tokens / decisions.token_rate - wait_seconds
        self._credit_seconds = min(max(0.0, credit_seconds), _MOST_CREDIT_ROUNDS * plain_seconds)
        self._is_worth_waiting = credit_seconds > 0


def _tokens_beyond_draft_model(
    decisions: RoundDecisions, scores: Sequence[Sequence[float]], draft_model_rates: dict[str, float]
) -> float:
    """The lookups' expected tokens, less what a draft model would give the same requests in any case."""
    names, gained_tokens = [handle.name for handle in decisions.budgets if handle.runs_in_router], 0.0
    for (request_id, candidates), node_scores in zip(decisions.candidates.items(), scores, strict=True):
        offers = [candidates.offers[name] for name in names if name in candidates.offers]
        nodes = {node for offer in offers for node in offer.confidences}
        # The remainder turns a node's score back into its chance.
        lookup_tokens = sum([node_scores[node] % MUST_VERIFY for node in nodes])
        # A chain without end would have rate / (1 - rate) tokens accepted.
        rate = draft_model_rates.get(request_id, 0.0)
        draft_model_tokens = min(_MOST_DRAFT_MODEL_TOKENS, rate / max(0.01, 1 - rate))
        gained_tokens += max(0.0, lookup_tokens - draft_model_tokens)
    return gained_tokens


def _has_lookups(decisions: RoundDecisions) -> bool:
    return any(handle.is_lookup for handle in decisions.budgets)
