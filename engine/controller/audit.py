"""Checks the controller against the clock: it adds up the time that speculation has really saved or lost.

The cost model decides what to draft, but only within these accounts. Whatever the model gets wrong, `auto`
therefore loses little more than `_TRIAL_SHARE` of the time. Each load has its own accounts, so that what
was lost on a full batch does not hold back a single request. Rounds that draft for a fixed depth or an
urgent request are not booked. A *check* is a round that is kept plain on purpose, to time plain decoding.
"""

from dataclasses import dataclass

_TRIAL_SHARE = 0.01  # of the time, which may be lost on finding out whether speculation pays
_LEAST_OVERDRAFT, _NOISE_OF_ONE_REQUEST, _MOST_SAVINGS = 1.5, 10, 24  # in plain rounds
_MOST_PROBE_OVERDRAFT = 4  # plain rounds
_DUE_SHARE = 0.04  # of the drafts' unbooked prefill, which each round has to repay
_MARGINAL_SPEEDUP = 1.2
_SOONEST_CHECK, _LATEST_CHECK = 40, 320  # rounds with drafts, after which a plain round is timed
_CHECK_TRIES = 2  # Drafts at hand, a request's own depth or a grammar can keep a round from being plain.


@dataclass(slots=True)
class LoadAccounts:
    """How many plain rounds speculation is ahead of plain decoding, at about one number of requests."""

    overdraft_limit: float  # what may be lost by bad luck, which evens out sooner in a larger batch
    balance_without_prefill: float = 0.0
    balance: float = 0.0
    unbooked_prefill: float = 0.0  # in seconds
    drafted_rounds: int = 0  # since the last plain round
    check_after: int = _SOONEST_CHECK  # It doubles with each check.
    check_tries: int = 0

    @property
    def may_draft(self) -> bool:
        return self.balance_without_prefill > -self.overdraft_limit

    @property
    def may_prefill(self) -> bool:
        """A draft's prefill is repaid only later, so none begins while the earlier ones are overdue."""
        return self.balance > -self.overdraft_limit

    def may_probe(self, rounds: float) -> bool:
        """Whether a probe that costs this many plain rounds is affordable. Full savings buy any one."""
        room = min(self.balance + self.overdraft_limit, max(0.0, self.balance) + _MOST_PROBE_OVERDRAFT)
        return rounds <= room or self.balance >= _MOST_SAVINGS

    def wants_plain_round(self, speedup: float) -> bool:
        """Plain rounds are timed now and then, and often near break-even, so that the comparison is real."""
        return self.drafted_rounds >= (_SOONEST_CHECK if speedup < _MARGINAL_SPEEDUP else self.check_after)

    def count_round(self, is_plain: bool, was_check: bool) -> None:
        self.drafted_rounds, self.check_tries = self.drafted_rounds + 1, self.check_tries + was_check
        if is_plain or self.check_tries >= _CHECK_TRIES:
            if was_check:
                self.check_after = min(_LATEST_CHECK, 2 * self.check_after)
            self.drafted_rounds = self.check_tries = 0

    def record(self, elapsed: float, plain: float, saved: float, prefill: float) -> None:
        """Takes a round's seconds, a plain round's, and what its trees saved and its drafts' prefill took."""
        earned = saved + _TRIAL_SHARE * elapsed
        due = _DUE_SHARE * (self.unbooked_prefill + prefill)
        self.unbooked_prefill += prefill - due
        self.balance_without_prefill = min(_MOST_SAVINGS, self.balance_without_prefill + earned / plain)
        self.balance = min(_MOST_SAVINGS, self.balance + (earned - due) / plain)


class Audit:
    def __init__(self) -> None:
        # Entry p is for about 2**p requests, and chance evens out with the square root of their number.
        self._accounts = [
            LoadAccounts(_LEAST_OVERDRAFT + _NOISE_OF_ONE_REQUEST / 2 ** (power / 2)) for power in range(32)
        ]

    def at(self, running: int) -> LoadAccounts:
        return self._accounts[max(1, running).bit_length() - 1]
