"""The router's handle on one proposer: how much of each request it has, its costs and its acceptance."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from engine.contracts import DRAFT_CONTEXT, DRAFT_LOST, Proposer
from engine.controller.acceptance import AcceptanceEstimate, ProposerAcceptance, RateAndTrust
from engine.controller.costs import Overheads, PassTimeCurve
from engine.controller.quarantine import Quarantine
from engine.controller.timing import TimingEstimator
from engine.logs import logger
from engine.messages import FRESH_ROWS, Ask, Budget, Proposal, ProposerInfo, Sampling
from engine.plans import DraftOrder, DraftReport
from engine.requests.request import Depth, Request
from engine.stats.counts import CONTEXT_BOUNDS, band
from engine.tree import MAX_DEPTH

_RETRY_AFTER_TOKENS = 16  # how long a request goes without a proposer that had no memory for it
# More new tokens than this for a request count as a prefill. One round with a deep tree can exceed
# `FRESH_ROWS`, so this is twice as many.
_PREFILL_ROWS = 2 * FRESH_ROWS
_DEADLINE_MULTIPLE = 4  # A call may take this multiple of its expected time, plus `_DEADLINE_SECONDS`.
_DEADLINE_SECONDS = 1.0
_USUAL_AUTO_DEPTH = 4  # The deadline expects this many passes of a draft that chooses its own depth.
_USUAL_TREE_NODES = 4  # An order states the cost of a node as the mean over a tree of this size.
_NO_PASS_SECONDS = {1: 0.0}  # the pass times of a lookup, which has no model
LOOKUP_TOKENS = 8192  # A lookup indexes a long text in slices of this size, and under two slices per round.
_LEAST_SLICE = 512  # A shorter slice is charged as this many tokens, since each of its tokens costs more.
_PREFILL_ONLY = Budget(depth=0)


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
    num_sent: int = 0  # the tokens that have been sent to the proposer
    num_behind: int = 0  # the tokens that have been sent, but not yet prefilled
    length_at_last_guess: int = 0
    fallback_cause: str = ""  # why the request goes without the proposer until it has `retry_length` tokens
    retry_length: int = 0


class ProposerHandle:
    """Builds the calls to one proposer, and learns from their outcomes.

    If the proposer runs in the router, as every lookup does, the handle calls it. A proposer in a worker is
    called by the target's first rank. The handle then issues orders, and follows the rank's reports.
    """

    def __init__(self, options: HandleOptions, proposer: Proposer | ProposerInfo) -> None:
        """`proposer` is one that runs in the router, or the description of one that runs in a worker."""
        self.options, self.name = options, options.name
        self.router_proposer = proposer if isinstance(proposer, Proposer) else None
        self.runs_in_router = self.router_proposer is not None
        self.available = True  # The router keeps this up to date.
        self.acceptance, self._quarantine = ProposerAcceptance(), Quarantine()
        self._progress: dict[str, ProposerProgress] = {}  # by request id
        self.connect(proposer.info if isinstance(proposer, Proposer) else proposer)

    def connect(self, info: ProposerInfo) -> None:
        """Starts afresh with a new worker, but keeps the acceptance estimates."""
        self.info, self.runs_model = info, info.runs_model
        self.is_lookup = self.runs_in_router and not self.runs_model
        self.pass_seconds = PassTimeCurve(
            info.pass_seconds if self.runs_model else _NO_PASS_SECONDS, info.max_rows
        )
        self.overhead = Overheads()  # seconds of a call outside the model's passes
        self.resend()

    def resend(self) -> None:
        """Notes that the proposer holds no requests, so that all tokens will be sent again."""
        for progress in self._progress.values():
            progress.num_sent = progress.num_behind = 0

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

    def estimate(self, request: Request) -> RateAndTrust:
        return self.acceptance.predict(self._progress_of(request).acceptance)

    def record_guesses(self, request: Request, tries: int, hits: int, confidence: float) -> None:
        """Records how many top guesses were checked and were right, and the sum of their confidences."""
        progress = self._progress.get(request.id)  # An ended request has none.
        estimate = progress.acceptance if progress else None
        self.acceptance.record(_kind_of(request), estimate, tries, hits, confidence)

    def num_uncomputed(self, request: Request) -> int:
        progress = self._progress_of(request)
        return len(request.tokens) - progress.num_sent + progress.num_behind if self.info.reads_text else 1

    def tokens_since_guess(self, request: Request) -> int:
        return len(request.tokens) - self._progress_of(request).length_at_last_guess

    def would_prefill(self, request: Request) -> bool:
        """Whether a call would send the proposer's model more of this request than a round adds."""
        num_unsent = len(request.tokens) - self._progress_of(request).num_sent
        return self.runs_model and self.info.reads_text and num_unsent > _PREFILL_ROWS

    def call_seconds(self, num_requests: int, timing: TimingEstimator) -> float:
        """The host's seconds for a call. The first rank waits a round trip for a proposer in the router."""
        return self.overhead(num_requests) + (timing.round_trip(num_requests) if self.runs_in_router else 0.0)

    def prefill_seconds(self, proposal: Proposal) -> float:
        """Returns the time that a call spent on prefill, which says nothing about the next round's cost."""
        if not (self.runs_model and proposal.passes):
            return 0.0
        if not (num_drafted := sum([bool(tree.tokens) for tree in proposal.trees.values()])):
            return proposal.seconds  # The call did nothing else.
        rows, seconds = proposal.passes[0]  # Only a call's first pass has committed tokens.
        return (
            max(0.0, seconds - self.pass_seconds(num_drafted)) if rows > _PREFILL_ROWS * num_drafted else 0.0
        )

    def check_fallback(self, request: Request) -> str | None:
        """Returns why the proposer cannot draft for this request now, or None if it can.

        If the request has outgrown the proposer's context, this also frees what the proposer holds of it.
        """
        limit, progress = self.info.max_model_len, self._progress_of(request)
        if not self.available:
            return DRAFT_LOST
        if limit is not None and len(request.tokens) >= limit:
            if progress.num_sent and self.router_proposer:  # The first rank does this for a worker.
                self.router_proposer.release([request.id])
            progress.num_sent = 0
            return DRAFT_CONTEXT
        return progress.fallback_cause if len(request.tokens) < progress.retry_length else None

    def propose(self, budgets: Mapping[Request, Budget]) -> Proposal:
        """Calls a proposer that runs in the router."""
        assert self.router_proposer
        asked = self._quarantine.with_one_suspect(budgets)
        asks = self._sliced_asks(asked) if self.is_lookup else [self._ask(*pair) for pair in asked.items()]
        try:
            proposal = self.router_proposer.propose(asks)
        except Exception:
            logger.exception("The proposer %r failed; decoding goes on without it", self.name)
            self.router_proposer.release([request.id for request in asked])
            return self._record_failure(asked)
        self._record_progress(asked, proposal)
        return proposal

    def issue_order(
        self,
        budgets: Mapping[Request, Budget],
        first_round_only: Collection[Request],
        corrections: Sequence[float],
        prefilling: Sequence[Request],
        target_pass_seconds: Callable[[float], float],
        has_urgent_requests: bool = False,
    ) -> DraftOrder:
        """Builds a plan's order for a proposer in a worker.

        One that drafts ahead is also given the prompts of `prefilling`, which then count as sent.
        """
        asked, options = self._quarantine.with_one_suspect(budgets), self.options
        distinct = {id(budget): budget for budget in asked.values()}
        index_of = {key: index for index, key in enumerate(distinct)}
        prompts = [
            request
            for request in (prefilling if options.ahead else ())
            if self.depth_for(request) and request.id not in self._quarantine.suspects
            if not (self._progress_of(request).num_sent or self.check_fallback(request))
        ]
        for request in prompts:
            self._progress_of(request).num_sent = len(request.tokens)
        batch_size = max(1, len(asked))
        plain_seconds = target_pass_seconds(batch_size)
        tree_seconds = target_pass_seconds(batch_size * (1 + _USUAL_TREE_NODES))
        return DraftOrder(
            budgets=list(distinct.values()),
            requests={request.id: index_of[id(budget)] for request, budget in asked.items()},
            first_round_only=frozenset([request.id for request in first_round_only if request in asked]),
            deadline=_DEADLINE_SECONDS + _DEADLINE_MULTIPLE * self._expected_seconds(asked),
            corrections=corrections,
            greedy=options.greedy,
            ahead=options.ahead,
            prompts=[request.id for request in prompts],
            plain_seconds=plain_seconds,
            node_seconds=(tree_seconds - plain_seconds) / _USUAL_TREE_NODES,
            has_urgent_requests=has_urgent_requests,
        )

    def receive(self, asked: Mapping[Request, Budget], report: DraftReport) -> Proposal:
        """Takes in the first rank's report of a call, before the verdicts of that round are committed."""
        for request in asked:
            self._progress_of(request).num_sent = len(request.tokens)
        if (proposal := report.proposal) is None:
            return self._record_failure(asked)
        self._record_progress(asked, proposal)
        for rows, seconds in proposal.passes if self.runs_model else ():
            self.pass_seconds.observe(rows, seconds)
        if proposal.passes:
            overhead_seconds = report.seconds - sum([seconds for _, seconds in proposal.passes])
            self.overhead.observe(len(proposal.trees) + len(proposal.behind), overhead_seconds)
        return proposal

    def release(self, ids: Sequence[str]) -> None:
        self._quarantine.clear(ids)
        held = [i for i in ids if (progress := self._progress.pop(i, None)) and progress.num_sent]
        if held and self.router_proposer:
            self.router_proposer.release(held)

    def _progress_of(self, request: Request) -> ProposerProgress:
        progress = self._progress.get(request.id)
        if progress is None:
            sampling = replace(request.sampling, temperature=0.0) if self.options.greedy else request.sampling
            estimate = self.acceptance.new_request_estimate(_kind_of(request))
            progress = self._progress[request.id] = ProposerProgress(estimate, sampling)
        return progress

    def _ask(self, request: Request, budget: Budget, max_tokens: int | None = None) -> Ask:
        """Builds the ask with the request's unsent tokens, which then count as sent."""
        progress = self._progress_of(request)
        start = progress.num_sent
        tokens = tuple(request.tokens[start : start + max_tokens if max_tokens else None])
        progress.num_sent += len(tokens)
        return Ask(
            request.id, start, tokens, request.prompt_length, progress.sampling, budget, request.target_draft
        )

    def _sliced_asks(self, budgets: Mapping[Request, Budget]) -> list[Ask]:
        """Builds a lookup's asks. It blocks the router, so it gets long texts in slices, the shortest first.

        A request decodes without this proposer until its whole text has been indexed.
        """
        asks, backlogs, token_budget = [], {}, LOOKUP_TOKENS
        for request, budget in budgets.items():
            num_unsent = len(request.tokens) - self._progress_of(request).num_sent
            if num_unsent <= MAX_DEPTH + 1:  # One round can add this many tokens.
                asks.append(self._ask(request, budget))
            else:
                backlogs[request] = num_unsent
        for request in sorted(backlogs, key=backlogs.__getitem__):
            if token_budget <= 0:
                break
            budget = budgets[request] if backlogs[request] <= LOOKUP_TOKENS else _PREFILL_ONLY
            asks.append(self._ask(request, budget, LOOKUP_TOKENS))
            token_budget -= max(_LEAST_SLICE, backlogs[request])
        return asks

    def _record_failure(self, budgets: Mapping[Request, Budget]) -> Proposal:
        for request in budgets:
            if progress := self._progress.get(request.id):
                if ban_tokens := self._quarantine.record_failure(request.id):
                    progress.fallback_cause = DRAFT_LOST
                    progress.retry_length = len(request.tokens) + ban_tokens
                if self.runs_in_router:  # `propose` has released its state. A worker reports its own losses.
                    progress.num_sent = 0
        return Proposal({}, {request.id: DRAFT_LOST for request in budgets})

    def _record_progress(self, budgets: Mapping[Request, Budget], proposal: Proposal) -> None:
        # Only a tree clears a suspect. A fallback, such as from a restarted worker, proves nothing.
        self._quarantine.clear(
            r.id for r, budget in budgets.items() if budget.depth and r.id in proposal.trees
        )
        for request in budgets:
            if progress := self._progress.get(request.id):
                progress.num_behind = proposal.behind.get(request.id, 0)
                progress.length_at_last_guess = len(request.tokens)
                if cause := proposal.fallbacks.get(request.id):
                    wait_tokens = 0 if cause == DRAFT_LOST else _RETRY_AFTER_TOKENS
                    progress.num_sent, progress.fallback_cause = 0, cause
                    progress.retry_length = len(request.tokens) + wait_tokens

    def _expected_seconds(self, budgets: Mapping[Request, Budget]) -> float:
        """The time of a call: one pass over the new tokens, and one for each level of the deepest tree."""
        if not (self.runs_model and budgets):
            return 0.0
        rows = min(sum(map(self.num_uncomputed, budgets)), self.info.max_rows + FRESH_ROWS * len(budgets))
        depths = [b.depth if b.is_fixed_depth else min(_USUAL_AUTO_DEPTH, b.depth) for b in budgets.values()]
        return self.pass_seconds(rows) + max(depths) * self.pass_seconds(len(budgets))


def _kind_of(request: Request) -> tuple[str, str]:
    """Requests with the same adapter and about the same context length have about the same acceptance."""
    return request.sampling.adapter, band(len(request.tokens), CONTEXT_BOUNDS)
