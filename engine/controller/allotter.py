"""Decides which proposers to call for which requests, and how much each may draft.

A proposer is called if `cost_model.py` says that its usual nodes repay its forward passes and its prefill,
and if the measurements in `audit.py` do not say otherwise. A *probe* asks a proposer that is not being called
for one token, so that the controller notices when it has become worth calling.

Beside less urgent requests, the most urgent ones are drafted for as if the others' tokens were worth nothing.
Those others still get at least a token in every round.
"""

import functools
from collections.abc import Iterable, Sequence

from engine.contracts import DRAFT_TOO_SLOW, LOAD, NOT_PAYING
from engine.controller.attribution import RoundCost
from engine.controller.audit import Audit
from engine.controller.cost_model import DEEPEST, RoundCosts, best_speedup, geometric
from engine.controller.costs import rising_steps
from engine.controller.proposer_handle import ProposerHandle
from engine.controller.round_plan import RoundPlan
from engine.controller.timing import RoundTime, RoundTimings
from engine.messages import FRESH_ROWS, Budget, TargetInfo
from engine.requests.request import Request

_MAX_NODES = 32
LEAST_PRICE = 0.02
_PROBE_SHARE = 0.015  # of the time, for probing proposers whose drafts have not repaid their cost
_PROBE_SAVINGS_ROUNDS = 6  # how much of that share may be saved up; one request would bear it all at once
_HOPEFUL_RATE = 0.95  # the highest acceptance rate to hope for; a node with a higher price never pays
_USUAL_ANSWER_TOKENS = 256  # until answers have been seen to stop by themselves
_TRIAL_ROUNDS = 3  # the time of plain rounds that an unknown draft may spend on prompts
_MOST_LOSS = 3  # plain rounds that one round can count as having lost
_PREFILL_MARGIN = 1.25  # The load may change before a draft's prefill is repaid.
# A request that needs no prefill has its rate multiplied by this, so that a few misses do not end drafting.
_BENEFIT_OF_DOUBT = 1.1
_USUAL_URGENT_SPEEDUP = 2.0  # Urgent requests price time by the tokens that they gain at this speedup.


