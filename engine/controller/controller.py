"""Decides in each round how much to speculate for each request, to maximise tokens per second.

Time is priced in tokens: a second costs the tokens that the server lately emitted per second at this batch
size. A tree node is verified if its chance of acceptance exceeds the price of its row in the target's pass. A
proposer is called if its usual nodes also repay its own forward passes.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, compress

from engine.contracts import DRAFT_TOO_SLOW, LOAD, NOT_PAYING
from engine.controller.acceptance import Calibration
from engine.controller.candidates import FIXED, Candidates
from engine.controller.costs import rising_steps
from engine.controller.proposer_handle import ProposerHandle
from engine.controller.timing import RoundCostModel, RoundTime
from engine.messages import Budget, Proposal, TargetInfo
from engine.requests.request import Request
from engine.tree import EMPTY, Tree

MAX_AUTO_DEPTH = 16
_MAX_NODES = 32
_LEAST_PRICE = 0.02
_PROBE_SHARE = 0.015  # of the time, for probing proposers whose drafts have not repaid their cost
_PROBE_DEBT_ROUNDS = 4  # how far one probe may overdraw that share
_PROBE_SAVINGS_ROUNDS = 6  # how much of that share may be saved up; one request would bear it all at once
_HOPEFUL_RATE = 0.95  # the highest acceptance rate to hope for; a node with a higher price never pays
_LIKELY_ANSWER_TOKENS = 256  # the most remaining tokens that a draft's prefill is expected to be repaid over
_PLAIN_EVERY = 200  # rounds between timings of plain decoding, against which the speedup is measured
_EXPLORE_EVERY = 24  # rounds between tries of a larger pass than the best one known
_LOOKUP_SAVINGS_ROUNDS = 2  # how much of the time saved by lookups may be kept, to pay for waiting for them


@dataclass(slots=True)
class RoundPlan:
    """The controller's decisions for one round: the proposers' budgets, and then the trees to verify."""

    requests: Sequence[Request]
    already_started: bool = False  # The target has started this pass itself, so it takes no trees.
    token_rate: float = 0.0
    budgets: defaultdict[ProposerHandle, dict[Request, Budget]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    fallbacks: list[str] = field(default_factory=list)
    speculating: set[str] = field(default_factory=set)
    candidates: dict[str, Candidates] = field(default_factory=dict)
    trees: dict[str, Tree] = field(default_factory=dict)
    drafts_next: bool = False  # True if the next round needs trees, which rules out multi-step
    draft_depth: int = 0  # for a drafter inside the target, which drafts the next round's chains now


class Controller:
    """Gives each proposer a budget, picks the proposed nodes to verify, and learns from the results."""

    def __init__(self, target: TargetInfo) -> None:
        self.timing = RoundCostModel(target)
        self._target, self._max_rows = target, target.max_tree_rows or target.max_rows
        self._calibration = Calibration()
        self._probe_seconds = 0.0
        self._lookup_seconds = self.timing.plain_seconds(1)
        self._rounds = 0

    def allot(
        self,
        decoding: Sequence[Request],
        prefilling: Sequence[Request],
        handles: Sequence[ProposerHandle],
        already_started: bool,
    ) -> RoundPlan:
        plan = RoundPlan(decoding, already_started)
        if decoding:
            self._rounds += 1
            plan.token_rate = self.timing.token_rate(len(decoding))
        for handle in handles:
            self._allot_trees(plan, handle)
            if prefilling and handle.info.reads_prompts_early and not handle.options.ahead:
                self._allot_prompts(plan, handle, prefilling)
            if handle.info.inside_target:
                self._allot_inside_target(plan, handle, prefilling)
            elif already_started and handle.runs_model and plan.budgets.get(handle):
                del plan.budgets[handle]
                plan.drafts_next = True  # Lookups are still called, since that costs the target nothing.
        return plan

    def _allot_trees(self, plan: RoundPlan, handle: ProposerHandle) -> None:
        automatic, fixed = [], {}
        for request in plan.requests:
            if not (depth := handle.depth_for(request)):
                continue
            plan.speculating.add(request.id)
            if request.remaining == 1:
                continue
            if fallback_cause := handle.fallback_cause(request):
                plan.fallbacks.append(fallback_cause)
            elif depth == "auto":
                automatic.append(request)
            else:
                fixed[request] = Budget(min(depth, self._deepest(request)))
        if fixed:
            plan.budgets[handle], plan.drafts_next = fixed, True
        if automatic and (plan.already_started or self._rounds % _PLAIN_EVERY):
            self._allot_automatic(plan, handle, automatic)
        elif automatic:
            plan.drafts_next = True

    def _allot_prompts(self, plan: RoundPlan, handle: ProposerHandle, prefilling: Sequence[Request]) -> None:
        """Lets a draft model prefill a prompt in chunks while the target does, if it will be used.

        Otherwise the stream would pause after its first token until the draft had prefilled.
        """
        lagging = [
            request
            for request in prefilling
            if handle.depth_for(request) and request.remaining > 2
            if not handle.fallback_cause(request) and handle.num_uncomputed(request)
        ]
        if not lagging:
            return
        batch = [*plan.requests, *prefilling]
        later = RoundPlan(batch, token_rate=self.timing.token_rate(len(batch)))
        paying = self._paying(later, handle, lagging, self._prices(later, len(batch)), len(batch))
        for request in lagging:
            if request in paying or handle.depth_for(request) != "auto":
                plan.budgets[handle][request] = Budget(depth=0)

    def _allot_inside_target(
        self, plan: RoundPlan, handle: ProposerHandle, prefilling: Sequence[Request]
    ) -> None:
        """Sets the depth of the next drafts of a drafter inside the target, and uses every draft at hand."""
        budgets, most = plan.budgets[handle], self._target.max_depth
        usual = 0 if plan.requests else most  # A new prompt must not make a whole batch draft.
        depths = [usual if (d := handle.depth_for(r)) == "auto" else min(d, most) for r in prefilling]
        for budget in budgets.values():
            depths.append(
                budget.depth if handle.info.one_pass or not budget.prices else _paying_depth(budget)
            )
        if plan.already_started:
            plan.drafts_next |= bool(budgets)
        else:
            plan.draft_depth = max(depths, default=0)
        for request in plan.requests:
            if request.target_draft and request not in budgets and handle.depth_for(request) == "auto":
                trust = handle.estimate(request)[1]
                budgets[request] = Budget(self._deepest(request), (_HOPEFUL_RATE,), trust=trust)
        if not budgets:
            del plan.budgets[handle]

    def _deepest(self, request: Request) -> int:
        return min(self._target.max_depth, request.remaining - 1)

    def _step_price(self, plan: RoundPlan, handle: ProposerHandle, sharing: int) -> float:
        return plan.token_rate * handle.costs(sharing) / sharing

    def _allot_automatic(self, plan: RoundPlan, handle: ProposerHandle, requests: list[Request]) -> None:
        prices = self._prices(plan, len(requests))
        if not prices:
            plan.fallbacks += [LOAD] * len(requests)
            return
        paying, sharing = self._paying(plan, handle, requests, prices, len(requests)), len(requests)
        while 0 < 2 * len(paying) <= sharing:  # With fewer requests, each bears more of a draft pass.
            sharing = len(paying)
            paying = self._paying(plan, handle, paying, prices, sharing)
        step, branches = self._step_price(plan, handle, len(paying) or len(requests)), self._target.trees
        shared: dict[tuple[int, float, float], Budget] = {}
        for request, (rate, trust) in paying.items():
            key = depth, _, _ = min(MAX_AUTO_DEPTH, self._deepest(request)), rate, trust
            if key not in shared:
                shared[key] = Budget(depth, prices, step, trust, branches, rate)
            plan.budgets[handle][request] = shared[key]
        plan.drafts_next |= bool(paying and handle.runs_model)
        if len(paying) < len(requests):
            cause = DRAFT_TOO_SLOW if prices[0] + step >= _HOPEFUL_RATE else NOT_PAYING
            plan.fallbacks += [cause] * (len(requests) - len(paying))
            if self._probe_seconds >= 0:
                self._probe(plan, handle, [r for r in requests if r not in paying], prices[0], step)

    def _probe(
        self, plan: RoundPlan, handle: ProposerHandle, declined: list[Request], price: float, step: float
    ) -> None:
        """Asks for one draft token, which times the proposer and is scored even if it is not verified."""
        most = self._probe_seconds + _PROBE_DEBT_ROUNDS * self.timing.plain_seconds(len(plan.requests))
        for request in sorted(declined, key=lambda r: handle.progress(r).asked_at - len(r.tokens)):
            cost = handle.costs(handle.num_uncomputed(request)) + handle.overhead(1) + self.timing.trip(1)
            if cost <= most:
                plan.budgets[handle][request] = Budget(1, (price,), step, handle.estimate(request)[1])
                self._probe_seconds -= 0 if plan.already_started else cost
                return

    def _paying(
        self,
        plan: RoundPlan,
        handle: ProposerHandle,
        requests: Iterable[Request],
        prices: Sequence[float],
        sharing: int,
    ) -> dict[Request, tuple[float, float]]:
        """Returns the requests for which drafting saves more than its prefill costs, with estimates."""
        estimates = {request: handle.estimate(request) for request in requests}
        if not handle.runs_model:
            return estimates  # A lookup costs almost nothing, and is sometimes nearly certain.
        step, row_seconds = self._step_price(plan, handle, sharing), handle.costs(64) / 64
        plain = self.timing.plain_seconds(len(plan.requests)) / len(plan.requests)
        undrafted = plain + (handle.overhead(sharing) + self.timing.trip(sharing)) / sharing
        once, step = (step, 0.0) if handle.info.one_pass else (0.0, step)
        saved = {}  # the seconds saved per token, by acceptance rate
        for rate in {rate for rate, _ in estimates.values()}:
            tokens, spent, chance = 1.0, once, rate
            for price in prices:
                if chance <= price + step:
                    break
                tokens, spent, chance = tokens + chance, spent + price + step, chance * rate
            saved[rate] = plain - (undrafted + spent / plan.token_rate) / tokens
        return {
            request: own
            for request, own in estimates.items()
            if saved[own[0]] * min(request.remaining, _LIKELY_ANSWER_TOKENS)
            > handle.num_uncomputed(request) * row_seconds
        }

    def _prices(self, plan: RoundPlan, sharing: int) -> tuple[float, ...]:
        """Returns the price of each further node of a request, if `sharing` requests each add one."""
        batch = len(plan.requests)
        most = min(_MAX_NODES, max(0, self._max_rows - batch) // sharing)
        steps = rising_steps(self.timing.costs.from_rows(batch, most, sharing))
        prices = [step * plan.token_rate / sharing for step in steps]
        return tuple(
            [price if price > _LEAST_PRICE else _LEAST_PRICE for price in prices if price < _HOPEFUL_RATE]
        )

    def choose(self, plan: RoundPlan, proposals: Mapping[ProposerHandle, Proposal]) -> None:
        """Fills in `plan.trees`. Fixed-depth trees are verified whole, and other nodes compete for rows."""
        waiting = self._gather(plan, proposals)
        plan.trees = {request.id: EMPTY for request in plan.requests if request.id not in waiting}
        weighed = [each.weigh(self._calibration, not self._target.trees) for each in plan.candidates.values()]
        taken, gain = self._best_nodes(plan, [chance for own in weighed for chance in own])
        flags = iter(() if plan.already_started else taken)
        for (request_id, each), own in zip(plan.candidates.items(), weighed, strict=True):
            plan.trees[request_id] = each.tree(list(compress(range(len(own)), flags)), own)
        if plan.requests and not plan.drafts_next and not all(handle.runs_model for handle in plan.budgets):
            # The target waits for lookups, instead of running multi-step, while their savings cover the wait.
            saved = self._lookup_seconds + gain / plan.token_rate - self.timing.trip(len(plan.candidates))
            most = _LOOKUP_SAVINGS_ROUNDS * self.timing.plain_seconds(len(plan.requests))
            self._lookup_seconds = min(max(0.0, saved), most)
            plan.drafts_next = saved > 0

    def _gather(self, plan: RoundPlan, proposals: Mapping[ProposerHandle, Proposal]) -> set[str]:
        """Merges the proposals by request. Returns the requests that must wait for their draft's prefill."""
        waiting, candidates = set(), plan.candidates
        for handle, proposal in proposals.items():
            plan.fallbacks += proposal.fallbacks.values()
            for request, budget in plan.budgets[handle].items():
                if (tree := proposal.trees.get(request.id, EMPTY)).tokens:
                    each = candidates.get(request.id) or candidates.setdefault(request.id, Candidates())
                    each.add(handle.name, tree, budget.trust, fixed=not budget.prices)
                elif request.id in proposal.behind and not budget.prices:
                    waiting.add(request.id)  # A request with a fixed depth never decodes without its draft.
        for request in plan.requests:
            matcher = request.matcher and request.current_matcher()
            if matcher and request.id in plan.speculating and request.id not in waiting:
                candidates.setdefault(request.id, Candidates()).constrain(matcher, self._deepest(request))
        return waiting

    def _best_nodes(self, plan: RoundPlan, chances: list[float]) -> tuple[list[bool], float]:
        """Returns whether to verify each node, and the optional nodes' expected gain in tokens, less cost."""
        if not chances or min(chances) >= FIXED:
            return [True] * len(chances), 0.0
        # The sort is stable and no child is likelier than its parent, so parents stay ahead.
        order = sorted(range(len(chances)), key=chances.__getitem__, reverse=True)
        ranked = [-chances[node] for node in order]
        fixed, hopeful = bisect_right(ranked, -FIXED), bisect_right(ranked, -_LEAST_PRICE)
        rows, rate = len(plan.requests) + fixed, plan.token_rate
        most = max(0, min(hopeful - fixed, self._max_rows - rows))
        lacking = accumulate(ranked[fixed : fixed + most], initial=0.0)
        costs = self.timing.costs.from_rows(rows, most)
        losses = [tokens + rate * seconds for tokens, seconds in zip(lacking, costs, strict=True)]
        count = best = losses.index(min(losses))
        if self._rounds % _EXPLORE_EVERY == 0:
            count = min(most, best + 1 + best // 4)
        taken = [False] * len(chances)
        for node in order[: fixed + count]:
            taken[node] = True
        return taken, losses[0] - losses[best]

    def score(
        self, plan: RoundPlan, request: Request, emitted: Sequence[int], handles: Sequence[ProposerHandle]
    ) -> dict[str, list[bool]]:
        """Scores the drafts against the output. Returns whether each proposer's top guesses were right."""
        if (candidates := plan.candidates.get(request.id)) is None:
            return {}
        path, results = list(candidates.along(emitted)), {}
        for parent, following in path:
            for node in candidates.guessed_below(parent):
                self._calibration.record(candidates.opinions(node, parent), node == following)
        for handle in handles:
            if offer := candidates.offers.get(handle.name):
                firsts = [(offer.firsts[parent], node) for parent, node in path if parent in offer.firsts]
                results[handle.name] = rights = [first == following for first, following in firsts]
                claimed = sum([offer.confidences[first] for first, _ in firsts])
                if firsts:
                    handle.record(request, len(rights), sum(rights), claimed)
        return results

    def time_round(self, time: RoundTime) -> None:
        self.timing.observe(time)
        most = _PROBE_SAVINGS_ROUNDS * self.timing.plain_seconds(time.batch)
        self._probe_seconds = min(most, self._probe_seconds + _PROBE_SHARE * time.whole)


def _paying_depth(budget: Budget) -> int:
    paying = sum(budget.rate**n > price + budget.step_price for n, price in enumerate(budget.prices, 1))
    return min(budget.depth, max(1, paying))
