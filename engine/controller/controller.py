"""Decides how much to speculate for each request, to maximise tokens per second.

Time is priced in tokens: a second costs the tokens that the server lately emitted per second at this batch
size. A tree node is verified if its chance of acceptance exceeds the price of its row in the target's pass.
`allotter.py` decides beforehand which proposers are worth calling.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, compress

from engine.controller.allotter import LEAST_PRICE, Allotter
from engine.controller.audit import Audit
from engine.controller.calibration import Calibration
from engine.controller.candidates import MUST_VERIFY, Candidates
from engine.controller.decisions import RoundDecisions
from engine.controller.lookup_wait import LookupWaitPolicy
from engine.controller.proposer_handle import ProposerHandle
from engine.controller.pruning import with_exploration
from engine.controller.timing import MeasuredRound, TimingEstimator
from engine.messages import Proposal, TargetInfo
from engine.plans import DraftOrder
from engine.requests.request import Request
from engine.tree import EMPTY


class Controller:
    """Picks the proposed nodes to verify, and learns from the results."""

    def __init__(self, target: TargetInfo) -> None:
        self._target, self._max_rows = target, target.max_tree_rows or target.max_rows
        self.timing = TimingEstimator(target)
        self.audit = Audit(self.timing)
        self.allotter = Allotter(target, self.timing, self.audit)
        self._calibration, self._lookup_wait = Calibration(), LookupWaitPolicy(self.timing)
        self._num_timed_rounds = 0

    def waits_for_router(self, decisions: RoundDecisions) -> bool:
        """Whether the first rank should wait for the router's trees in rounds like this one."""
        return decisions.needs_router or self._lookup_wait.should_wait(decisions)

    def orders(
        self, decisions: RoundDecisions, handles: Sequence[ProposerHandle], prefilling: Sequence[Request]
    ) -> dict[str, DraftOrder]:
        """Tells the first rank what to ask of each proposer that runs in a worker."""
        return {
            handle.name: handle.issue_order(
                decisions.budgets.get(handle, {}),
                decisions.first_round_only.get(handle, ()),
                self._calibration.corrections(handle.name),
                prefilling,
                self.timing.pass_seconds,
                has_urgent_requests=bool(decisions.urgent_prices),
            )
            for handle in handles
            if not handle.runs_in_router
            if decisions.budgets.get(handle) or (handle.options.ahead and prefilling)
        }

    def choose(
        self, decisions: RoundDecisions, proposals: Mapping[ProposerHandle, Proposal], late: bool = False
    ) -> None:
        """Fills in `decisions.trees`. Fixed-depth trees are verified whole, and other nodes compete for rows.

        Proposals that are `late` for their round are only scored, to learn whether to wait for the next.
        """
        stalled = self._merge_proposals(decisions, proposals)
        decisions.trees = {request.id: EMPTY for request in decisions.requests if request.id not in stalled}
        by_request, only_chains = decisions.candidates, not self._target.trees
        scores = [candidates.scores(self._calibration, only_chains) for candidates in by_request.values()]
        if decisions.urgent_prices:
            _require_urgent_nodes(decisions, scores)
        is_taken, net_tokens = self._best_nodes(decisions, [score for row in scores for score in row])
        start = 0  # `is_taken` has the nodes of one request after another.
        for (request_id, candidates), node_scores in zip(by_request.items(), scores, strict=True):
            end = start + len(node_scores)
            nodes = [] if late else list(compress(range(len(node_scores)), is_taken[start:end]))
            decisions.trees[request_id], start = candidates.tree(nodes, node_scores), end
        self._lookup_wait.observe(decisions, scores, net_tokens)

    def note_verified_draft(
        self, decisions: RoundDecisions, handle: ProposerHandle, proposal: Proposal, is_resident: bool
    ) -> None:
        """Notes a draft whose first nodes the first rank has verified, so that its guesses can be checked."""
        decisions.fallbacks += proposal.fallbacks.values()
        for request, budget in decisions.budgets[handle].items():
            if not (tree := proposal.trees.get(request.id, EMPTY)).tokens:
                continue
            decisions.trees[request.id] = tree
            if is_resident and request.id not in decisions.candidates:
                decisions.sole_drafts[request.id] = handle
            else:
                candidates = _candidates_of(decisions, request)
                candidates.chosen = candidates.add(handle.name, tree, budget.trust, must_verify=False)

    def _merge_proposals(
        self, decisions: RoundDecisions, proposals: Mapping[ProposerHandle, Proposal]
    ) -> set[str]:
        """Fills in `decisions.candidates`. Returns the requests that must wait for their draft's prefill."""
        stalled = set()
        for handle, proposal in proposals.items():
            decisions.fallbacks += proposal.fallbacks.values()
            for request, budget in decisions.budgets[handle].items():
                if (tree := proposal.trees.get(request.id, EMPTY)).tokens:
                    candidates = _candidates_of(decisions, request)
                    candidates.add(handle.name, tree, budget.trust, must_verify=budget.is_fixed_depth)
                elif request.id in proposal.behind and budget.depth and budget.is_fixed_depth:
                    stalled.add(request.id)  # A request with a fixed depth waits for its draft's prefill.
        for request_id in stalled:
            decisions.candidates.pop(request_id, None)
        for request in decisions.requests:
            matcher = request.matcher and request.current_matcher()
            if matcher and request.id in decisions.speculating and request.id not in stalled:
                _candidates_of(decisions, request).constrain(matcher, self.allotter.max_depth(request))
        return stalled

    def _best_nodes(self, decisions: RoundDecisions, scores: list[float]) -> tuple[list[bool], float]:
        """Returns whether to verify each node, and the optional nodes' expected tokens less their price."""
        if not scores or min(scores) >= MUST_VERIFY:
            return [True] * len(scores), 0.0
        # The sort is stable and no child is likelier than its parent, so parents stay ahead.
        best_first = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        negated = [-scores[node] for node in best_first]  # in ascending order, as `bisect` needs
        num_required = bisect_right(negated, -MUST_VERIFY)
        num_worth_a_row = bisect_right(negated, -LEAST_PRICE) - num_required
        required_rows = len(decisions.requests) + num_required
        max_optional = max(0, min(num_worth_a_row, self._max_rows - required_rows))
        # Entry n of each of these three is for a pass with the n best optional nodes.
        negated_tokens = accumulate(negated[num_required : num_required + max_optional], initial=0.0)
        pass_seconds = self.timing.pass_seconds.seconds_for_range(required_rows, max_optional)
        net_prices = [
            decisions.token_rate * seconds + negated_gain
            for seconds, negated_gain in zip(pass_seconds, negated_tokens, strict=True)
        ]
        best_count = net_prices.index(min(net_prices))
        num_optional = with_exploration(best_count, max_optional, self._num_timed_rounds + 1)
        is_taken = [False] * len(scores)
        for node in best_first[: num_required + num_optional]:
            is_taken[node] = True
        return is_taken, net_prices[0] - net_prices[best_count]

    def check_guesses(
        self,
        decisions: RoundDecisions,
        request: Request,
        emitted: Sequence[int],
        handles: Sequence[ProposerHandle],
    ) -> dict[str, list[bool]]:
        """Compares the drafts with the output. Returns whether each proposer's top guesses were right."""
        if request.ending and request.ending.reason == "stop":
            self.allotter.note_answer_length(len(request.tokens) - request.prompt_length)
        if sole := decisions.sole_drafts.get(request.id):  # Such a draft has no confidences to calibrate.
            hits = decisions.trees[request.id].top_guesses(emitted)
            # This is the confidence that would leave the proposer's trust as it is.
            confidence = sum(hits) / decisions.budgets[sole][request].trust
            sole.record_guesses(request, len(hits), sum(hits), confidence)
            return {sole.name: hits}
        if (candidates := decisions.candidates.get(request.id)) is None:
            return {}
        # Each step is a node of the emitted path, and the child that the target then picked, if any.
        steps, hits_by_proposer = list(candidates.along(emitted)), {}
        for parent, picked in steps:
            for node in candidates.guessed_below(parent):
                self._calibration.record(candidates.opinions(node, parent), node == picked)
        for handle in handles:
            if offer := candidates.offers.get(handle.name):
                top = offer.top_guesses
                guesses = [(top[parent], picked) for parent, picked in steps if parent in top]
                hits_by_proposer[handle.name] = hits = [guess == picked for guess, picked in guesses]
                if guesses:
                    confidence = sum([offer.confidences[guess] for guess, _ in guesses])
                    handle.record_guesses(request, len(hits), sum(hits), confidence)
        return hits_by_proposer

    def time_round(self, decisions: RoundDecisions, measured: MeasuredRound) -> None:
        """Learns from the time of a round in which the target did no prefill."""
        self._num_timed_rounds += 1
        self.timing.observe(measured, may_speculate=bool(decisions.speculating))
        if decisions.speculating:
            self.allotter.probes.save_up(measured)


def _candidates_of(decisions: RoundDecisions, request: Request) -> Candidates:
    return decisions.candidates.get(request.id) or decisions.candidates.setdefault(request.id, Candidates())


def _require_urgent_nodes(decisions: RoundDecisions, scores: Sequence[list[float]]) -> None:
    """An urgent request's nodes that repay its own price do not compete with the other requests' nodes."""
    prices = {request.id: price for request, price in decisions.urgent_prices.items()}
    for request_id, node_scores in zip(decisions.candidates, scores, strict=True):
        price = prices.get(request_id, math.inf)
        node_scores[:] = [
            score + MUST_VERIFY if price < score < MUST_VERIFY else score for score in node_scores
        ]
