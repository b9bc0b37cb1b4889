"""The router's handle on one proposer: how far it has read each request, its costs and its acceptance."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from engine.contracts import DRAFT_CONTEXT, DRAFT_LOST, Proposer
from engine.controller.acceptance import AcceptanceEstimate, Persistence
from engine.controller.costs import Overheads, PassCosts
from engine.logs import logger
from engine.messages import FRESH_ROWS, Ask, Budget, Proposal, ProposerInfo, Sampling
from engine.plans import DraftOrder, DraftReport
from engine.requests.request import Depth, Request
from engine.stats.counts import CONTEXT_BOUNDS, band
from engine.tree import MAX_DEPTH

_RETRY_AFTER_TOKENS = 16  # how long a request goes without a proposer that had no memory for it
_PREFILL_ROWS = 2 * FRESH_ROWS  # per request; a first pass with more rows is a prefill
_DEADLINE_MULTIPLE, _DEADLINE_SECONDS = (
    4,
    1.0,
)  # A call may take this multiple of its expected time, plus this.
_USUAL_AUTO_DEPTH = 4
_FREE = {1: 0.0}  # the pass costs of a lookup proposer, which has no model
_SUSPECT_FAILURES = 2  # After this many failed calls in a row, a request is suspected of causing them.
_CULPRIT_TOKENS = 256  # how long a suspect that fails again goes without the proposer; then 4 times longer
LOOKUP_TOKENS = 8192  # A lookup indexes a long text in slices of this size, and under two slices per round.
_LEAST_SLICE = 512  # A shorter slice is charged as this many tokens, since each of its tokens costs more.
_TELLING_GUESSES = 8
_USUAL_NODES = 4
_MOST_KINDS = 1024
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
    sent: int = 0  # tokens sent to the proposer
    behind: int = 0  # tokens sent, but not yet prefilled
    asked_at: int = 0  # the request's length when the proposer last guessed for it
    failures: int = 0  # failed calls since the request's last tree
    refused: tuple[str, int] | None = None  # a fallback's cause, and the request length at which to retry


class ProposerHandle:
    """Orders one proposer's drafts, handles its failures and tracks its costs and acceptance.

    A lookup runs in the router, and the handle calls it. Any other proposer is called by the target's first
    rank, and the handle follows its progress by the rank's reports.
    """

    def __init__(self, options: HandleOptions, proposer: Proposer | ProposerInfo) -> None:
        """`proposer` is one that runs in the router, or the description of one that runs in a worker."""
        self.options, self.name = options, options.name
        self.local = proposer if isinstance(proposer, Proposer) else None
        self.available = True  # The router keeps this up to date.
        self._progress: dict[str, ProposerProgress] = {}
        self._suspects: set[str] = set()
        self._guesses, self._overall = 0, AcceptanceEstimate(memory=500)
        self._by_kind: dict[tuple[str, str], AcceptanceEstimate] = {}  # by adapter and context length
        self._persistence = Persistence()
        self.connect(proposer.info if isinstance(proposer, Proposer) else proposer)

    def connect(self, info: ProposerInfo) -> None:
        """Starts afresh with a new worker, but keeps the acceptance estimates."""
        self.info, self.runs_model = info, info.runs_model
        self.costs = PassCosts(info.pass_seconds if self.runs_model else _FREE, info.max_rows)
        self.overhead = Overheads()  # seconds of a call outside the model's passes
        self.resend()

    def resend(self) -> None:
        """Notes that the proposer holds no requests, so that all tokens will be sent again."""
        for progress in self._progress.values():
            progress.sent = progress.behind = 0

    def prefill_seconds(self, proposal: Proposal) -> float:
        """Returns the time that a call spent on prefill, which says nothing about the next round's cost."""
        if not (self.runs_model and proposal.passes):
            return 0.0
        if not (drafted := sum([bool(tree.tokens) for tree in proposal.trees.values()])):
            return proposal.seconds  # The call did nothing else.
        rows, seconds = proposal.passes[0]
        return max(0.0, seconds - self.costs(drafted)) if rows > _PREFILL_ROWS * drafted else 0.0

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
        self._guesses += tries
        estimate = wider = self._wider(request)
        if progress := self._progress.get(request.id):  # An ended request has none.
            estimate, progress.acceptance.wider = progress.acceptance, wider
            self._persistence.record(estimate.departure[0], tries, hits - tries * wider.rate)
        estimate.record(tries, hits, claimed)

    def _wider(self, request: Request) -> AcceptanceEstimate:
        """The estimate for requests like this one. Each adapter has its own, since it is another model."""
        kind = request.sampling.adapter, band(len(request.tokens), CONTEXT_BOUNDS)
        if kind not in self._by_kind:
            if len(self._by_kind) >= _MOST_KINDS:  # A trainer may load a new adapter at every step.
                del self._by_kind[next(iter(self._by_kind))]
            self._by_kind[kind] = AcceptanceEstimate(memory=200, wider=self._overall)
        return self._by_kind[kind]

    def num_uncomputed(self, request: Request) -> int:
        progress = self.progress(request)
        return len(request.tokens) - progress.sent + progress.behind if self.info.reads_text else 1

    @property
    def is_known(self) -> bool:
        """Whether enough of its guesses have been checked to tell a useful proposer from a useless one."""
        return self._guesses >= _TELLING_GUESSES

    def would_prefill(self, request: Request) -> bool:
        """Whether a call would send the proposer's model more of this request than a round adds."""
        unsent = len(request.tokens) - self.progress(request).sent
        return self.runs_model and self.info.reads_text and unsent > _PREFILL_ROWS

    def fallback_cause(self, request: Request) -> str | None:
        """Returns why the proposer cannot draft for this request now, or None if it can."""
        limit, progress = self.info.max_model_len, self.progress(request)
        if not self.available:
            return DRAFT_LOST
        if limit is not None and len(request.tokens) >= limit:
            if progress.sent and self.local:  # The first rank releases the requests of any other proposer.
                self.local.release([request.id])
            progress.sent = 0
            return DRAFT_CONTEXT
        return progress.refused[0] if progress.refused and len(request.tokens) < progress.refused[1] else None

    def propose(self, budgets: Mapping[Request, Budget]) -> Proposal:
        """Calls a proposer that runs in the router."""
        assert self.local
        asked = self._one_suspect(budgets)
        asks = [self._ask(*each) for each in asked.items()] if self.runs_model else self._slices(asked)
        try:
            proposal = self.local.propose(asks)
        except Exception:
            logger.exception("The proposer %r failed; decoding goes on without it", self.name)
            self.local.release([request.id for request in asked])
            return self._record_failure(asked)
        self._record_progress(asked, proposal)
        return proposal

    def order(
        self,
        budgets: Mapping[Request, Budget],
        once: Collection[Request],
        corrections: Sequence[float],
        prefilling: Sequence[Request],
        target_costs: Callable[[float], float],
        favours_some: bool = False,
    ) -> DraftOrder:
        """Builds a plan's order. If the proposer drafts ahead, it reads the prompts of `prefilling`."""
        asked, options = self._one_suspect(budgets), self.options
        distinct = {id(budget): budget for budget in asked.values()}
        indices = {key: index for index, key in enumerate(distinct)}
        prompts = [
            request
            for request in (prefilling if options.ahead else ())
            if self.depth_for(request) and request.id not in self._suspects
            if not (self.progress(request).sent or self.fallback_cause(request))
        ]
        for request in prompts:
            self.progress(request).sent = len(request.tokens)
        plain = target_costs(batch := max(1, len(asked)))
        return DraftOrder(
            budgets=list(distinct.values()),
            requests={request.id: indices[id(budget)] for request, budget in asked.items()},
            once=frozenset([request.id for request in once if request in asked]),
            deadline=_DEADLINE_SECONDS + _DEADLINE_MULTIPLE * self._expect_seconds(asked),
            corrections=corrections,
            greedy=options.greedy,
            ahead=options.ahead,
            prompts=[request.id for request in prompts],
            plain_seconds=plain,
            node_seconds=(target_costs(batch * (1 + _USUAL_NODES)) - plain) / _USUAL_NODES,
            favours_some=favours_some,
        )

    def receive(self, asked: Mapping[Request, Budget], report: DraftReport) -> Proposal:
        """Takes in the first rank's report of a call, before the verdicts of that round are committed."""
        for request in asked:
            self.progress(request).sent = len(request.tokens)
        if (proposal := report.proposal) is None:
            return self._record_failure(asked)
        self._record_progress(asked, proposal)
        for rows, seconds in proposal.passes if self.runs_model else ():
            self.costs.observe(rows, seconds)
        if proposal.passes:
            outside = report.seconds - sum([seconds for _, seconds in proposal.passes])
            self.overhead.observe(len(proposal.trees) + len(proposal.behind), outside)
        return proposal

    def _one_suspect(self, budgets: Mapping[Request, Budget]) -> Mapping[Request, Budget]:
        """Leaves out all suspects but the first, so that a further failure shows which is at fault."""
        if not self._suspects:
            return budgets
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
                if self.local:  # A lookup's state was released. A worker reports its own losses.
                    progress.sent = 0
        return Proposal({}, {request.id: DRAFT_LOST for request in budgets})

    def _record_progress(self, budgets: Mapping[Request, Budget], proposal: Proposal) -> None:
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

    def release(self, ids: Sequence[str]) -> None:
        self._suspects.difference_update(ids)
        held = [i for i in ids if (progress := self._progress.pop(i, None)) and progress.sent]
        if held and self.local:
            self.local.release(held)

    def _ask(self, request: Request, budget: Budget, most: int | None = None) -> Ask:
        progress = self.progress(request)
        start = progress.sent
        tokens = tuple(request.tokens[start : most and start + most])
        progress.sent += len(tokens)
        return Ask(
            request.id, start, tokens, request.prompt_length, progress.sampling, budget, request.target_draft
        )

    def _expect_seconds(self, budgets: Mapping[Request, Budget]) -> float:
        if not (self.runs_model and budgets):
            return 0.0
        rows = min(sum(map(self.num_uncomputed, budgets)), self.info.max_rows + FRESH_ROWS * len(budgets))
        passes = max(
            [min(_USUAL_AUTO_DEPTH, each.depth) if each.prices else each.depth for each in budgets.values()]
        )
        return self.costs(rows) + passes * self.costs(len(budgets))