class Allotter:
    """Gives each proposer a `Budget` for each request, before a round."""

    def __init__(self, target: TargetInfo, timing: RoundTimings) -> None:
        self._target, self._timing, self._max_rows = target, timing, target.max_tree_rows or target.max_rows
        self._audit, self._answer_tokens = Audit(), float(_USUAL_ANSWER_TOKENS)
        self._probe_seconds = 0.0  # the time that has been saved up for probes; a probe may overdraw it
        self._may_probe = True

    def allot(
        self,
        decoding: Sequence[Request],
        prefilling: Sequence[Request],
        handles: Sequence[ProposerHandle],
        already_started: bool = False,
        may_probe: bool = True,
        expected_batch: int = 0,
    ) -> RoundPlan:
        """`expected_batch` also counts the queued requests that will soon decode beside these."""
        plan, self._may_probe = RoundPlan(decoding, already_started), may_probe
        plan.running = max(expected_batch, len(decoding) + len(prefilling))
        if decoding:
            plan.token_rate = self._timing.token_rate(len(decoding))
            speedup = self._timing.speedup(len(decoding))
            plan.is_plain_check = not prefilling and self._audit.at(plan.running).wants_plain_round(speedup)
        urgent = _urgent(decoding)
        for handle in handles:
            self._allot_trees(plan, handle, urgent)
            if prefilling and handle.info.reads_prompts_early and not handle.options.ahead:
                self._allot_prompts(plan, handle, prefilling)
            if handle.info.inside_target:
                self._allot_inside_target(plan, handle, prefilling)
        if len(ordered := plan.worker_budgets) > 1:
            drafted = [request for own in ordered.values() for request, each in own.items() if each.depth]
            plan.needs_router |= len(set(drafted)) < len(drafted)  # Their trees must be merged.
        return plan

    def _allot_trees(self, plan: RoundPlan, handle: ProposerHandle, urgent: set[Request]) -> None:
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
            elif not (plan.is_plain_check and request.speculation.depth is None):
                # Without checks, a server with a fixed depth could only guess what plain decoding costs.
                depth = min(depth, self.deepest(request))
                fixed[request] = chains.get(depth) or chains.setdefault(depth, Budget(depth))
        if fixed:
            plan.budgets[handle], plan.is_exempt = fixed, True
            plan.needs_router |= bool(handle.local)
        if urgent:
            self._allot_urgent(plan, handle, [each for each in automatic if each in urgent], len(urgent))
            automatic = [each for each in automatic if each not in plan.budgets.get(handle, ())]
        if automatic:
            self._allot_automatic(plan, handle, automatic)

    def _allot_urgent(
        self, plan: RoundPlan, handle: ProposerHandle, requests: list[Request], num_urgent: int
    ) -> None:
        """Gives these requests the trees that make the urgent requests fastest."""
        batch = len(plan.requests)
        if not (paying := self._paying(handle, requests, batch, len(requests), sharing=num_urgent)):
            return
        token_rate = _USUAL_URGENT_SPEEDUP * num_urgent / self._timing.plain_seconds(batch)
        step_price = token_rate * handle.costs(len(paying)) / len(paying)
        if prices := self._prices(batch, len(paying), token_rate):
            self._give_budgets(plan, handle, paying, prices, step_price)
            plan.urgent |= dict.fromkeys(paying, prices[0])
            plan.is_exempt |= handle.runs_model

    def _allot_prompts(self, plan: RoundPlan, handle: ProposerHandle, prefilling: Sequence[Request]) -> None:
        """Lets a draft model prefill a prompt in chunks while the target does, if it will be used.

        Otherwise the stream would pause after its first token until the draft had prefilled.
        """
        # Prefill gives the first token and the last needs no draft, so drafting takes at least three.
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
            plan.is_exempt |= (is_fixed := handle.depth_for(request) != "auto")
            if request in paying or is_fixed:
                plan.budgets[handle][request] = Budget(depth=0)  # It only prefills, and only in this round.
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
                budget.depth if handle.info.one_pass or budget.is_fixed_depth else _paying_depth(budget)
            )
        if plan.already_started:
            plan.needs_router |= bool(budgets)  # The running plan must halt before a depth can be set.
        else:
            plan.draft_depth = max(depths, default=0)
        for request in plan.requests:
            if request.target_draft and request not in budgets and handle.depth_for(request) == "auto":
                trust = handle.estimate(request)[1]
                # This draft exists already. Any price makes its nodes compete for rows, and not be fixed.
                budgets[request] = Budget(self.deepest(request), (_HOPEFUL_RATE,), trust=trust)
        if not budgets:
            del plan.budgets[handle]

    def deepest(self, request: Request) -> int:
        return min(self._target.max_depth, request.remaining - 1)

    def _allot_automatic(self, plan: RoundPlan, handle: ProposerHandle, requests: list[Request]) -> None:
        if plan.is_plain_check:
            return
        batch = len(plan.requests)
        if not (prices := self._prices(batch, len(requests), plan.token_rate)):
            plan.fallbacks += [LOAD] * len(requests)
            return
        affordable = self._affordable(plan, handle, requests)
        if plan.running > batch:  # A draft's prefill has to be repaid in the larger batch that is coming.
            unread = {request for request in affordable if handle.would_prefill(request)}
            not_repaid = unread - self._paying(handle, unread, plan.running, plan.running).keys()
            affordable = [request for request in affordable if request not in not_repaid]
        paying, num_drafted = self._paying(handle, affordable, batch, len(affordable)), len(affordable)
        # With fewer requests each bears more of a draft pass, so they are judged again if half drop out.
        while 0 < 2 * len(paying) <= num_drafted:
            num_drafted = len(paying)
            paying = self._paying(handle, paying, batch, num_drafted)
        num_drafted = len(paying) or len(requests)
        step_price = plan.token_rate * handle.costs(num_drafted) / num_drafted
        self._give_budgets(plan, handle, paying, prices, step_price)
        if len(paying) < len(requests):
            cause = DRAFT_TOO_SLOW if prices[0] + step_price >= _HOPEFUL_RATE else NOT_PAYING
            plan.fallbacks += [cause] * (len(requests) - len(paying))
            if self._may_probe and self._probe_seconds >= 0:
                self._probe(plan, handle, [r for r in requests if r not in paying], prices[0], step_price)

    def _give_budgets(
        self,
        plan: RoundPlan,
        handle: ProposerHandle,
        paying: dict[Request, tuple[float, float]],
        prices: tuple[float, ...],
        step_price: float,
    ) -> None:
        shared: dict[tuple[int, float, float], Budget] = {}
        for request, (rate, trust) in paying.items():
            key = depth, _, _ = min(DEEPEST, self.deepest(request)), rate, trust
            if key not in shared:
                shared[key] = Budget(depth, prices, step_price, trust, self._target.trees, rate)
            plan.budgets[handle][request] = shared[key]
        plan.is_tentative |= bool(paying) and not handle.is_known
        plan.needs_router |= bool(paying and handle.runs_model and handle.local)

    def _probe(
        self,
        plan: RoundPlan,
        handle: ProposerHandle,
        declined: list[Request],
        price: float,
        step_price: float,
    ) -> None:
        """Asks for one draft token, which times the proposer and is scored even if it is not verified."""
        accounts, plain = self._audit.at(plan.running), self._timing.plain_seconds(len(plan.requests))
        # Timings from a busy start can make any probe seem too dear, so a draft's first is always allowed.
        is_untimed = handle.runs_model and not handle.costs.is_observed
        # The request that has gone most tokens without a guess comes first.
        for request in sorted(declined, key=lambda r: handle.progress(r).asked_at - len(r.tokens)):
            cost = handle.costs(handle.num_uncomputed(request)) + self.call_seconds(handle, 1)
            is_affordable = accounts.may_probe(cost / plain) and cost < request.remaining * plain
            if is_affordable or is_untimed:
                plan.budgets[handle][request] = Budget(1, (price,), step_price, handle.estimate(request)[1])
                plan.once[handle].add(request)
                # A proposer in the router cannot join a round that has begun, so that probe costs nothing.
                is_free = (is_untimed and not is_affordable) or (plan.already_started and handle.local)
                self._probe_seconds -= 0 if is_free else cost
                return

    def _paying(
        self, handle: ProposerHandle, requests: Iterable[Request], batch: int, drafted: int, sharing: int = 0
    ) -> dict[Request, tuple[float, float]]:
        """Returns the requests for which drafting saves more than its prefill costs, with estimates.

        `sharing` is the number of requests whose speed counts, if that is not the whole batch.
        """
        estimates = {request: handle.estimate(request) for request in requests}
        if not (handle.runs_model and estimates):
            return estimates  # A lookup costs almost nothing, and is sometimes nearly certain.
        model = self._cost_model(handle, drafted)
        deepest = min(DEEPEST, handle.info.max_depth, max(0, self._max_rows - batch) // drafted)
        costs = model.chain_costs(batch, drafted, deepest, sharing)
        token_seconds = model.plain(batch) / (sharing or batch)

        @functools.cache
        def saved(rate: float) -> float:
            """The seconds saved for each token."""
            return token_seconds * (1 - 1 / best_speedup(geometric(rate, deepest), costs))

        def pays(request: Request, rate: float) -> bool:
            if (lacking := handle.num_uncomputed(request)) <= FRESH_ROWS:
                return saved(min(1.0, rate * _BENEFIT_OF_DOUBT)) > 0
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
        return RoundCosts(self._timing.costs, self._timing.overhead, handle.costs, call, handle.info.one_pass)

    def call_seconds(self, handle: ProposerHandle, requests: int) -> float:
        """The host's seconds for a call to a proposer, with the first rank's wait for one in the router."""
        return handle.overhead(requests) + (self._timing.trip(requests) if handle.local else 0.0)

    def _prices(self, batch: int, num_drafted: int, token_rate: float) -> tuple[float, ...]:
        """Returns the price of each further node of a request, if `num_drafted` requests each add one."""
        most = min(_MAX_NODES, max(0, self._max_rows - batch) // num_drafted)
        steps = rising_steps(self._timing.costs.from_rows(batch, most, num_drafted))
        prices = [seconds * token_rate / num_drafted for seconds in steps]
        return tuple(
            [price if price > LEAST_PRICE else LEAST_PRICE for price in prices if price < _HOPEFUL_RATE]
        )

    def note_answer(self, tokens: int) -> None:
        """Learns how long answers are that stop by themselves, since `max_tokens` may be far more."""
        self._answer_tokens += 0.1 * (tokens - self._answer_tokens)

    def save_for_probes(self, time: RoundTime) -> None:
        most = _PROBE_SAVINGS_ROUNDS * self._timing.plain_seconds(time.batch)
        self._probe_seconds = min(most, self._probe_seconds + _PROBE_SHARE * time.whole)

    def audit_round(self, plan: RoundPlan, time: RoundTime, cost: RoundCost) -> None:
        """Books what a round, with or without prefill, has saved against plain decoding."""
        accounts = self._audit.at(plan.running)
        accounts.count_round(time.is_plain, plan.is_plain_check)
        plain, saved, prefill = self._timing.plain_seconds(max(1, time.batch)), 0.0, 0.0
        if not plan.is_exempt:  # A fixed depth or a priority is the user's choice, and not `auto`'s loss.
            prefill = time.draft_prefill
            if time.batch:  # The prefill is added back here, since the accounts charge it in instalments.
                saved = cost.saved(time.tokens / time.batch) + prefill
        # One hiccup must not stop speculation for long.
        accounts.record(time.whole, plain, max(saved, -_MOST_LOSS * plain), prefill)


def _urgent(requests: Sequence[Request]) -> set[Request]:
    """The requests of the highest urgency, unless they are most of the batch."""
    first = min([request.priority for request in requests], default=0)
    urgent = [request for request in requests if request.priority == first]
    return set(urgent) if _USUAL_URGENT_SPEEDUP * len(urgent) <= len(requests) else set()


def _paying_depth(budget: Budget) -> int:
    """The levels whose chance beats a row and a draft pass. Drafting was judged to pay, so one does."""
    paying = sum(budget.rate**n > price + budget.step_price for n, price in enumerate(budget.prices, 1))
    return min(budget.depth, max(1, paying))
