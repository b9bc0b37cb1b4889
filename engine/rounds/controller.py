"""Spends each round's rows where they buy the most tokens per second.

Time is priced in tokens: a second costs what the server lately emitted in one at this batch size.
A node is verified if its chance of acceptance exceeds the price of its row, and a proposer is
asked if the nodes that it usually offers repay its own passes as well.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from engine.contracts import DRAFT_TOO_SLOW, LOAD, NOT_PAYING
from engine.messages import Budget, Proposal, TargetInfo
from engine.rounds.beliefs import Calibration
from engine.rounds.candidates import Candidate, Candidates
from engine.rounds.costs import PassCosts, follow, rising_steps
from engine.rounds.link import Link
from engine.rounds.request import Request
from engine.tree import Tree

MAX_AUTO_DEPTH = 16
_MAX_NODES = 32
_LEAST_PRICE = 0.02
_PROBE_SHARE = 0.015  # of the time, spent on asking proposers that have not been paying
_PROBE_DEBT_ROUNDS = 4  # how far one probe may overdraw that share
_PROBE_SAVINGS_SECONDS = 1.0
_HOPEFUL_RATE = 0.95
_LIKELY_ANSWER_TOKENS = 256  # of an answer that is allowed more
_PLAIN_EVERY = 200  # rounds; times plain decoding, which the speedup is measured against
_EXPLORE_EVERY = 24  # rounds; tries a pass of another size than the best one known


@dataclass(slots=True)
class Plan:
    """One round's decisions, filled in as the round goes."""

    requests: Sequence[Request]
    token_rate: float = 0.0
    budgets: defaultdict[Link, dict[Request, Budget]] = field(default_factory=lambda: defaultdict(dict))
    fallbacks: list[str] = field(default_factory=list)
    speculating: set[str] = field(default_factory=set)
    candidates: dict[str, Candidates] = field(default_factory=dict)
    nodes: dict[str, list[Candidate]] = field(default_factory=dict)  # of each tree, in its order
    trees: dict[str, Tree] = field(default_factory=dict)
    target_overhead: float = 0.0  # seconds of the verify call outside the model


