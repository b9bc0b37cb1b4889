"""Decides when the router sends its requests' outputs."""

from collections.abc import Iterable

from engine.requests.request import Output, Request

# A busy ingress joins a stream's tokens into chunks that are further apart than this.
_SECONDS_PER_REQUEST, _LONGEST_SECONDS = 0.001, 0.05


class OutputPacer:
    """In a large batch of quick rounds, a request's tokens of several rounds are one output.

    That saves most of the router's and the ingress's work for each token. A first token and an ending are
    never held.
    """

    def __init__(self) -> None:
        self._held: dict[str, Request] = {}
        self._sent_at = 0.0

    def take(self, advanced: Iterable[Request], now: float, may_hold: bool) -> list[tuple[str, Output]]:
        """Returns the outputs that are due. It `may_hold` others only if a further round is under way."""
        self._held |= {request.id: request for request in advanced}
        pause = min(_LONGEST_SECONDS, _SECONDS_PER_REQUEST * (len(self._held) - 1))
        if may_hold and now < self._sent_at + pause:
            due = [self._held.pop(i) for i in [i for i, request in self._held.items() if request.ending]]
        else:
            due, self._held, self._sent_at = list(self._held.values()), {}, now
        return [(request.id, output) for request in due if (output := request.output())]

    def forget(self, request_id: str) -> None:
        self._held.pop(request_id, None)
