"""The router's side of one proposer: what it has been sent, what it costs and how it has done."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from engine.contracts import DRAFT_CONTEXT, DRAFT_LOST, Proposer, ProposerChannel
from engine.errors import DraftLostError
from engine.messages import FRESH_ROWS, Ask, Budget, Proposal
from engine.rounds.beliefs import Hits
from engine.rounds.costs import PassCosts, follow
from engine.rounds.request import Depth, Request
from engine.stats.counts import CONTEXT_BOUNDS, band
from engine.tree import Tree

_RETRY_AFTER_TOKENS = 16  # for a request that a draft had no memory for
_DEADLINE_SECONDS = 1.0  # on top of a multiple of the expected time
_MOST_LOSSES = 3  # in a row; the request may be their cause, and goes on without this proposer


class LocalChannel:
    """A proposer in the router's own process."""

    available = True

    def __init__(self, proposer: Proposer) -> None:
        self.proposer, self.info = proposer, proposer.info

    async def propose(self, asks: Sequence[Ask], deadline: float) -> Proposal:
        return self.proposer.propose(asks)

    def expect(self, asks: Sequence[Ask], trees: Mapping[str, Tree]) -> None:
        self.proposer.expect(asks, trees)
        while self.proposer.work_ahead():
            pass

    def release(self, ids: Sequence[str]) -> None:
        self.proposer.release(ids)


@dataclass(frozen=True, slots=True)
class LinkOptions:
    name: str
    method: str
    depth: Depth = "auto"
    share: tuple[float, float] = (0.0, 1.0)  # it serves requests whose lot falls in this range
    ahead: bool = False  # whether it works while the target does
    greedy: bool = False  # for a target whose noise it cannot share


@dataclass(slots=True)
class Progress:
    hits: Hits
    sent: int = 0
    behind: int = 0
    asked_at: int = 0  # the request's length when the proposer last guessed for it
    losses: int = 0
    refused: tuple[str, int] | None = None  # a fallback's cause, and the length that it lasts until


class Link:
    def __init__(self, options: LinkOptions, channel: ProposerChannel) -> None:
        self.options, self.name = options, options.name
        self._progress: dict[str, Progress] = {}
        overall = Hits(memory=500)
        self._by_context: defaultdict[str, Hits] = defaultdict(lambda: Hits(memory=200, wider=overall))
        self.connect(channel)

    def connect(self, channel: ProposerChannel) -> None:
        """Turns to a proposer that holds none of the requests."""
        if held := [request_id for request_id, progress in self._progress.items() if progress.sent]:
            self.channel.release(held)
        self.channel: ProposerChannel = channel
        info = channel.info
        self.costs = PassCosts(info.pass_seconds, info.max_rows) if info.pass_seconds else None
        self.overhead = 0.0  # seconds of a call outside the model's passes
        for progress in self._progress.values():
            progress.sent = progress.behind = 0

    def time_call(self, seconds: float, proposal: Proposal) -> None:
        if proposal.passes:
            self.overhead = follow(self.overhead, seconds - sum(own for _, own in proposal.passes))

    def depth_for(self, request: Request) -> Depth:
        """0 where this proposer does not serve the request."""
        wish, (low, high) = request.speculation, self.options.share
        if wish.method is not None:
            serves = wish.method in (self.options.method, self.name)
        else:
            serves = low <= zlib.crc32(request.id.encode()) / 2**32 < high
        return 0 if not serves else self.options.depth if wish.depth is None else wish.depth

    def progress(self, request: Request) -> Progress:
        progress = self._progress.get(request.id) or self._progress.setdefault(
            request.id, Progress(Hits(memory=40))
        )
        progress.hits.wider = self._by_context[band(len(request.tokens), CONTEXT_BOUNDS)]
        return progress

    def unread(self, request: Request) -> int:
        progress = self.progress(request)
        return len(request.tokens) - progress.sent + progress.behind if self.channel.info.reads_text else 1

    def obstacle(self, request: Request) -> str | None:
        """Why the proposer cannot be asked about this request now."""
        limit, progress = self.channel.info.max_model_len, self.progress(request)
        if not self.channel.available or progress.losses >= _MOST_LOSSES:
            return DRAFT_LOST
        if limit is not None and len(request.tokens) >= limit:
            if progress.sent:
                self.channel.release([request.id])
                progress.sent = 0
            return DRAFT_CONTEXT
        return progress.refused[0] if progress.refused and len(request.tokens) < progress.refused[1] else None

    async def propose(self, budgets: Mapping[Request, Budget]) -> Proposal:
        deadline = _DEADLINE_SECONDS + 4 * self._expected_seconds(budgets)
        try:
            if not self.channel.available:
                raise DraftLostError
            proposal = await self.channel.propose([self._ask(*item) for item in budgets.items()], deadline)
        except DraftLostError:
            for request in budgets:
                if progress := self._progress.get(request.id):
                    progress.losses += 1
            return Proposal({}, {request.id: DRAFT_LOST for request in budgets})
        for request in budgets:
            if progress := self._progress.get(request.id):
                progress.behind, progress.asked_at = proposal.behind.get(request.id, 0), len(request.tokens)
                progress.losses = 0
                if cause := proposal.fallbacks.get(request.id):
                    wait = 0 if cause == DRAFT_LOST else _RETRY_AFTER_TOKENS
                    progress.sent, progress.refused = 0, (cause, len(request.tokens) + wait)
        if self.costs:
            for rows, seconds in proposal.passes:
                self.costs.observe(rows, seconds)
        return proposal

    def expect(self, prefilling: Sequence[Request], trees: Mapping[str, Tree]) -> None:
        asks = [
            self._ask(r, Budget(depth=0))
            for r in prefilling
            if not self.progress(r).sent and not self.obstacle(r)
        ]
        if self.channel.available and (asks or trees):
            self.channel.expect(asks, trees)

    def release(self, ids: Sequence[str]) -> None:
        held = [i for i in ids if (progress := self._progress.pop(i, None)) and progress.sent]
        if held:
            self.channel.release(held)

    def _ask(self, request: Request, budget: Budget) -> Ask:
        progress = self.progress(request)
        start, progress.sent = progress.sent, len(request.tokens)
        sampling = request.sampling
        if self.options.greedy:
            sampling = replace(sampling, temperature=0.0)
        if start and sampling.grammar:  # it is long, and the proposer has it
            sampling = replace(sampling, grammar=None)
        return Ask(request.id, start, tuple(request.tokens[start:]), request.prompt_length, sampling, budget)

    def _expected_seconds(self, budgets: Mapping[Request, Budget]) -> float:
        if not self.costs:
            return 0.0
        unread = min(sum(map(self.unread, budgets)), self.channel.info.max_rows + FRESH_ROWS * len(budgets))
        passes = max(min(budget.depth, 4) if budget.prices else budget.depth for budget in budgets.values())
        return self.costs(unread) + passes * self.costs(len(budgets))
