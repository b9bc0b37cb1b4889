"""The router's handle on one proposer: which tokens it has been sent, its costs and its acceptance rates."""

from collections import defaultdict
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, replace

from engine.contracts import DRAFT_CONTEXT, DRAFT_LOST, Proposer, ProposerChannel
from engine.controller.acceptance import AcceptanceEstimate, Persistence
from engine.controller.costs import Overheads, PassCosts
from engine.errors import DraftLostError
from engine.logs import logger
from engine.messages import FRESH_ROWS, Ask, Budget, Proposal, Sampling
from engine.requests.request import Depth, Request
from engine.stats.counts import CONTEXT_BOUNDS, band
from engine.tree import MAX_DEPTH, Tree

_RETRY_AFTER_TOKENS = 16  # how long a request goes without a proposer that had no memory for it
_PREFILL_ROWS = 2 * FRESH_ROWS  # per request; a first pass with more rows is a prefill
_DEADLINE_SECONDS = 1.0  # added to a multiple of a call's expected time
_FREE = {1: 0.0}  # the pass costs of a lookup proposer, which has no model
_SUSPECT_FAILURES = 2  # After this many failed calls in a row, a request is suspected of causing them.
_CULPRIT_TOKENS = 256  # how long a suspect that fails again goes without the proposer; then 4 times longer
LOOKUP_TOKENS = 8192  # A lookup indexes a long text in slices of this size, and under two slices per round.
_LEAST_SLICE = 512  # A shorter slice is charged as this many tokens, since each of its tokens costs more.
_PREFILL_ONLY = Budget(depth=0)


class LocalChannel:
    """The `ProposerChannel` to a proposer that runs in the router's own process."""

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
class HandleOptions:
    name: str
    method: str
    depth: Depth = "auto"
    share: tuple[float, float] = (0.0, 1.0)  # It serves the requests whose `share_draw` is in this range.
    ahead: bool = False  # whether it drafts ahead while the target verifies
    greedy: bool = False  # set if the target's sampling noise cannot be shared
    needs_prediction: bool = False  # whether it serves only requests that have a `prediction`


@dataclass(slots=True)
class ProposerProgress:
    """What a handle tracks for one request."""

    acceptance: AcceptanceEstimate
    sampling: Sampling  # as sent to the proposer
    sent: int = 0  # tokens sent to the proposer
    behind: int = 0  # tokens sent, but not yet prefilled
    asked_at: int = 0  # the request's length when the proposer last guessed for it
    failures: int = 0  # failed calls since the request's last tree
    refused: tuple[str, int] | None = None  # a fallback's cause, and the request length at which to retry


