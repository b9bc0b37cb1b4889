"""Mixed traffic on the real router, with a scripted target, proposers and clock."""

import json
import random
from dataclasses import dataclass, replace

from msgspec import structs

from engine.contracts import Proposer
from engine.controller.proposer_handle import HandleOptions
from engine.messages import Proposal, ProposerInfo
from engine.rounds.router import Router
from engine.serving_state import LoraAdapter
from engine.stats.cluster import ClusterStats, RouterReport
from engine.stats.summary import cluster_json
from engine.tree import Tree
from tests.support.engine import generation, link, run_all
from tests.support.models import byte_tokenizer
from tests.support.scripted import Clock, ScriptedProposer, ScriptedTarget, memory_bound, truth


@dataclass(frozen=True)
class Wave:
    """`times` batches of `batch` alike requests, on which a draft is right at `rate`."""

    rate: float = 0.75
    depth: int | str | None = None
    temperature: float = 0.0
    tag: str | None = None
    method: str | None = None
    tokens: int = 60
    prompt: int = 8
    batch: int = 1
    times: int = 1
    predicted: bool = False
    adapter: str = ""


class Draft(ScriptedProposer):
    """Right as often as the request's wave says, times `skill`."""

    def __init__(self, clock, rates, slowness, skill):
        super().__init__(clock, lambda position: 1.0, lambda rows: slowness * memory_bound(rows))
        self._rates, self._skill, self._luck = rates, skill, random.Random(0)

    def propose(self, asks):
        proposal = super().propose(asks)
        for request_id, tree in proposal.trees.items():
            rate = self._skill * self._rates[request_id]
            tokens = [token + (self._luck.random() >= rate) for token in tree.tokens]
            proposal.trees[request_id] = Tree.chain(tokens, tree.confidences)
        return proposal


class Lookup(Proposer):
    """Finds one right token in every `every`th call, and else nothing."""

    info = ProposerInfo()

    def __init__(self, every):
        self._every, self._calls, self._first = every, 0, {}

    def propose(self, asks):
        self._calls += 1
        trees = {}
        for ask in asks:
            first = self._first.setdefault(ask.id, ask.tokens[0])
            if self._calls % self._every == 0:
                trees[ask.id] = Tree.chain([truth(first, ask.start + len(ask.tokens))], [0.9])
        return Proposal(trees)

    def release(self, ids):
        pass


class Deployment:
    def __init__(self):
        self.clock, self._rates, self._sent = Clock(), {}, 0
        self.router = Router(ScriptedTarget(self.clock), [], byte_tokenizer(), clock=self.clock)
        self.cluster, self.details = ClusterStats(), {}
        self.cluster.mark(0.0)

    def draft(self, name="draft", slowness=0.05, skill=1.0, context=None, **options):
        draft = Draft(self.clock, self._rates, slowness, skill)
        draft.info = ProposerInfo(context, draft.info.max_rows, draft.info.pass_seconds)
        return self._add(HandleOptions(name, "draft_model", **options), draft)

    def lookup(self, name="suffix", every=5):
        return self._add(HandleOptions(name, "suffix"), Lookup(every))

    def serve(self, *waves):
        """Returns the seconds that it took."""
        began = self.clock.now
        for wave in waves:
            for _ in range(wave.times):
                run_all(self.router, [self._generation(wave) for _ in range(wave.batch)])
        return self.clock.now - began

    def idle(self, seconds):
        self.stats()
        self.cluster.mark(self.clock.now)
        self.clock.now += seconds

    def stats(self):
        counts, details = self.router.recorder.counts, self.router.describe() | self.details
        self.cluster.receive(RouterReport("router", 0, 0, counts, details=details), self.clock.now)
        return json.loads(json.dumps(cluster_json(self.cluster, self.clock.now), allow_nan=False))

    def _add(self, options, proposer):
        handle = link(self.router.target, options, proposer, in_worker=proposer.info.runs_model)
        self.router.set_handles([*self.router.handles, handle])
        return self

    def _generation(self, wave):
        self._sent += 1
        first, name = self._sent % 90, f"request-{self._sent}"
        self._rates[name] = wave.rate
        made = generation(
            [first] * wave.prompt,
            wave.tokens,
            wave.depth,
            wave.method,
            wave.tag,
            temperature=wave.temperature,
        )
        answer = [truth(first, wave.prompt + n) + (n % 20 == 19) for n in range(wave.tokens)]
        if wave.adapter:
            listed = (LoraAdapter(wave.adapter, "", wave.adapter),)
            self.router.set_state(structs.replace(self.router.state, adapters=listed))
        prediction = tuple(answer) if wave.predicted else ()
        return replace(made, id=name, prediction=prediction, adapter_name=wave.adapter)
