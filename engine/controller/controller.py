"""Decides how much to speculate for each request, to maximise tokens per second.

Time is priced in tokens: a second costs the tokens that the server lately emitted per second at this batch
size. A tree node is verified if its chance of acceptance exceeds the price of its row in the target's pass. A
proposer is called if its usual nodes also repay its own forward passes. `audit.py` checks the outcome.
"""

import functools
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, compress

from engine.contracts import DRAFT_TOO_SLOW, LOAD, NOT_PAYING
from engine.controller.acceptance import Calibration
from engine.controller.attribution import RoundCost
from engine.controller.audit import Audit
from engine.controller.candidates import FIXED, Candidates
from engine.controller.cost_model import DEEPEST, RoundCosts, best_speedup, geometric
from engine.controller.costs import rising_steps
from engine.controller.proposer_handle import ProposerHandle
from engine.controller.pruning import explored
from engine.controller.round_plan import RoundPlan
from engine.controller.timing import RoundTime, RoundTimings
from engine.messages import FRESH_ROWS, Budget, Proposal, TargetInfo
from engine.plans import DraftOrder
from engine.requests.request import Request
from engine.tree import EMPTY

_MAX_NODES = 32
_LEAST_PRICE = 0.02
_PROBE_SHARE = 0.015  # of the time, for probing proposers whose drafts have not repaid their cost
_PROBE_SAVINGS_ROUNDS = 6  # how much of that share may be saved up; one request would bear it all at once
_HOPEFUL_RATE = 0.95  # the highest acceptance rate to hope for; a node with a higher price never pays
_USUAL_ANSWER_TOKENS = 256  # until answers have been seen to stop by themselves
_TRIAL_ROUNDS = 3  # the time of plain rounds that an unknown draft may spend on prompts
_MOST_LOSS = 3  # plain rounds that one round can count as having lost
_PREFILL_MARGIN = 1.25  # The load may change before a draft's prefill is repaid.
# A request that is being drafted for gets this added to its rate, so that a few misses do not end that.
_BENEFIT_OF_DOUBT = 0.03
_LOOKUP_SAVINGS_ROUNDS = 2  # how much of the time saved by lookups may be kept, to pay for waiting for them
# Beside a draft model, a wait for lookups that takes at most this share of a round always pays.
_FREE_WAIT_SHARE = 0.02
_USUAL_ACCEPTED = 3.0  # the most tokens that a draft model is expected to gain for a request in a round