class ProposerHandle:
    """Calls one proposer with each request's new tokens, handles its failures and tracks its acceptance."""

    def __init__(self, options: HandleOptions, channel: ProposerChannel) -> None:
        self.options, self.name = options, options.name
        self._progress: dict[str, ProposerProgress] = {}
        self._suspects: set[str] = set()
        overall = AcceptanceEstimate(memory=500)
        self._by_context: defaultdict[str, AcceptanceEstimate] = defaultdict(
            lambda: AcceptanceEstimate(memory=200, wider=overall)
        )
        self._persistence = Persistence()
        self.connect(channel)

    def connect(self, channel: ProposerChannel) -> None:
        """Switches to a new channel. Its proposer holds no requests, so all tokens will be sent again."""
        if held := [request_id for request_id, progress in self._progress.items() if progress.sent]:
            self.channel.release(held)
        self.channel: ProposerChannel = channel
        self.info, self.runs_model = channel.info, channel.info.runs_model
        self.costs = PassCosts(self.info.pass_seconds if self.runs_model else _FREE, self.info.max_rows)
        self.overhead = Overheads()  # seconds of a call outside the model's passes
        self.expected_seconds = 0.0  # of the latest call
        for progress in self._progress.values():
            progress.sent = progress.behind = 0

    def time_call(self, seconds: float, proposal: Proposal) -> None:
        if proposal.passes:
            self.overhead.observe(
                len(proposal.trees) + len(proposal.behind), seconds - sum(own for _, own in proposal.passes)
            )

    def prefill_seconds(self, proposal: Proposal) -> float:
        """Returns the time that a call spent on prefill, which says nothing about the next round's cost."""
        asked = len(proposal.trees) + len(proposal.behind)
        if not (self.runs_model and proposal.passes) or proposal.passes[0][0] <= _PREFILL_ROWS * asked:
            return 0.0
        return max(0.0, proposal.passes[0][1] - self.costs(asked))

    def depth_for(self, request: Request) -> Depth:
        """Returns the request's draft depth with this proposer, or 0 if the proposer does not serve it."""
        asked, options = request.speculation, self.options
        if options.needs_prediction and not request.prediction:
            return 0
        if asked.method is not None:
            serves = asked.method in (options.method, self.name)
        else:
            serves = options.share[0] <= request.share_draw < options.share[1]
        return 0 if not serves else options.depth if asked.depth is None else asked.depth

    def progress(self, request: Request) -> ProposerProgress:
        progress = self._progress.get(request.id)
        if progress is None:
            sampling = replace(request.sampling, temperature=0.0) if self.options.greedy else request.sampling
            progress = self._progress[request.id] = ProposerProgress(
                AcceptanceEstimate(40, self._wider(request)), sampling
            )
        return progress

    def estimate(self, request: Request) -> tuple[float, float]:
        """Returns a request's `Budget.rate` and `trust`, rounded so that many requests can share a budget."""
        own, share = self.progress(request).acceptance, self._persistence.share
        assert own.wider
        rate = own.wider.rate + share * own.departure[0]
        trust = own.wider.trust + share * own.departure[1]
        return min(99, max(0, round(100 * rate))) / 100, max(1, round(100 * trust)) / 100

    def record(self, request: Request, tries: int, hits: int, claimed: float) -> None:
        """Records how many top guesses were checked and were right, and the sum of their confidences."""
        record = wider = self._wider(request)
        if progress := self._progress.get(request.id):  # An ended request has none.
            record, progress.acceptance.wider = progress.acceptance, wider
            self._persistence.record(record.departure[0], tries, hits - tries * wider.rate)
        record.record(tries, hits, claimed)

    def _wider(self, request: Request) -> AcceptanceEstimate:
        return self._by_context[band(len(request.tokens), CONTEXT_BOUNDS)]

    def num_uncomputed(self, request: Request) -> int:
        progress = self.progress(request)
        return len(request.tokens) - progress.sent + progress.behind if self.info.reads_text else 1

    def fallback_cause(self, request: Request) -> str | None:
        """Returns why the proposer cannot draft for this request now, or None if it can."""
        limit, progress = self.info.max_model_len, self.progress(request)
        if not self.channel.available:
            return DRAFT_LOST
        if limit is not None and len(request.tokens) >= limit:
            if progress.sent:
                self.channel.release([request.id])
                progress.sent = 0
            return DRAFT_CONTEXT
        return progress.refused[0] if progress.refused and len(request.tokens) < progress.refused[1] else None

    def propose(self, budgets: Mapping[Request, Budget]) -> Awaitable[Proposal]:
        """Sends the call at once, so that the router can do other work before it awaits the proposal."""
        asked = self._one_suspect(budgets) if self._suspects else budgets
        asks = [self._ask(*each) for each in asked.items()] if self.runs_model else self._slices(asked)
        self.expected_seconds = self._expect_seconds(asks)
        call = self.channel.propose(asks, _DEADLINE_SECONDS + 4 * self.expected_seconds)
        return self._receive(asked, call)

    def _one_suspect(self, budgets: Mapping[Request, Budget]) -> Mapping[Request, Budget]:
        """Leaves out all suspects but the first, so that a further failure shows which is at fault."""
        spared = set([request for request in budgets if request.id in self._suspects][1:])
        return {request: budget for request, budget in budgets.items() if request not in spared}

    def _slices(self, budgets: Mapping[Request, Budget]) -> list[Ask]:
        """Builds a lookup's asks. It blocks the router, so it gets long texts in slices, the shortest first.

        A request decodes without this proposer until its whole text has been indexed.
        """
        asks, behind, allowance = [], {}, LOOKUP_TOKENS
        for request, budget in budgets.items():
            if (unsent := len(request.tokens) - self.progress(request).sent) <= MAX_DEPTH + 1:
                asks.append(self._ask(request, budget))
            else:
                behind[request] = unsent
        for request in sorted(behind, key=behind.__getitem__):
            if allowance <= 0:
                break
            budget = budgets[request] if behind[request] <= LOOKUP_TOKENS else _PREFILL_ONLY
            asks.append(self._ask(request, budget, LOOKUP_TOKENS))
            allowance -= max(_LEAST_SLICE, behind[request])
        return asks

    def _record_failure(self, budgets: Mapping[Request, Budget]) -> Proposal:
        for request in budgets:
            if progress := self._progress.get(request.id):
                progress.failures += 1
                if progress.failures >= _SUSPECT_FAILURES:
                    self._suspects.add(request.id)
                if (tries := progress.failures - _SUSPECT_FAILURES) > 0:
                    progress.refused = DRAFT_LOST, len(request.tokens) + _CULPRIT_TOKENS * 4 ** (tries - 1)
                if not self.runs_model:  # A lookup's state was released. A worker reports its own losses.
                    progress.sent = 0
        return Proposal({}, {request.id: DRAFT_LOST for request in budgets})

    async def _receive(self, budgets: Mapping[Request, Budget], call: Awaitable[Proposal]) -> Proposal:
        try:
            proposal = await call
        except DraftLostError:
            return self._record_failure(budgets)
        except Exception:
            if self.runs_model:
                raise
            logger.exception("The proposer %r failed; decoding goes on without it", self.name)
            self.channel.release([request.id for request in budgets])
            return self._record_failure(budgets)
        for request, budget in budgets.items():
            if progress := self._progress.get(request.id):
                progress.behind, progress.asked_at = proposal.behind.get(request.id, 0), len(request.tokens)
                # Only a tree clears a suspect. A fallback, such as from a restarted worker, proves nothing.
                if progress.failures and budget.depth and request.id in proposal.trees:
                    progress.failures = 0
                    self._suspects.discard(request.id)
                if cause := proposal.fallbacks.get(request.id):
                    wait = 0 if cause == DRAFT_LOST else _RETRY_AFTER_TOKENS
                    progress.sent, progress.refused = 0, (cause, len(request.tokens) + wait)
        if self.runs_model:
            for rows, seconds in proposal.passes:
                self.costs.observe(rows, seconds)
        return proposal

    def expect(self, prefilling: Sequence[Request], trees: Mapping[str, Tree]) -> None:
        asks = [
            self._ask(r, _PREFILL_ONLY)
            for r in prefilling
            if not (self.progress(r).sent or self.fallback_cause(r) or r.id in self._suspects)
        ]
        if self.channel.available and (asks or trees):
            self.channel.expect(asks, trees)

    def release(self, ids: Sequence[str]) -> None:
        self._suspects.difference_update(ids)
        held = [i for i in ids if (progress := self._progress.pop(i, None)) and progress.sent]
        if held:
            self.channel.release(held)

    def _ask(self, request: Request, budget: Budget, most: int | None = None) -> Ask:
        progress = self.progress(request)
        start = progress.sent
        tokens = tuple(request.tokens[start : most and start + most])
        progress.sent += len(tokens)
        return Ask(
            request.id, start, tokens, request.prompt_length, progress.sampling, budget, request.target_draft
        )

    def _expect_seconds(self, asks: Sequence[Ask]) -> float:
        if not self.runs_model or self.info.inside_target:
            return 0.0
        info, rows = self.info, len(asks)
        if info.reads_text:
            rows = sum([len(ask.tokens) + self._progress[ask.id].behind for ask in asks])
        passes = max([4 if ask.budget.prices and ask.budget.depth > 4 else ask.budget.depth for ask in asks])
        return self.costs(min(rows, info.max_rows + FRESH_ROWS * len(asks))) + passes * self.costs(len(asks))
