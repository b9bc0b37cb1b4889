"""Spends a small share of the time on proposers that are not being called, to see if they have got better.

A probe asks for one draft token. That times the proposer, and its guess is checked against the output.
"""

from collections.abc import Sequence

from engine.controller.audit import Audit
from engine.controller.decisions import RoundDecisions
from engine.controller.proposer_handle import ProposerHandle
from engine.controller.timing import MeasuredRound, TimingEstimator
from engine.requests.request import Request

_PROBE_SHARE = 0.015  # of the time
_MOST_SAVED_ROUNDS = 6  # One request may bear all the saved time at once, so few rounds' worth is saved up.


class ProbeAllowance:
    """The time that has been saved up for probes. One probe may overdraw it."""

    def __init__(self, timing: TimingEstimator, audit: Audit) -> None:
        self._timing, self._audit, self._saved_seconds = timing, audit, 0.0

    def save_up(self, measured: MeasuredRound) -> None:
        most_seconds = _MOST_SAVED_ROUNDS * self._timing.plain_seconds(measured.batch)
        self._saved_seconds = min(most_seconds, self._saved_seconds + _PROBE_SHARE * measured.seconds)

    def spend(
        self, decisions: RoundDecisions, handle: ProposerHandle, declined: Sequence[Request]
    ) -> Request | None:
        """Pays for a probe of one of the `declined` requests and returns it, if any probe is affordable."""
        if self._saved_seconds < 0:
            return None
        account = self._audit.account(decisions)
        plain_seconds = self._timing.plain_seconds(len(decisions.requests))
        # A profile run on a busy host can make any probe seem too dear, so a draft's first is not judged.
        is_untimed = handle.runs_model and not handle.pass_seconds.is_observed
        for request in sorted(declined, key=handle.tokens_since_guess, reverse=True):
            seconds = handle.pass_seconds(handle.num_uncomputed(request)) + handle.call_seconds(
                1, self._timing
            )
            is_affordable = (
                account.may_probe(seconds / plain_seconds) and seconds < request.remaining * plain_seconds
            )
            # A proposer in the router cannot delay a round that has begun, so that probe costs nothing.
            if is_affordable and not (decisions.already_started and handle.runs_in_router):
                self._saved_seconds -= seconds
            if is_affordable or is_untimed:
                return request
        return None
