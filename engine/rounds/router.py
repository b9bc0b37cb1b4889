"""Runs the rounds of one replica: propose, verify, commit."""

import asyncio
from collections.abc import Callable, Mapping
from itertools import islice
from time import perf_counter
from typing import Any

from tokenizers import Tokenizer

from engine.contracts import Target
from engine.errors import RequestError, TargetLostError
from engine.grammar import Grammars, Guide
from engine.logs import logger
from engine.messages import Occupancy, Proposal, Step, StepResult
from engine.rounds.controller import Controller, Plan
from engine.rounds.link import Link
from engine.rounds.recorder import Phases, Recorder
from engine.rounds.request import Generation, Request
from engine.tree import ROOT, Tree

_ALONE_AFTER_CRASHES = 2
_DESCRIBED_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 64, 128, 256, 512)


class Router:
    def __init__(
        self,
        target: Target,
        links: list[Link],
        tokenizer: Tokenizer,
        max_waiting: int = 1024,
        clock: Callable[[], float] = perf_counter,
        grammars: Grammars | None = None,
    ) -> None:
        self.target, self.links, self._grammars = target, links, grammars
        self.controller, self.recorder = Controller(target.info), Recorder()
        self.requests: dict[str, Request] = {}
        self._tokenizer, self._max_waiting, self._clock = tokenizer, max_waiting, clock
        self._unsent: dict[str, Request] = {}  # the requests that the target does not hold
        self._dropped: list[str] = []
        self._occupancy = Occupancy()
        self._work = asyncio.Event()

    @property
    def occupancy(self) -> Occupancy:
        running = min(self._occupancy.running, len(self.requests))
        return Occupancy(running, len(self.requests) - running, self._occupancy.held_blocks)

    @property
    def busy(self) -> bool:
        return bool(self.requests or self._dropped)

    async def prepare(self, generation: Generation) -> None:
        """Compiles its grammar beside the rounds, so that `submit` finds it ready."""
        if generation.sampling.grammar:
            await asyncio.to_thread(self._guide, generation)

    def submit(self, generation: Generation) -> Request:
        max_tokens = self._max_tokens(generation)
        method = generation.speculation.method
        known = {name for link in self.links for name in (link.options.method, link.name)}
        if method is not None and method not in known and not generation.resumed:
            choices = ", ".join(sorted(known)) or "none"
            raise RequestError(
                f"No proposer {method!r} is configured (configured: {choices}).", param="speculation.method"
            )
        if len(self.requests) >= self._seats() + self._max_waiting and not generation.resumed:
            self.recorder.counts.count("rejected")
            raise RequestError(
                f"The server is busy: max_waiting_requests ({self._max_waiting}) is reached.", 429
            )
        request = Request(generation, max_tokens, self._tokenizer, self._guide(generation))
        request.fixed_depth = max(
            (d for link in self.links if (d := link.depth_for(request)) != "auto"), default=0
        )
        self.cancel(request.id)
        self.requests[request.id] = self._unsent[request.id] = request
        self._work.set()
        return request

    def cancel(self, request_id: str) -> None:
        if request_id in self.requests:
            self.recorder.counts.count("finished", label="abort")
            self._remove(request_id)

    def relink(self, links: list[Link]) -> None:
        for link in self.links:
            if link not in links:
                link.release(list(self.requests))
        self.links = links

    def describe(self) -> dict[str, Any]:
        """The settings in force and the costs learned, for `/stats`."""
        rows = [n for n in _DESCRIBED_ROWS if n <= self.target.info.max_rows]
        return {
            "max_model_len": self.target.info.max_model_len,
            "max_num_seqs": self.target.info.max_running,
            "pass_seconds": {str(n): self.controller.costs(n) for n in rows},
            "overhead_seconds": self.controller.plain_seconds(1) - self.controller.costs(1),
            "proposers": [
                {
                    "name": link.name,
                    "method": link.options.method,
                    "num_speculative_tokens": link.options.depth,
                    "share": link.options.share[1] - link.options.share[0],
                    "draft_ahead": link.options.ahead,
                    "available": link.channel.available,
                    "pass_seconds": {str(n): link.costs(n) for n in rows} if link.costs else None,
                }
                for link in self.links
            ],
        }

    def wake(self) -> None:
        """Runs a round even if idle, which finds out whether the target is still there."""
        self._work.set()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            try:
                await self.run_round()
            except TargetLostError as error:
                logger.warning("The target was lost, and its requests will resume: %s", error)
                await self._recover()
            if not self.busy:
                self._work.clear()

    async def run_round(self) -> None:
        began, phases = self._clock(), Phases()
        plan = self.controller.allot([r for r in self.requests.values() if r.decoding], self.links)
        self.controller.allot_prompts(plan, self._prefilling(), self.links)
        proposals = await self._propose(plan, phases)
        self.controller.choose(plan, proposals)
        result = await self._verify(plan, proposals, phases)
        self._commit(plan, proposals, result, phases, began)

    async def _propose(self, plan: Plan, phases: Phases) -> dict[Link, Proposal]:
        began = self._clock()
        # Lookups go first and never yield, so no request can leave between allotting and asking.
        proposals = {link: await link.propose(b) for link, b in plan.budgets.items() if not link.costs}
        phases.draft = self._clock() - began
        if models := [link for link in plan.budgets if link.costs]:
            answers = await asyncio.gather(*(self._ask(link, plan) for link in models))
            proposals |= zip(models, answers, strict=True)
            phases.draft += max(answer.seconds for answer in answers)
            phases.transport = max(0.0, self._clock() - began - phases.draft)
        return proposals

    async def _ask(self, link: Link, plan: Plan) -> Proposal:
        budgets = {r: budget for r, budget in plan.budgets[link].items() if r.id in self.requests}
        began = self._clock()
        proposal = await link.propose(budgets) if budgets else Proposal({})
        link.time_call(self._clock() - began, proposal)
        return proposal

    async def _verify(self, plan: Plan, proposals: Mapping[Link, Proposal], phases: Phases) -> StepResult:
        trees = {i: tree for i, tree in plan.trees.items() if i in self.requests}
        added = self._take_unsent()
        masks = self._masks([r for r in (*added, *plan.requests) if r.guide and r.id in self.requests], trees)
        additions = tuple(r.as_addition() for r in added if r.id in self.requests)
        step = Step(additions, tuple(self._dropped), trees, masks)
        self._dropped.clear()
        began = self._clock()
        verifying = asyncio.ensure_future(self.target.verify(step))
        if ahead := [link for link in self.links if link.options.ahead]:
            await asyncio.sleep(0)  # the target's call leaves first
            prefilling = self._prefilling()
            for link in ahead:
                asked = proposals[link].trees if link in proposals else {}
                link.expect(
                    [r for r in prefilling if link.depth_for(r)], {i: trees[i] for i in asked if i in trees}
                )
        result = await verifying
        phases.verify = result.model_seconds
        plan.target_overhead = max(0.0, self._clock() - began - result.model_seconds)
        phases.transport += max(0.0, plan.target_overhead - result.scheduling_seconds)
        return result

    def _commit(
        self, plan: Plan, proposals: Mapping[Link, Proposal], result: StepResult, phases: Phases, began: float
    ) -> None:
        self._occupancy = result.occupancy
        for request_id, reason in result.failed.items():
            self._fail(request_id, reason)
        for request_id in result.preempted:
            if request_id in self.requests:
                self.requests[request_id].decoding = False
                self._release([request_id])

        verified = self._clock()
        advanced = [(r, verdict) for i, verdict in result.verdicts.items() if (r := self._held(i))]
        emitted = [request.commit(verdict) for request, verdict in advanced]
        phases.detokenising = self._clock() - verified

        timing = None
        if result.verdicts and not result.prefill_rows:
            batch, seconds = len(result.verdicts), self._clock() - began
            rows = batch + sum(verdict.verified for verdict in result.verdicts.values())
            tokens = sum(len(verdict.tokens) for verdict in result.verdicts.values())
            self.controller.time_round(batch, rows, tokens, phases.verify, plan.target_overhead, seconds)
            timing = seconds, self.controller.plain_seconds(batch)
        links = {link.name: link for link in proposals}
        guesses = {
            request.id: self.controller.score(plan, request, verdict.tokens[:count], links)
            for (request, verdict), count in zip(advanced, emitted, strict=True)
        }
        # Where there is a model, its guesses stand for the request: a lookup's are few, and picked.
        leading = {link.name for link in self.links if link.costs} or set(links)
        with self.recorder.own_cost():
            for (request, verdict), count in zip(advanced, emitted, strict=True):
                self.recorder.tokens(request, count)
                if request.id in plan.trees:
                    hits = self.recorder.guesses(guesses[request.id], leading)
                    self.recorder.decode(plan, request, verdict, count, timing, hits)
        for request, _ in advanced:
            if request.ending:
                self._remove(request.id)
        accounted = phases.draft + phases.verify + phases.transport + phases.detokenising
        phases.scheduling = max(0.0, self._clock() - began - accounted)
        with self.recorder.own_cost():
            self.recorder.round(plan, list(proposals.values()), result, phases)

    def _guide(self, generation: Generation) -> Guide | None:
        grammar = generation.sampling.grammar
        assert self._grammars or not grammar
        return self._grammars.guide(grammar) if self._grammars and grammar else None

    def _masks(self, requests: list[Request], trees: Mapping[str, Tree]) -> dict[str, tuple[bytes, ...]]:
        masks = {}
        distinct: dict[bytes, bytes] = {}  # most are alike, and one object is pickled once
        for request in requests:
            guide, tree = request.current_guide(), trees.get(request.id, Tree())
            assert guide
            first, *rest = (guide.mask(tree.path(node)) for node in range(ROOT, len(tree)))
            if first is None or guide.error:
                self._fail(request.id, f"The schema or pattern cannot be followed: {guide.error}", 400)
            else:  # any mask will do below a node that ends the answer
                masks[request.id] = tuple(
                    distinct.setdefault(row or first, row or first) for row in (first, *rest)
                )
        return masks

    def _prefilling(self) -> list[Request]:
        """The requests whose prompts the target is reading, or will read next."""
        return [r for r in islice(self.requests.values(), self._seats()) if not r.decoding]

    def _seats(self) -> int:
        """While the target has room, a burst that it has not seen yet is not a queue."""
        return max(1, self._occupancy.running if self._occupancy.waiting else self.target.info.max_running)

    def _held(self, request_id: str) -> Request | None:
        return None if request_id in self._unsent else self.requests.get(request_id)

    def _take_unsent(self) -> list[Request]:
        """After repeated crashes the requests that were there go one at a time, to find the cause."""
        suspect = (
            next((r for r in self.requests.values() if r.crashes >= _ALONE_AFTER_CRASHES), None)
            if self._unsent
            else None
        )
        if suspect is None:
            taken = list(self._unsent.values())
        else:
            taken = [suspect] if suspect.id in self._unsent else []
        for request in taken:
            del self._unsent[request.id]
        return taken

    async def _recover(self) -> None:
        held = [r for r in self.requests.values() if r.id not in self._unsent]
        self.recorder.counts.count("target_restarts")
        for request in held:
            request.decoding = False
            request.crashes += 1
        if len(held) == 1 and held[0].crashes > _ALONE_AFTER_CRASHES:
            self._fail(held[0].id, "This request crashed the target each time that it was tried.")
        self._unsent, self._dropped, self._occupancy = dict(self.requests), [], Occupancy()
        await self.target.recover()

    def _max_tokens(self, generation: Generation) -> int:
        limit, prompt = self.target.info.max_model_len, len(generation.prompt)
        if prompt + (generation.max_tokens or 1) > limit:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens (max_model_len), but the "
                f"request has {prompt} in the prompt and asks for {generation.max_tokens or 1} more.",
                param="max_tokens" if prompt < limit else "prompt",
            )
        return generation.max_tokens or limit - prompt

    def _fail(self, request_id: str, reason: str, status: int = 500) -> None:
        if request := self.requests.get(request_id):
            request.fail(RequestError(reason, status))
            self.recorder.counts.count("finished", label="error")
            self._remove(request_id)

    def _remove(self, request_id: str) -> None:
        del self.requests[request_id]
        if self._unsent.pop(request_id, None) is None:
            self._dropped.append(request_id)
        self._release([request_id])

    def _release(self, ids: list[str]) -> None:
        for link in self.links:
            link.release(ids)