class Controller:
    def __init__(self, target: TargetInfo) -> None:
        self.costs = PassCosts(target.pass_seconds, target.max_rows)
        self._target, self._max_rows = target, target.max_rows
        self._calibration = Calibration()
        self._overhead = 0.0  # seconds of a plain round outside the model
        self._gains: dict[int, tuple[float, float]] = {}  # by batch size: plain and real seconds
        self._probe_seconds = 0.0
        self._rounds = 0

    def plain_seconds(self, batch: int) -> float:
        return self.costs(batch) + self._overhead

    def allot(self, requests: Sequence[Request], links: Sequence[Link]) -> Plan:
        plan = Plan(requests)
        if not requests:
            return plan
        self._rounds += 1
        plan.token_rate = self._token_rate(len(requests))
        for link in links:
            automatic = []
            for request in requests:
                if not (depth := link.depth_for(request)):
                    continue
                plan.speculating.add(request.id)
                if request.remaining == 1:
                    continue
                if obstacle := link.obstacle(request):
                    plan.fallbacks.append(obstacle)
                elif depth != "auto":
                    plan.budgets[link][request] = Budget(min(depth, self._deepest(request)))
                elif self._rounds % _PLAIN_EVERY:
                    automatic.append(request)
            if automatic:
                self._allot_automatic(plan, link, automatic)
        return plan

    def allot_prompts(self, plan: Plan, prefilling: Sequence[Request], links: Sequence[Link]) -> None:
        """Lets a draft that will be asked read a prompt chunk by chunk, in turns with the target.

        A stream would otherwise stop after its first token for as long as that takes.
        """
        batch = [*plan.requests, *prefilling]
        for link in links:
            if not (prefilling and link.costs) or link.options.ahead or link.channel.info.reads_states:
                continue
            later = Plan(batch, self._token_rate(len(batch)))
            hope = Budget(0, self._prices(later, len(batch)), self._step_price(later, link, len(batch)))
            for request in prefilling:
                depth = link.depth_for(request)
                if not depth or request.remaining <= 2 or link.obstacle(request) or not link.unread(request):
                    continue
                if depth != "auto" or self._pays(later, link, request, hope):
                    plan.budgets[link][request] = Budget(depth=0)

    def _deepest(self, request: Request) -> int:
        return min(self._target.max_depth, request.remaining - 1)

    def _token_rate(self, batch: int) -> float:
        plain, real = self._gains.get(batch.bit_length(), (1.0, 1.0))
        return max(1.0, plain / real) * batch / self.plain_seconds(batch)

    def _step_price(self, plan: Plan, link: Link, sharing: int) -> float:
        return plan.token_rate * link.costs(sharing) / sharing if link.costs else 0.0

    def _allot_automatic(self, plan: Plan, link: Link, requests: list[Request]) -> None:
        prices = self._prices(plan, len(requests))
        if not prices:
            plan.fallbacks += [LOAD] * len(requests)
            return
        step = self._step_price(plan, link, len(requests))
        declined = []
        for request in requests:
            trust = link.progress(request).hits.trust
            budget = Budget(
                min(MAX_AUTO_DEPTH, self._deepest(request)), prices, step, trust, self._target.trees
            )
            if self._pays(plan, link, request, budget):
                plan.budgets[link][request] = budget
            else:
                declined.append(request)
        cause = DRAFT_TOO_SLOW if prices[0] + step >= _HOPEFUL_RATE else NOT_PAYING
        plan.fallbacks += [cause] * len(declined)
        if declined and self._probe_seconds >= 0:
            self._probe(plan, link, declined, Budget(1, prices[:1], step))

    def _probe(self, plan: Plan, link: Link, declined: list[Request], budget: Budget) -> None:
        """Asks for one guess. It times the draft, and is scored even if it is not verified."""
        assert link.costs
        most = self._probe_seconds + _PROBE_DEBT_ROUNDS * self.plain_seconds(len(plan.requests))
        for request in sorted(declined, key=lambda r: link.progress(r).asked_at - len(r.tokens)):
            if (cost := link.costs(link.unread(request)) + link.overhead) <= most:
                plan.budgets[link][request] = replace(budget, trust=link.progress(request).hits.trust)
                self._probe_seconds -= cost
                return

    def _pays(self, plan: Plan, link: Link, request: Request, budget: Budget) -> bool:
        """Whether chains as good as the usual ones save more time than it takes to read the text."""
        if not link.costs:
            return True  # a lookup costs next to nothing, and now and then it is sure
        rate, plain = (
            link.progress(request).hits.rate,
            self.plain_seconds(len(plan.requests)) / len(plan.requests),
        )
        tokens, seconds = 1.0, plain + link.overhead / len(plan.requests)
        for depth, price in enumerate(budget.prices, 1):
            if rate**depth <= price + budget.step_price:
                break
            tokens += rate**depth
            seconds += (price + budget.step_price) / plan.token_rate
        saved = (plain - seconds / tokens) * min(request.remaining, _LIKELY_ANSWER_TOKENS)
        return saved > link.unread(request) * link.costs(64) / 64

    def _prices(self, plan: Plan, sharing: int) -> tuple[float, ...]:
        """What each further node costs a request, if `sharing` requests all add one."""
        batch = len(plan.requests)
        most = min(_MAX_NODES, (self._max_rows - batch) // sharing)
        steps = rising_steps([self.costs(batch + nodes * sharing) for nodes in range(most + 1)])
        prices = (max(_LEAST_PRICE, step * plan.token_rate / sharing) for step in steps)
        return tuple(price for price in prices if price < _HOPEFUL_RATE)

    def choose(self, plan: Plan, proposals: Mapping[Link, Proposal]) -> None:
        """Fills in the trees to verify. A fixed depth is taken whole; the rest compete for rows."""
        waiting = set()
        for link, proposal in proposals.items():
            plan.fallbacks += proposal.fallbacks.values()
            for request, budget in plan.budgets[link].items():
                if tree := proposal.trees.get(request.id):
                    candidates = plan.candidates.setdefault(request.id, Candidates())
                    candidates.add(link.name, tree, budget.trust, chosen=not budget.prices)
                elif request.id in proposal.behind and not budget.prices:
                    waiting.add(request.id)  # for the draft to read its prompt: its chain is never cut
        for request in plan.requests:
            if (
                request.id in plan.speculating
                and request.id not in waiting
                and (guide := request.current_guide())
            ):
                plan.candidates.setdefault(request.id, Candidates()).constrain(guide, self._deepest(request))
        nodes = [node for each in plan.candidates.values() for node in each.weigh(self._calibration)]
        if not self._target.trees:
            nodes = [node for each in plan.candidates.values() for node in each.straighten()]
        # The sort is stable and no child is likelier than its parent, so parents stay ahead.
        optional = sorted((node for node in nodes if not node.chosen), key=lambda node: -node.chance)
        rows = len(plan.requests) + len(nodes) - len(optional)
        for node in optional[: self._best_count(plan, rows, optional)]:
            node.chosen = True
        for request in plan.requests:
            if request.id in plan.candidates:
                plan.trees[request.id], plan.nodes[request.id] = plan.candidates[request.id].tree()
            elif request.id not in waiting:
                plan.trees[request.id] = Tree()

    def _best_count(self, plan: Plan, rows: int, nodes: Sequence[Candidate]) -> int:
        chances = [
            node.chance for node in nodes[: max(0, self._max_rows - rows)] if node.chance > _LEAST_PRICE
        ]
        gains = enumerate(accumulate(chances, initial=0.0))
        best, _ = max(gains, key=lambda gain: gain[1] - plan.token_rate * self.costs(rows + gain[0]))
        if self._rounds % _EXPLORE_EVERY == 0:
            return min(len(chances), best + 1 + best // 4)
        return best

    def score(
        self, plan: Plan, request: Request, emitted: Sequence[int], links: Mapping[str, Link]
    ) -> list[tuple[str, bool]]:
        """Checks every guess against the emitted tokens. Returns how each first guess did."""
        results = []
        candidates = plan.candidates.get(request.id)
        for node, token in candidates.along(emitted) if candidates else ():
            for child in node.children.values():
                if child.opinions:  # a token that a grammar forces has none
                    self._calibration.record(child.opinions, child.token == token)
            for name, guess in node.speakers.items():
                links[name].progress(request).hits.record(guess.token == token, guess.confidences[name])
                results.append((name, guess.token == token))
        return results

    def time_round(
        self, batch: int, rows: int, tokens: int, model: float, overhead: float, whole: float
    ) -> None:
        """Learns from a round without prefill. `overhead` is what it would have cost if plain."""
        self.costs.observe(rows, model)
        self._overhead = follow(self._overhead, overhead)
        self._probe_seconds = min(_PROBE_SAVINGS_SECONDS, self._probe_seconds + _PROBE_SHARE * whole)
        plain = self.plain_seconds(batch)
        earned, spent = self._gains.get(batch.bit_length(), (4 * plain, 4 * plain))
        # A draft that reads a prompt makes one long round, which says nothing about the next.
        whole = min(whole, 2 * (model + overhead))
        self._gains[batch.bit_length()] = (0.95 * earned + tokens / batch * plain, 0.95 * spent + whole)
