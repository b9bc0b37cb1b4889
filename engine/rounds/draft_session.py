"""The first rank's side of drafting: it keeps one proposer supplied with its requests' new tokens."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from engine.contracts import DRAFT_CONTEXT, ProposerChannel, ResidentDraft
from engine.errors import DraftLostError
from engine.messages import FRESH_ROWS, Ask, Budget, Proposal, Sampling
from engine.plans import DraftOrder
from engine.tree import Tree
from engine.tree_shape import TreeShape

_PREFILL_ONLY = Budget(depth=0)


@dataclass(slots=True)
class PlannedRequest:
    """The first rank's copy of a request, which is ahead of the router's while a plan runs."""

    id: str
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    max_length: int

    def ends_with(self, new: Sequence[int]) -> bool:
        return len(self.tokens) + len(new) >= self.max_length or not self.sampling.stop_token_ids.isdisjoint(
            new
        )


class DraftSession:
    """Calls one proposer, and remembers how many of each request's tokens it has been sent."""

    def __init__(self, channel: ProposerChannel) -> None:
        self.channel, self._max_length = channel, channel.info.max_model_len or 1 << 62
        self._sent: dict[str, int] = {}
        self._too_long: list[str] = []  # the requests that were left out of the latest call
        self._behind: Mapping[str, int] = {}  # the tokens that the latest call left to prefill

    def send(self, order: DraftOrder, budgets: Iterable[tuple[PlannedRequest, Budget]]) -> list[str]:
        """Starts a call, and returns the ids of the requests that it is for."""
        asks, self._too_long = [], []
        for request, budget in budgets:
            if len(request.tokens) < self._max_length:
                asks.append(self._ask(order, request, budget))
            else:
                self._too_long.append(request.id)
        self.release(self._too_long)
        self.channel.send(asks)
        return [ask.id for ask in asks] + self._too_long

    def receive(self, seconds: float) -> Proposal | None:
        """Returns None if the proposer has failed, or has not answered within `seconds`."""
        try:
            proposal = self.channel.receive(seconds)
        except DraftLostError:
            return None
        self._behind = proposal.behind
        for request_id in proposal.fallbacks:
            self._sent.pop(request_id, None)
        if self._too_long:
            return replace(
                proposal, fallbacks={**proposal.fallbacks, **dict.fromkeys(self._too_long, DRAFT_CONTEXT)}
            )
        return proposal

    def can_catch_up(self, requests: Iterable[PlannedRequest]) -> bool:
        """Whether one pass would prefill all that the proposer is known to lack of these requests."""
        sent, behind, lacking = self._sent, self._behind, 0
        for each in requests:
            if len(each.tokens) >= self._max_length:
                return False
            lacking += max(0, len(each.tokens) - sent.get(each.id, 0) + behind.get(each.id, 0) - FRESH_ROWS)
        return lacking <= self.channel.info.max_rows

    def begin_resident(
        self, order: DraftOrder, requests: Iterable[PlannedRequest], shape: TreeShape, guesses: int
    ) -> ResidentDraft | None:
        asks = [self._ask(order, each, _PREFILL_ONLY) for each in requests]
        self._behind = {}
        return self.channel.begin_resident(asks, shape, guesses)

    def end_resident(self, requests: Iterable[PlannedRequest]) -> None:
        """Notes that the batch has been given every verdict of its requests."""
        self.channel.end_resident()
        self._sent |= {each.id: len(each.tokens) for each in requests if each.id in self._sent}

    def expect(self, order: DraftOrder, prompts: Iterable[PlannedRequest], trees: Mapping[str, Tree]) -> None:
        asks = [self._ask(order, each, _PREFILL_ONLY) for each in prompts if each.id not in self._sent]
        if asks or trees:
            self.channel.expect(asks, trees)

    def release(self, ids: Collection[str]) -> None:
        if held := [request_id for request_id in ids if self._sent.pop(request_id, None)]:
            self.channel.release(held)

    def release_too_long(self, requests: Mapping[str, PlannedRequest]) -> None:
        """Frees the requests that have outgrown the proposer's context, which no plan asks for again."""
        self.release([i for i in self._sent if len(requests[i].tokens) >= self._max_length])

    def close(self) -> None:
        self.release(list(self._sent))
        self.channel.close()

    def _ask(self, order: DraftOrder, request: PlannedRequest, budget: Budget) -> Ask:
        start, tokens = self._sent.get(request.id, 0), request.tokens
        self._sent[request.id] = len(tokens)
        sampling = replace(request.sampling, temperature=0.0) if order.greedy else request.sampling
        return Ask(request.id, start, tuple(tokens[start:]), request.prompt_length, sampling, budget)