class Controller:
    """Gives each proposer a budget, picks the proposed nodes to verify, and learns from the results."""

    def __init__(self, target: TargetInfo) -> None:
        self.timing = RoundTimings(target)
        self._target, self._max_rows = target, target.max_tree_rows or target.max_rows
        self._calibration = Calibration()
        self._audit, self._answer_tokens = Audit(), float(_USUAL_ANSWER_TOKENS)
        self._probe_seconds = 0.0
        self._lookup_seconds = self.timing.plain_seconds(1)
        self._lookups_pay, self._may_probe, self._rounds = True, True, 0

    def allot(
        self,
        decoding: Sequence[Request],
        prefilling: Sequence[Request],
        handles: Sequence[ProposerHandle],
        already_started: bool = False,
        may_probe: bool = True,
    ) -> RoundPlan:
        plan, self._may_probe = RoundPlan(decoding, already_started), may_probe
        plan.running = len(decoding) + len(prefilling)
        if decoding:
            plan.token_rate = self.timing.token_rate(len(decoding))
            speedup = self.timing.speedup(len(decoding))
            plan.times_plain = not prefilling and self._audit.at(plan.running).wants_plain_round(speedup)
        for handle in handles:
            self._allot_trees(plan, handle)
            if prefilling and handle.info.reads_prompts_early and not handle.options.ahead:
                self._allot_prompts(plan, handle, prefilling)
            if handle.info.inside_target:
                self._allot_inside_target(plan, handle, prefilling)
        if len(ordered := plan.ordered) > 1:
            drafted = [request for own in ordered.values() for request, each in own.items() if each.depth]
            plan.needs_router |= len(set(drafted)) < len(drafted)  # Their trees must be merged.
        return plan

    def waits_for_router(self, plan: RoundPlan) -> bool:
        """Whether the first rank should wait for the router's trees in rounds like this one."""
        return plan.needs_router or (self._lookups_pay and _has_lookups(plan))

    def orders(
        self, plan: RoundPlan, handles: Sequence[ProposerHandle], prefilling: Sequence[Request]
    ) -> dict[str, DraftOrder]:
        """Tells the first rank what to ask of each proposer that runs in a worker."""
        return {
            handle.name: handle.order(
                plan.budgets.get(handle, {}),
                plan.once.get(handle, ()),
                self._calibration.corrections(handle.name),
                prefilling,
                self.timing.costs,
            )
            for handle in handles
            if not handle.local and (plan.budgets.get(handle) or (handle.options.ahead and prefilling))
        }

    def _allot_trees(self, plan: RoundPlan, handle: ProposerHandle) -> None:
        automatic, fixed, chains = [], {}, dict[int, Budget]()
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
                depth = min(depth, self._deepest(request))
                fixed[request] = chains.get(depth) or chains.setdefault(depth, Budget(depth))
        if fixed:
            plan.budgets[handle], plan.has_fixed_depth = fixed, True
            plan.needs_router |= bool(handle.local)
        if automatic:
            self._allot_automatic(plan, handle, automatic)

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
        paying = self._paying(handle, self._affordable(plan, handle, lagging), plan.running, plan.running)
        for request in lagging:
            plan.has_fixed_depth |= (is_fixed := handle.depth_for(request) != "auto")
            if request in paying or is_fixed:
                plan.budgets[handle][request] = Budget(depth=0)
                plan.once[handle].add(request)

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
            plan.needs_router |= bool(budgets)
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
        if plan.times_plain:
            return
        prices, batch = self._prices(plan, len(requests)), len(plan.requests)
        if not prices:
            plan.fallbacks += [LOAD] * len(requests)
            return
        affordable = self._affordable(plan, handle, requests)
        paying, sharing = self._paying(handle, affordable, batch, len(affordable)), len(affordable)
        while 0 < 2 * len(paying) <= sharing:  # With fewer requests, each bears more of a draft pass.
            sharing = len(paying)
            paying = self._paying(handle, paying, batch, sharing)
        step, branches = self._step_price(plan, handle, len(paying) or len(requests)), self._target.trees
        shared: dict[tuple[int, float, float], Budget] = {}
        for request, (rate, trust) in paying.items():
            key = depth, _, _ = min(DEEPEST, self._deepest(request)), rate, trust
            if key not in shared:
                shared[key] = Budget(depth, prices, step, trust, branches, rate)
            plan.budgets[handle][request] = shared[key]
        plan.is_tentative |= bool(paying) and not handle.is_known
        plan.needs_router |= bool(paying and handle.runs_model and handle.local)
        if len(paying) < len(requests):
            cause = DRAFT_TOO_SLOW if prices[0] + step >= _HOPEFUL_RATE else NOT_PAYING
            plan.fallbacks += [cause] * (len(requests) - len(paying))
            if self._may_probe and self._probe_seconds >= 0:
                self._probe(plan, handle, [r for r in requests if r not in paying], prices[0], step)

    def _probe(
        self, plan: RoundPlan, handle: ProposerHandle, declined: list[Request], price: float, step: float
    ) -> None:
        """Asks for one draft token, which times the proposer and is scored even if it is not verified."""
        accounts, plain = self._audit.at(plan.running), self.timing.plain_seconds(len(plan.requests))
        for request in sorted(declined, key=lambda r: handle.progress(r).asked_at - len(r.tokens)):
            cost = handle.costs(handle.num_uncomputed(request)) + self.call_seconds(handle, 1)
            if accounts.may_probe(cost / plain) and cost < request.remaining * plain:
                plan.budgets[handle][request] = Budget(1, (price,), step, handle.estimate(request)[1])
                plan.once[handle].add(request)
                # For a drafter inside the target, a probe has to be allotted again once the target waits.
                self._probe_seconds -= 0 if plan.already_started and handle.local else cost
                return

    def _paying(
        self, handle: ProposerHandle, requests: Iterable[Request], batch: int, drafted: int
    ) -> dict[Request, tuple[float, float]]:
        """Returns the requests for which drafting saves more than its prefill costs, with estimates."""
        estimates = {request: handle.estimate(request) for request in requests}
        if not (handle.runs_model and estimates):
            return estimates  # A lookup costs almost nothing, and is sometimes nearly certain.
        model = self._cost_model(handle, drafted)
        deepest = min(DEEPEST, handle.info.max_depth, max(0, self._max_rows - batch) // drafted)
        costs, share = model.chain_costs(batch, drafted, deepest), model.plain(batch) / batch

        @functools.cache
        def saved(rate: float) -> float:
            """The seconds saved for each token."""
            return share * (1 - 1 / best_speedup(geometric(rate, deepest), costs))

        def pays(request: Request, rate: float) -> bool:
            if (lacking := handle.num_uncomputed(request)) <= FRESH_ROWS:
                return saved(rate + _BENEFIT_OF_DOUBT) > 0
            seconds = saved(rate) * min(request.remaining, self._answer_tokens)
            return seconds > _PREFILL_MARGIN * model.prefill(lacking, handle.info.max_rows)

        return {request: own for request, own in estimates.items() if pays(request, own[0])}

    def _affordable(self, plan: RoundPlan, handle: ProposerHandle, requests: list[Request]) -> list[Request]:
        """Returns the requests that the measurements allow drafting for, whatever the model says."""
        accounts = self._audit.at(plan.running)
        if not accounts.may_draft:
            return []
        if accounts.may_prefill and handle.is_known:
            return requests
        # A draft whose acceptance is unknown is tried on a few prompts, and not on a whole batch of them.
        model, affordable = self._cost_model(handle, 1), []
        seconds = (
            _TRIAL_ROUNDS * model.plain(plan.running) - accounts.unbooked_prefill
            if accounts.may_prefill
            else 0.0
        )
        for request in requests:
            if not handle.would_prefill(request):
                affordable.append(request)
            elif seconds > 0:
                affordable.append(request)
                seconds -= model.prefill(handle.num_uncomputed(request), handle.info.max_rows)
        return affordable

    def _cost_model(self, handle: ProposerHandle, drafted: int) -> RoundCosts:
        call = self.call_seconds(handle, drafted)
        return RoundCosts(self.timing.costs, self.timing.overhead, handle.costs, call, handle.info.one_pass)

    def call_seconds(self, handle: ProposerHandle, requests: int) -> float:
        """The host's seconds for a call to a proposer, with the first rank's wait for one in the router."""
        return handle.overhead(requests) + (self.timing.trip(requests) if handle.local else 0.0)

    def _prices(self, plan: RoundPlan, sharing: int) -> tuple[float, ...]:
        """Returns the price of each further node of a request, if `sharing` requests each add one."""
        batch = len(plan.requests)
        most = min(_MAX_NODES, max(0, self._max_rows - batch) // sharing)
        steps = rising_steps(self.timing.costs.from_rows(batch, most, sharing))
        prices = [step * plan.token_rate / sharing for step in steps]
        return tuple(
            [price if price > _LEAST_PRICE else _LEAST_PRICE for price in prices if price < _HOPEFUL_RATE]
        )

    def choose(
        self, plan: RoundPlan, proposals: Mapping[ProposerHandle, Proposal], late: bool = False
    ) -> None:
        """Fills in `plan.trees`. Fixed-depth trees are verified whole, and other nodes compete for rows.

        Proposals that are `late` for their round are only weighed, to learn whether to wait for the next.
        """
        waiting = self._gather(plan, proposals)
        plan.trees = {request.id: EMPTY for request in plan.requests if request.id not in waiting}
        weighed = [each.weigh(self._calibration, not self._target.trees) for each in plan.candidates.values()]
        taken, gain = self._best_nodes(plan, [chance for own in weighed for chance in own])
        flags = iter(() if late else taken)
        for (request_id, each), own in zip(plan.candidates.items(), weighed, strict=True):
            plan.trees[request_id] = each.tree(list(compress(range(len(own)), flags)), own)
        if plan.requests and not plan.needs_router and _has_lookups(plan):
            self._weigh_lookups(plan, weighed, gain)

    def follow(self, plan: RoundPlan, handle: ProposerHandle, proposal: Proposal, is_resident: bool) -> None:
        """Notes a draft whose first nodes the first rank has verified, so that it can be scored."""
        plan.fallbacks += proposal.fallbacks.values()
        for request, budget in plan.budgets[handle].items():
            if not (tree := proposal.trees.get(request.id, EMPTY)).tokens:
                continue
            plan.trees[request.id] = tree
            if is_resident and request.id not in plan.candidates:
                plan.sole_drafts[request.id] = handle
            else:
                each = plan.candidates.get(request.id) or plan.candidates.setdefault(request.id, Candidates())
                each.chosen = each.add(handle.name, tree, budget.trust, False)

    def _weigh_lookups(self, plan: RoundPlan, weighed: Sequence[Sequence[float]], gain: float) -> None:
        """The first rank waits for the router's lookups while the time that they save covers the wait."""
        plain, trip = self.timing.plain_seconds(len(plan.requests)), self.timing.trip(len(plan.candidates))
        drafted = {r.id: b for own in plan.ordered.values() for r, b in own.items() if b.depth > 1}
        if drafted:  # Only what the lookups expect beyond a draft model's usual gain counts.
            lookups, gain = [handle.name for handle in plan.budgets if handle.local], 0.0
            for (request_id, each), chances in zip(plan.candidates.items(), weighed, strict=True):
                nodes = {n for name in lookups if name in each.offers for n in each.offers[name].confidences}
                rate = drafted[request_id].rate if request_id in drafted else 0.0
                usual = min(_USUAL_ACCEPTED, rate / max(0.01, 1 - rate))
                gain += max(0.0, sum([chances[node] % FIXED for node in nodes]) - usual)
            trip -= _FREE_WAIT_SHARE * plain
        saved = self._lookup_seconds + gain / plan.token_rate - trip
        self._lookup_seconds = min(max(0.0, saved), _LOOKUP_SAVINGS_ROUNDS * plain)
        self._lookups_pay = saved > 0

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
        best = losses.index(min(losses))
        count = explored(best, most, self._rounds + 1)
        taken = [False] * len(chances)
        for node in order[: fixed + count]:
            taken[node] = True
        return taken, losses[0] - losses[best]

    def score(
        self, plan: RoundPlan, request: Request, emitted: Sequence[int], handles: Sequence[ProposerHandle]
    ) -> dict[str, list[bool]]:
        """Scores the drafts against the output. Returns whether each proposer's top guesses were right."""
        if request.ending and request.ending.reason == "stop":
            self._answer_tokens += 0.1 * (len(request.tokens) - request.prompt_length - self._answer_tokens)
        if sole := plan.sole_drafts.get(request.id):  # Such a draft has no confidences to calibrate.
            rights = plan.trees[request.id].top_guesses(emitted)
            sole.record(request, len(rights), hits := sum(rights), hits / plan.budgets[sole][request].trust)
            return {sole.name: rights}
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
        self._rounds += 1
        self.timing.observe(time)
        most = _PROBE_SAVINGS_ROUNDS * self.timing.plain_seconds(time.batch)
        self._probe_seconds = min(most, self._probe_seconds + _PROBE_SHARE * time.whole)

    def audit_round(self, plan: RoundPlan, time: RoundTime, cost: RoundCost) -> None:
        """Books what a round, with or without prefill, has saved against plain decoding."""
        accounts = self._audit.at(plan.running)
        accounts.count_round(time.is_plain, plan.times_plain)
        saved, prefill = cost.saved(time.tokens / time.batch) if time.batch else 0.0, time.draft_prefill
        if plan.has_fixed_depth:
            saved = prefill = 0.0  # A fixed depth is the user's choice, and says nothing about `auto`.
        plain = self.timing.plain_seconds(max(1, time.batch))
        # One hiccup must not stop speculation for long.
        accounts.record(
            time.whole, plain, max(saved + prefill * bool(time.batch), -_MOST_LOSS * plain), prefill
        )


def _paying_depth(budget: Budget) -> int:
    paying = sum(budget.rate**n > price + budget.step_price for n, price in enumerate(budget.prices, 1))
    return min(budget.depth, max(1, paying))


def _has_lookups(plan: RoundPlan) -> bool:
    return any(handle.local and not handle.runs_model for handle in plan.budgets)
