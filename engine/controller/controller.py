"""Decides how much to speculate for each request, to maximise tokens per second.

Time is priced in tokens: a second costs the tokens that the server lately emitted per second at this batch
size. A tree node is verified if its chance of acceptance exceeds the price of its row in the target's pass.
`allotter.py` decides beforehand which proposers are worth calling.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, compress

from engine.controller.acceptance import Calibration
from engine.controller.allotter import LEAST_PRICE, Allotter
from engine.controller.candidates import FIXED, Candidates
from engine.controller.proposer_handle import ProposerHandle
from engine.controller.pruning import explored
from engine.controller.round_plan import RoundPlan
from engine.controller.timing import RoundTime, RoundTimings
from engine.messages import Proposal, TargetInfo
from engine.plans import DraftOrder
from engine.requests.request import Request
from engine.tree import EMPTY

_LOOKUP_SAVINGS_ROUNDS = 2  # how much of the time saved by lookups may be kept, to pay for waiting for them
# Beside a draft model, a wait for lookups that takes at most this share of a round always pays.
_FREE_WAIT_SHARE = 0.02
_USUAL_ACCEPTED = 3.0  # the most tokens that a draft model is expected to gain for a request in a round


class Controller:
    """Picks the proposed nodes to verify, and learns from the results."""

    def __init__(self, target: TargetInfo) -> None:
        self.timing = RoundTimings(target)
        self._target, self._max_rows = target, target.max_tree_rows or target.max_rows
        self._calibration = Calibration()
        self.allotter = Allotter(target, self.timing)
        self._lookup_credit_seconds = self.timing.plain_seconds(1)
        self._lookups_pay, self._rounds = True, 0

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
                favours_some=bool(plan.urgent),
            )
            for handle in handles
            if not handle.local and (plan.budgets.get(handle) or (handle.options.ahead and prefilling))
        }

    def choose(
        self, plan: RoundPlan, proposals: Mapping[ProposerHandle, Proposal], late: bool = False
    ) -> None:
        """Fills in `plan.trees`. Fixed-depth trees are verified whole, and other nodes compete for rows.

        Proposals that are `late` for their round are only weighed, to learn whether to wait for the next.
        """
        waiting = self._gather(plan, proposals)
        plan.trees = {request.id: EMPTY for request in plan.requests if request.id not in waiting}
        weighed = [each.weigh(self._calibration, not self._target.trees) for each in plan.candidates.values()]
        if plan.urgent:  # An urgent request's nodes that repay its own price do not compete with the others.
            prices = {request.id: price for request, price in plan.urgent.items()}
            for request_id, own in zip(plan.candidates, weighed, strict=True):
                least = prices.get(request_id, FIXED)
                own[:] = [chance + FIXED if least < chance < FIXED else chance for chance in own]
        taken, gain = self._best_nodes(plan, [chance for own in weighed for chance in own])
        first = 0  # `taken` has the nodes of one request after another.
        for (request_id, each), own in zip(plan.candidates.items(), weighed, strict=True):
            nodes = [] if late else list(compress(range(len(own)), taken[first : first + len(own)]))
            plan.trees[request_id], first = each.tree(nodes, own), first + len(own)
        if plan.requests and not plan.needs_router and _has_lookups(plan):
            self._weigh_lookups(plan, weighed, gain)

    def note_verified_draft(
        self, plan: RoundPlan, handle: ProposerHandle, proposal: Proposal, is_resident: bool
    ) -> None:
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
        # A budget of depth 1 is a probe or an answer's end, and gains next to nothing.
        drafted = {r.id: b for own in plan.worker_budgets.values() for r, b in own.items() if b.depth > 1}
        if drafted:  # Only what the lookups expect beyond a draft model's usual gain counts.
            lookups, gain = [handle.name for handle in plan.budgets if handle.local], 0.0
            for (request_id, each), chances in zip(plan.candidates.items(), weighed, strict=True):
                nodes = {n for name in lookups if name in each.offers for n in each.offers[name].confidences}
                rate = drafted[request_id].rate if request_id in drafted else 0.0
                # A chain without end would have rate / (1 - rate) tokens accepted.
                usual = min(_USUAL_ACCEPTED, rate / max(0.01, 1 - rate))
                # A node that must be verified has `FIXED` added to its chance, which the remainder removes.
                gain += max(0.0, sum([chances[node] % FIXED for node in nodes]) - usual)
            trip -= _FREE_WAIT_SHARE * plain
        saved = self._lookup_credit_seconds + gain / plan.token_rate - trip
        self._lookup_credit_seconds = min(max(0.0, saved), _LOOKUP_SAVINGS_ROUNDS * plain)
        self._lookups_pay = saved > 0

    def _gather(self, plan: RoundPlan, proposals: Mapping[ProposerHandle, Proposal]) -> set[str]:
        """Merges the proposals by request. Returns the requests that must wait for their draft's prefill."""
        waiting, candidates = set(), plan.candidates
        for handle, proposal in proposals.items():
            plan.fallbacks += proposal.fallbacks.values()
            for request, budget in plan.budgets[handle].items():
                if (tree := proposal.trees.get(request.id, EMPTY)).tokens:
                    each = candidates.get(request.id) or candidates.setdefault(request.id, Candidates())
                    each.add(handle.name, tree, budget.trust, fixed=budget.is_fixed_depth)
                elif request.id in proposal.behind and budget.is_fixed_depth:
                    waiting.add(request.id)  # A request with a fixed depth never decodes without its draft.
        for request_id in waiting:
            candidates.pop(request_id, None)
        for request in plan.requests:
            matcher = request.matcher and request.current_matcher()
            if matcher and request.id in plan.speculating and request.id not in waiting:
                candidates.setdefault(request.id, Candidates()).constrain(
                    matcher, self.allotter.deepest(request)
                )
        return waiting

    def _best_nodes(self, plan: RoundPlan, chances: list[float]) -> tuple[list[bool], float]:
        """Returns whether to verify each node, and the optional nodes' expected gain in tokens, less cost."""
        # A chance of `FIXED` or more marks a node that must be verified.
        if not chances or min(chances) >= FIXED:
            return [True] * len(chances), 0.0
        # The sort is stable and no child is likelier than its parent, so parents stay ahead.
        order = sorted(range(len(chances)), key=chances.__getitem__, reverse=True)
        negated = [-chances[node] for node in order]  # in ascending order, as `bisect` needs
        fixed, hopeful = bisect_right(negated, -FIXED), bisect_right(negated, -LEAST_PRICE)
        rows, rate = len(plan.requests) + fixed, plan.token_rate
        most = max(0, min(hopeful - fixed, self._max_rows - rows))
        minus_tokens = accumulate(negated[fixed : fixed + most], initial=0.0)
        costs = self.timing.costs.from_rows(rows, most)
        # For each number of optional nodes, this is the price of the pass less their expected tokens.
        net_costs = [tokens + rate * seconds for tokens, seconds in zip(minus_tokens, costs, strict=True)]
        best = net_costs.index(min(net_costs))
        count = explored(best, most, self._rounds + 1)
        taken = [False] * len(chances)
        for node in order[: fixed + count]:
            taken[node] = True
        return taken, net_costs[0] - net_costs[best]

    def score(
        self, plan: RoundPlan, request: Request, emitted: Sequence[int], handles: Sequence[ProposerHandle]
    ) -> dict[str, list[bool]]:
        """Scores the drafts against the output. Returns whether each proposer's top guesses were right."""
        if request.ending and request.ending.reason == "stop":
            self.allotter.note_answer(len(request.tokens) - request.prompt_length)
        if sole := plan.sole_drafts.get(request.id):  # Such a draft has no confidences to calibrate.
            rights = plan.trees[request.id].top_guesses(emitted)
            neutral_claim = sum(rights) / plan.budgets[sole][request].trust  # It leaves the trust as it is.
            sole.record(request, len(rights), sum(rights), neutral_claim)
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

    def time_round(self, plan: RoundPlan, time: RoundTime) -> None:
        self._rounds += 1
        self.timing.observe(time, may_speculate=bool(plan.speculating))
        self.allotter.save_for_probes(time)


def _has_lookups(plan: RoundPlan) -> bool:
    return any(handle.local and not handle.runs_model for handle in plan.budgets)
