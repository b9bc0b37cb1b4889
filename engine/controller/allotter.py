"""Decides which proposers to call for which requests, and how much each may draft.

A proposer is called if `cost_model.py` says that its usual nodes repay its forward passes and its prefill,
and if the measurements in `audit.py` do not say otherwise. `probes.py` keeps an eye on the other proposers.

Beside less urgent requests, the most urgent ones are drafted for as if the others' tokens were worth nothing.
Those others still get at least a token in every round.
"""

import functools
from collections.abc import Iterable, Sequence
from itertools import pairwise

from engine.contracts import DRAFT_TOO_SLOW, LOAD, NOT_PAYING
from engine.controller.acceptance import RateAndTrust
from engine.controller.audit import Audit
from engine.controller.cost_model import DEEPEST, RoundCostModel, best_speedup, geometric
from engine.controller.costs import rising_steps
from engine.controller.decisions import RoundDecisions
from engine.controller.probes import ProbeAllowance
from engine.controller.proposer_handle import ProposerHandle
from engine.controller.timing import TimingEstimator
from engine.messages import FRESH_ROWS, Budget, TargetInfo
from engine.requests.request import Request

_MAX_NODES = 32  # in one request's tree
LEAST_PRICE = 0.02  # A node with a lower chance of acceptance than this is never worth a row.
_HIGHEST_PRICE = 0.95  # No node is surer than this to be accepted, so a higher price is never repaid.
_USUAL_ANSWER_TOKENS = 256  # assumed until answers have been seen to stop by themselves
_TRIAL_ROUNDS = 3  # A draft of unknown acceptance may spend the time of this many plain rounds on prompts.
_PREFILL_MARGIN = 1.25  # A draft's prefill must be repaid this many times, since the load may change first.
# A request that needs no prefill has its rate multiplied by this, so that a few misses do not end drafting.
_BENEFIT_OF_DOUBT = 1.1
_USUAL_URGENT_SPEEDUP = 2.0  # Urgent requests price time by the tokens that they gain at this speedup.


