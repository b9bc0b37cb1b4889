"""Finds the request that makes a proposer fail, so that the other requests can go on with that proposer."""

from collections.abc import Iterable, Mapping

from engine.messages import Budget
from engine.requests.request import Request

_SUSPECT_FAILURES = 2  # After this many failed calls in a row, a request is suspected of causing them.
_FIRST_BAN_TOKENS = 256  # A suspect that fails again decodes this many tokens without the proposer.
_BAN_GROWTH = 4  # Each further failure makes the ban this many times as long.


class Quarantine:
    """Counts each request's failed calls, and lets only one suspect into a call."""

    def __init__(self) -> None:
        self._failures: dict[str, int] = {}  # by request id, since the request's last tree
        self.suspects: set[str] = set()

    def with_one_suspect(self, budgets: Mapping[Request, Budget]) -> Mapping[Request, Budget]:
        """Leaves out all suspects but the first, so that a further failure shows which is at fault."""
        if not self.suspects:
            return budgets
        left_out = set([request for request in budgets if request.id in self.suspects][1:])
        return {request: budget for request, budget in budgets.items() if request not in left_out}

    def record_failure(self, request_id: str) -> int:
        """Returns how many tokens the request must now decode without the proposer."""
        failures = self._failures[request_id] = self._failures.get(request_id, 0) + 1
        if failures >= _SUSPECT_FAILURES:
            self.suspects.add(request_id)
        earlier_bans = failures - _SUSPECT_FAILURES - 1
        return int(_FIRST_BAN_TOKENS * _BAN_GROWTH**earlier_bans) if earlier_bans >= 0 else 0

    def clear(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids if self._failures else ():
            self._failures.pop(request_id, None)
            self.suspects.discard(request_id)
