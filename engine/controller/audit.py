"""Checks the controller against the clock: it adds up the time that speculation has really saved or lost.

The cost model decides what to draft, but drafting stops while the measured loss is above a limit. Every round
forgives `_TRIAL_SHARE` of its time, so whatever the model gets wrong, `auto` loses little more than that
share. Each load has its own account, so that a loss on a full batch does not hold back a single request. The
gain or loss of a round that drafts for a fixed depth or an urgent request is not counted.

A *check* is a round that is kept plain on purpose, to time plain decoding.
"""

import math
from dataclasses import dataclass

from engine.controller.attribution import RoundAttribution
from engine.controller.decisions import RoundDecisions
from engine.controller.timing import LARGE_BATCH, MeasuredRound, TimingEstimator

_TRIAL_SHARE = 0.01  # of the time, which may be lost on finding out whether speculation pays

# These amounts of time are in plain rounds.
_LEAST_LOSS_LIMIT = 1.5
_NOISE_OF_ONE_REQUEST = 10  # what one request may lose by bad luck alone
_MOST_SAVED_ROUNDS = 24  # Older gains are forgotten, so that they cannot hide a long loss.
_MOST_PROBE_LOSS = 4
_MOST_LOSS_IN_A_ROUND = 3  # One stall of the host must not stop speculation for long.

_AMORTISED_SHARE = 0.04  # Each round is charged this share of the drafts' prefill that is still uncharged.
_MARGINAL_SPEEDUP = 1.2  # Below this speedup, checks stay frequent.
_USUAL_CHECK, _LATEST_CHECK = 40, 320  # rounds with drafts, after which a plain round is timed
# Each load is first checked this soon, since the profile run at start had one request and a busy host.
_FIRST_CHECK, _FIRST_CHECK_OF_LARGE_BATCH = 10, 3
# A check gives up after this many rounds that are not plain. The first rank may have begun two drafted
# rounds before a revised plan reaches it, and a grammar can go on forcing tokens.
_CHECK_TRIES = 6
# It gives up sooner beside a request with its own depth, or an urgent one, since that keeps drafting anyway.
_EXEMPT_CHECK_TRIES = 2


@dataclass(slots=True)
class LoadAccount:
    """How far speculation is ahead of plain decoding at about one batch size, in plain rounds."""

    loss_limit: float
    check_interval: int  # It doubles with each check.
    saved_rounds: float = 0.0  # It is negative after a loss.
    saved_rounds_without_prefill: float = 0.0  # the same, if the drafts' prefill had been free
    unamortised_prefill_seconds: float = 0.0
    rounds_since_plain: int = 0
    check_tries: int = 0

    @property
    def may_draft(self) -> bool:
        return self.saved_rounds_without_prefill > -self.loss_limit

    @property
    def may_prefill(self) -> bool:
        """A draft's prefill pays only later, so no more begins while the earlier ones have not paid."""
        return self.saved_rounds > -self.loss_limit

    def may_probe(self, cost_in_rounds: float) -> bool:
        """Whether a probe is affordable. Once the savings are at their cap, a probe of any cost is."""
        spendable = min(self.saved_rounds + self.loss_limit, max(0.0, self.saved_rounds) + _MOST_PROBE_LOSS)
        return cost_in_rounds <= spendable or self.saved_rounds >= _MOST_SAVED_ROUNDS

    def wants_plain_round(self, speedup: float) -> bool:
        """Plain rounds are timed now and then, and often near break-even, so that the comparison is real."""
        longest_interval = _USUAL_CHECK if speedup < _MARGINAL_SPEEDUP else _LATEST_CHECK
        return self.rounds_since_plain >= min(self.check_interval, longest_interval)

    def count_round(self, is_plain: bool, was_check: bool, is_exempt: bool) -> None:
        self.rounds_since_plain += 1
        self.check_tries += was_check
        most_tries = _EXEMPT_CHECK_TRIES if was_check and is_exempt else _CHECK_TRIES
        if is_plain or self.check_tries >= most_tries:
            if was_check:
                self.check_interval = min(_LATEST_CHECK, 2 * self.check_interval)
            self.rounds_since_plain = self.check_tries = 0

    def record(
        self, round_seconds: float, plain_seconds: float, saved_seconds: float, draft_prefill_seconds: float
    ) -> None:
        """`saved_seconds` does not count the drafts' prefill, which is charged over the following rounds."""
        credited_seconds = saved_seconds + _TRIAL_SHARE * round_seconds
        charged_seconds = _AMORTISED_SHARE * (self.unamortised_prefill_seconds + draft_prefill_seconds)
        self.unamortised_prefill_seconds += draft_prefill_seconds - charged_seconds
        self.saved_rounds_without_prefill = min(
            _MOST_SAVED_ROUNDS, self.saved_rounds_without_prefill + credited_seconds / plain_seconds
        )
        self.saved_rounds = min(
            _MOST_SAVED_ROUNDS, self.saved_rounds + (credited_seconds - charged_seconds) / plain_seconds
        )


class Audit:
    """Keeps a `LoadAccount` for each power of two of the batch size."""

    def __init__(self, timing: TimingEstimator) -> None:
        self._timing = timing
        self._accounts = [
            LoadAccount(
                # Bad luck evens out with the square root of the number of requests.
                loss_limit=_LEAST_LOSS_LIMIT + _NOISE_OF_ONE_REQUEST / math.sqrt(batch_size),
                check_interval=_FIRST_CHECK_OF_LARGE_BATCH if batch_size >= LARGE_BATCH else _FIRST_CHECK,
            )
            for batch_size in [2**power for power in range(32)]
        ]

    def account(self, decisions: RoundDecisions) -> LoadAccount:
        return self._accounts[max(1, decisions.expected_batch_size).bit_length() - 1]

    def record(self, decisions: RoundDecisions, measured: MeasuredRound, cost: RoundAttribution) -> None:
        """Records what a round, with or without prefill, has saved against plain decoding."""
        account, plain_seconds = self.account(decisions), self._timing.plain_seconds(max(1, measured.batch))
        account.count_round(measured.is_plain, decisions.is_plain_check, decisions.is_exempt_from_audit)
        if measured.batch and not (decisions.speculating or measured.draft_prefill):
            return  # Requests that turn speculation off must not earn trials, for which the others would pay.
        saved_seconds = prefill_seconds = 0.0
        if not decisions.is_exempt_from_audit:  # A fixed depth or a priority is the user's own choice.
            prefill_seconds = measured.draft_prefill
            if measured.batch:
                saved_seconds = cost.saved_seconds(measured.tokens / measured.batch) + prefill_seconds
        saved_seconds = max(saved_seconds, -_MOST_LOSS_IN_A_ROUND * plain_seconds)
        account.record(measured.seconds, plain_seconds, saved_seconds, prefill_seconds)