class Allotter:
    """Gives each proposer a `Budget` for each request, before a round."""

    def __init__(self, target: TargetInfo, timing: TimingEstimator, audit: Audit) -> None:
        self._target, self._max_rows = target, target.max_tree_rows or target.max_rows
        self._timing, self._audit, self.probes = timing, audit, ProbeAllowance(timing, audit)
        self._answer_tokens = float(_USUAL_ANSWER_TOKENS)  # a running mean

    def allot(
        self,
        decoding: Sequence[Request],
        prefilling: Sequence[Request],
        handles: Sequence[ProposerHandle],
        already_started: bool = False,
        may_probe: bool = True,
        expected_batch_size: int = 0,
    ) -> RoundDecisions:
        """`expected_batch_size` also counts the queued requests that will soon decode beside these."""
        decisions = RoundDecisions(decoding, already_started)
        decisions.expected_batch_size = max(expected_batch_size, len(decoding) + len(prefilling))
        if decoding:
            decisions.token_rate = self._timing.token_rate(len(decoding))
            account, speedup = self._audit.account(decisions), self._timing.speedup(len(decoding))
            decisions.is_plain_check = not prefilling and account.wants_plain_round(speedup)
        urgent = _most_urgent(decoding)
        for handle in handles:
            automatic = self._allot_fixed_depths(decisions, handle)
            if urgent:
                self._allot_urgent(decisions, handle, [r for r in automatic if r in urgent], len(urgent))
                automatic = [r for r in automatic if r not in decisions.budgets.get(handle, ())]
            if automatic and not decisions.is_plain_check:
                self._allot_automatic(decisions, handle, automatic, may_probe)
            if prefilling and handle.info.reads_prompts_early and not handle.options.ahead:
                self._allot_prompts(decisions, handle, prefilling)
            if handle.info.inside_target:
                self._allot_inside_target(decisions, handle, prefilling)
        if len(by_worker := decisions.worker_budgets) > 1:
            drafted = [r for budgets in by_worker.values() for r, budget in budgets.items() if budget.depth]
            # Only the router can merge the trees of two workers for one request.
            decisions.needs_router |= len(set(drafted)) < len(drafted)
        return decisions

    def max_depth(self, request: Request) -> int:
        """The target adds a bonus token to any draft, so a draft stops one short of the request's limit."""
        return min(self._target.max_depth, request.remaining - 1)

    def note_answer_length(self, num_tokens: int) -> None:
        """Learns how long answers are that stop by themselves, since `max_tokens` may be far more."""
        self._answer_tokens += 0.1 * (num_tokens - self._answer_tokens)

    def _allot_fixed_depths(self, decisions: RoundDecisions, handle: ProposerHandle) -> list[Request]:
        """Gives a chain to each request with a fixed depth. Returns the requests whose depth is `auto`."""
        automatic, fixed, chain_of_depth = [], {}, dict[int, Budget]()
        for request in decisions.requests:
            if not (depth := handle.depth_for(request)):
                continue
            decisions.speculating.add(request.id)
            if request.remaining == 1:
                continue
            if fallback_cause := handle.check_fallback(request):
                decisions.fallbacks.append(fallback_cause)
            elif depth == "auto":
                automatic.append(request)
            # The server's fixed depth yields when a plain round is to be timed, or the server could never
            # say what speculation gains. A depth that the request itself has set does not yield.
            elif not (decisions.is_plain_check and request.speculation.depth is None):
                depth = min(depth, self.max_depth(request))
                fixed[request] = chain_of_depth.get(depth) or chain_of_depth.setdefault(depth, Budget(depth))
        if fixed:
            decisions.budgets[handle], decisions.is_exempt_from_audit = fixed, True
            decisions.needs_router |= handle.runs_in_router
        return automatic

    def _allot_urgent(
        self, decisions: RoundDecisions, handle: ProposerHandle, requests: list[Request], num_urgent: int
    ) -> None:
        """Gives these requests the trees that make the urgent requests fastest."""
        batch_size = len(decisions.requests)
        chosen = self._worth_drafting(
            handle, requests, batch_size=batch_size, num_drafted=len(requests), num_beneficiaries=num_urgent
        )
        if not chosen:
            return
        token_rate = _USUAL_URGENT_SPEEDUP * num_urgent / self._timing.plain_seconds(batch_size)
        pass_price = token_rate * handle.pass_seconds(len(chosen)) / len(chosen)
        if prices := self._node_prices(batch_size, len(chosen), token_rate):
            self._give_budgets(decisions, handle, chosen, prices, pass_price)
            decisions.urgent_prices |= dict.fromkeys(chosen, prices[0])
            decisions.is_exempt_from_audit |= handle.runs_model

    def _allot_automatic(
        self, decisions: RoundDecisions, handle: ProposerHandle, requests: list[Request], may_probe: bool
    ) -> None:
        """Gives budgets to the requests for which drafting pays, and perhaps a probe to one of the others."""
        batch_size, later_size = len(decisions.requests), decisions.expected_batch_size
        if not (prices := self._node_prices(batch_size, len(requests), decisions.token_rate)):
            decisions.fallbacks += [LOAD] * len(requests)
            return
        allowed = self._allowed_by_audit(decisions, handle, requests)
        if later_size > batch_size:  # A draft's prefill has to be repaid in the larger batch that is coming.
            new = {request for request in allowed if handle.would_prefill(request)}
            repaid = self._worth_drafting(handle, new, batch_size=later_size, num_drafted=later_size)
            allowed = [request for request in allowed if request not in new or request in repaid]
        num_drafted = len(allowed)
        chosen = self._worth_drafting(handle, allowed, batch_size=batch_size, num_drafted=num_drafted)
        # With fewer requests each bears more of a draft pass, so they are judged again if half drop out.
        while 0 < 2 * len(chosen) <= num_drafted:
            num_drafted = len(chosen)
            chosen = self._worth_drafting(handle, chosen, batch_size=batch_size, num_drafted=num_drafted)
        # If none was chosen, the price is still needed for a probe, and to name the cause of the fallback.
        num_drafted = len(chosen) or len(requests)
        pass_price = decisions.token_rate * handle.pass_seconds(num_drafted) / num_drafted
        self._give_budgets(decisions, handle, chosen, prices, pass_price)
        if len(chosen) == len(requests):
            return
        declined = [request for request in requests if request not in chosen]
        cause = DRAFT_TOO_SLOW if prices[0] + pass_price >= _HIGHEST_PRICE else NOT_PAYING
        decisions.fallbacks += [cause] * len(declined)
        if may_probe and (probed := self.probes.spend(decisions, handle, declined)):
            decisions.budgets[handle][probed] = Budget(
                1, prices[:1], pass_price, handle.estimate(probed).trust
            )
            decisions.first_round_only[handle].add(probed)

    def _allot_prompts(
        self, decisions: RoundDecisions, handle: ProposerHandle, prefilling: Sequence[Request]
    ) -> None:
        """Lets a draft model prefill a prompt in chunks while the target does, if it will be used.

        Otherwise the stream would pause after its first token until the draft had prefilled.
        """
        # Prefill gives the first token and the last needs no draft, so drafting takes at least three.
        lagging = [
            request
            for request in prefilling
            if handle.depth_for(request) and request.remaining > 2
            if not handle.check_fallback(request) and handle.num_uncomputed(request)
        ]
        if not lagging:
            return
        allowed, later_size = (
            self._allowed_by_audit(decisions, handle, lagging),
            decisions.expected_batch_size,
        )
        chosen = self._worth_drafting(handle, allowed, batch_size=later_size, num_drafted=later_size)
        for request in lagging:
            is_fixed_depth = handle.depth_for(request) != "auto"
            decisions.is_exempt_from_audit |= is_fixed_depth
            if request in chosen or is_fixed_depth:
                decisions.budgets[handle][request] = Budget(depth=0)  # At this depth the draft only prefills.
                decisions.first_round_only[handle].add(request)

    def _allot_inside_target(
        self, decisions: RoundDecisions, handle: ProposerHandle, prefilling: Sequence[Request]
    ) -> None:
        """Sets the next depth of a drafter that the target's backend runs, as vLLM runs EAGLE.

        Such a drafter has one depth for the whole batch, and makes the next round's drafts in this round.
        """
        budgets, deepest = decisions.budgets[handle], self._target.max_depth
        auto_depth = 0 if decisions.requests else deepest  # A new prompt must not make a whole batch draft.
        settings = map(handle.depth_for, prefilling)
        depths = [auto_depth if setting == "auto" else min(setting, deepest) for setting in settings]
        for budget in budgets.values():
            takes_whole_depth = handle.info.one_pass or budget.is_fixed_depth
            depths.append(budget.depth if takes_whole_depth else _paying_depth(budget))
        if decisions.already_started:
            decisions.needs_router |= bool(budgets)  # The running plan must halt before a depth can be set.
        else:
            decisions.draft_depth = max(depths, default=0)
        for request in decisions.requests:
            if request.target_draft and request not in budgets and handle.depth_for(request) == "auto":
                # The last round has made this draft already, so its nodes may as well compete for rows. The
                # price is never read. It only keeps the budget from meaning a fixed depth.
                trust = handle.estimate(request).trust
                budgets[request] = Budget(self.max_depth(request), prices=(_HIGHEST_PRICE,), trust=trust)
        if not budgets:
            del decisions.budgets[handle]

    def _give_budgets(
        self,
        decisions: RoundDecisions,
        handle: ProposerHandle,
        chosen: dict[Request, RateAndTrust],
        prices: tuple[float, ...],
        pass_price: float,
    ) -> None:
        """Requests with equal budgets share one object, which a plan then sends only once."""
        shared: dict[tuple[int, float, float], Budget] = {}
        stepped_prices = self._stepped_prices(decisions, len(prices)) if len(decisions.requests) == 1 else ()
        for request, (rate, trust) in chosen.items():
            depth = min(DEEPEST, self.max_depth(request))
            if (key := (depth, rate, trust)) not in shared:
                shared[key] = Budget(
                    depth, prices, pass_price, trust, self._target.trees, rate, stepped_prices
                )
            decisions.budgets[handle][request] = shared[key]
        decisions.is_tentative |= bool(chosen) and not handle.acceptance.is_known
        decisions.needs_router |= bool(chosen) and handle.runs_model and handle.runs_in_router

    def _worth_drafting(
        self,
        handle: ProposerHandle,
        requests: Iterable[Request],
        *,
        batch_size: int,
        num_drafted: int,
        num_beneficiaries: int = 0,
    ) -> dict[Request, RateAndTrust]:
        """Returns the requests for which drafting saves more than its prefill costs, with their estimates.

        Each is judged as one of `num_drafted` drafted requests in a batch. `num_beneficiaries` is the number
        of requests whose speed counts, if that is not the whole batch.
        """
        estimates = {request: handle.estimate(request) for request in requests}
        if not (handle.runs_model and estimates):
            return estimates  # A lookup costs almost nothing, and is sometimes nearly certain.
        model = self._cost_model(handle, num_drafted)
        deepest = min(DEEPEST, handle.info.max_depth, max(0, self._max_rows - batch_size) // num_drafted)
        cost_by_depth = model.chain_costs(batch_size, num_drafted, deepest, num_beneficiaries)
        plain_token_seconds = model.plain_seconds(batch_size) / (num_beneficiaries or batch_size)

        @functools.cache
        def seconds_saved_per_token(rate: float) -> float:
            return plain_token_seconds * (1 - 1 / best_speedup(geometric(rate, deepest), cost_by_depth))

        def pays(request: Request, rate: float) -> bool:
            if (
                num_uncomputed := handle.num_uncomputed(request)
            ) <= FRESH_ROWS:  # Any pass has room for these.
                return seconds_saved_per_token(min(1.0, rate * _BENEFIT_OF_DOUBT)) > 0
            saved_seconds = seconds_saved_per_token(rate) * min(request.remaining, self._answer_tokens)
            return saved_seconds > _PREFILL_MARGIN * model.prefill_seconds(
                num_uncomputed, handle.info.max_rows
            )

        return {request: estimate for request, estimate in estimates.items() if pays(request, estimate.rate)}

    def _allowed_by_audit(
        self, decisions: RoundDecisions, handle: ProposerHandle, requests: list[Request]
    ) -> list[Request]:
        """Returns the requests that the measurements allow drafting for, whatever the model says."""
        account = self._audit.account(decisions)
        if not account.may_draft:
            return []
        if account.may_prefill and handle.acceptance.is_known:
            return requests
        # A draft whose acceptance is unknown is tried on a few prompts, and not on a whole batch of them.
        model, allowed, prefill_seconds_left = self._cost_model(handle, 1), [], 0.0
        if account.may_prefill:
            trial_seconds = _TRIAL_ROUNDS * model.plain_seconds(decisions.expected_batch_size)
            prefill_seconds_left = trial_seconds - account.unamortised_prefill_seconds
        for request in requests:
            if not handle.would_prefill(request):
                allowed.append(request)
            elif prefill_seconds_left > 0:
                allowed.append(request)
                prefill_seconds_left -= model.prefill_seconds(
                    handle.num_uncomputed(request), handle.info.max_rows
                )
        return allowed

    def _cost_model(self, handle: ProposerHandle, num_drafted: int) -> RoundCostModel:
        timing, call_seconds = self._timing, handle.call_seconds(num_drafted, self._timing)
        return RoundCostModel(
            timing.pass_seconds,
            timing.overhead,
            handle.pass_seconds,
            call_seconds,
            handle.info.one_pass,
            timing.request_seconds,
        )

    def _node_prices(self, batch_size: int, num_drafted: int, token_rate: float) -> tuple[float, ...]:
        """Returns the price of each further node of a request, if `num_drafted` requests each add one."""
        max_nodes = min(_MAX_NODES, max(0, self._max_rows - batch_size) // num_drafted)
        added_seconds = rising_steps(
            self._timing.pass_seconds.seconds_for_range(batch_size, max_nodes, num_drafted)
        )
        prices = [seconds * token_rate / num_drafted for seconds in added_seconds]
        return tuple(
            [price if price > LEAST_PRICE else LEAST_PRICE for price in prices if price < _HIGHEST_PRICE]
        )

    def _stepped_prices(self, decisions: RoundDecisions, num_nodes: int) -> tuple[float, ...]:
        """Returns the price of each further node of a batch's only request, without any averaging."""
        seconds = self._timing.pass_seconds.seconds_for_range(1, num_nodes)
        added = [more - fewer for fewer, more in pairwise(seconds)]
        return tuple([max(LEAST_PRICE, decisions.token_rate * each) for each in added])


def _most_urgent(requests: Sequence[Request]) -> set[Request]:
    """Returns the requests of the highest urgency, unless they are more than half of the batch.

    So many would price time at least as highly as the whole batch does, and would gain nothing by it.
    """
    top_priority = min([request.priority for request in requests], default=0)
    urgent = [request for request in requests if request.priority == top_priority]
    return set(urgent) if _USUAL_URGENT_SPEEDUP * len(urgent) <= len(requests) else set()


def _paying_depth(budget: Budget) -> int:
    """Counts the levels of a chain whose chance exceeds the price of a row and a draft pass.

    The result is at least 1, since drafting has already been judged worthwhile.
    """
    levels = enumerate(budget.prices, 1)
    num_paying = sum(budget.rate**level > price + budget.pass_price for level, price in levels)
    return min(budget.depth, max(1, num_paying))
