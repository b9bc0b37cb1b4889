"""The whole engine in one process: the real router, target and proposers, without Ray."""

import asyncio
from collections import defaultdict
from dataclasses import replace
from itertools import count

import torch

from engine.controller.proposer_handle import HandleOptions, ProposerHandle
from engine.controller.timing import MeasuredRound
from engine.device.parallel import Shard
from engine.errors import RequestError
from engine.grammar.matcher import GrammarCompiler
from engine.loader.tokenizer import load_tokenizer
from engine.messages import Sampling
from engine.model.spec import Runtime
from engine.native.loading import load_target
from engine.native.target import NativeTarget
from engine.requests.request import Generation, Output, Speculation
from engine.rounds.colocated import ColocatedProposer
from engine.rounds.local_target import InProcessTarget
from engine.rounds.router import Router
from engine.rounds.target_drafts import TargetDrafts
from proposers.options import WorkerOptions
from proposers.registry import parse_live_config
from proposers.vllm_speculators import SpeculatorOptions
from tests.support.models import spec_of

_ids = count()


class InProcess(InProcessTarget):
    """Gives the event loop a turn in each round, and lets a test take a proposer down."""

    def __init__(self, *clock, **resident):
        super().__init__(*clock, **resident)
        self.down = set()

    def can_draft(self, proposer):
        return proposer not in self.down and super().can_draft(proposer)

    async def result(self):
        await asyncio.sleep(0)
        return await super().result()


def link(target, options, proposer, in_worker=True):
    """A router's handle on a proposer. One that is `in_worker` is called by the target, as if colocated."""
    if not in_worker:
        return ProposerHandle(options, proposer)
    channels = {name: session.channel for name, session in target.runner.sessions.items()}
    target.runner.connect(channels | {options.name: ColocatedProposer(lambda: proposer)})
    return ProposerHandle(options, proposer.info)


def proposer_of(router, index=0):
    handle = router.handles[index]
    return handle.router_proposer or router.target.runner.sessions[handle.name].channel.proposer


class LocalTarget(InProcess):
    def __init__(self, spec, runtime, second_rank=None, load=None):
        super().__init__(
            open_resident=lambda *batch: None if second_rank else self.rank.open_resident(*batch)
        )
        self._second = second_rank
        torch.set_num_threads(1)

        def own():
            if load:
                return load(spec, runtime)
            return NativeTarget(load_target(spec, runtime, Shard(0, 2 if second_rank else 1)), runtime)

        self.rank, self.other_rank_bytes = self._both("load", (spec, runtime), own)
        self.info, _ = self._both("reset", (), self.rank.reset)

    def verify(self, step):
        ours, theirs = self._both("step", (step,), lambda: self.rank.step(step))
        assert theirs is None or theirs.verdicts == ours.verdicts
        return ours

    async def recover(self):
        await super().recover()
        self._both("reset", (), self.rank.reset)

    def _both(self, method, args, own):
        return self._second.mirror(method, args, own) if self._second else (own(), None)


def generation(prompt, max_tokens, depth=None, method=None, tag=None, **sampling):
    return Generation(
        f"request-{next(_ids)}",
        tuple(prompt),
        Sampling(**sampling),
        max_tokens,
        speculation=Speculation(depth, method, tag),
    )


def speculated(results):
    """Whether guesses were both accepted and rejected, over these outputs or requests."""
    counts = [(each.ending or each).acceptance for each in results]
    return 0 < sum(own.accepted_tokens for own in counts) < sum(own.draft_tokens for own in counts)


class Inbox:
    """Keeps what a router delivers, by request."""

    def __init__(self, router):
        self._news = defaultdict(list)
        router.deliver = lambda news: [self._news[request_id].append(item) for request_id, item in news]

    def ended(self, request):
        return any(isinstance(item, RequestError) or item.ending for item in self._news[request.id][-1:])

    def whole(self, request):
        if isinstance(last := self._news[request.id][-1], RequestError):
            raise last
        return Output.join(self._news[request.id])


def run_rounds(router):
    async def main():
        while router.busy:
            await router.run_round()

    asyncio.run(main())


def run_all(router, generations):
    """The whole output of each generation, all submitted at once."""
    inbox, requests = Inbox(router), [router.submit(each) for each in generations]
    run_rounds(router)
    return list(map(inbox.whole, requests))


class Engine:
    def __init__(
        self, model, proposers=None, second_rank=None, max_model_len=None, load=None, spec=None, **runtime
    ):
        self.spec = spec or spec_of(model, max_model_len)
        self.runtime = Runtime(
            **{"dtype": "float32", "kv_cache_tokens": 8192, "max_num_batched_tokens": 1024} | runtime
        )
        self.tokenizer = load_tokenizer(model)
        self.grammars = GrammarCompiler(
            self.tokenizer.backend_tokenizer, self.spec.vocab_size, self.spec.eos_token_ids
        )
        configured = parse_live_config({"speculative_config": proposers})
        specs = [isinstance(o, WorkerOptions) and o.describe(self.spec, self.tokenizer) for o in configured]
        self.runtime = replace(
            self.runtime, aux_layers=tuple(sorted({t for s in specs if s for t in s.aux_layers}))
        )
        self.target = LocalTarget(self.spec, self.runtime, second_rank, load)
        self.proposers = []
        handles = list(map(self._link, configured, specs))
        self.router = Router(self.target, handles, self.tokenizer.backend_tokenizer, grammars=self.grammars)

    @property
    def counts(self):
        return self.router.recorder.counts

    @property
    def held_blocks(self):
        drafts = sum(proposer.held_blocks for proposer in self.proposers)
        return self.target.rank.scheduler.pool.held + drafts

    def run(self, prompts, max_tokens, **options):
        return run_all(self.router, [generation(prompt, max_tokens, **options) for prompt in prompts])

    def tokens(self, prompts, max_tokens, **options):
        return [output.tokens for output in self.run(prompts, max_tokens, **options)]

    def _link(self, options, spec):
        if isinstance(options, SpeculatorOptions):
            proposer = TargetDrafts(self.target.info)
        else:
            proposer = options.build(spec, options.runtime(self.runtime)) if spec else options.build()
        proposer.states, proposer.grammars = self.target.rank.states, self.grammars
        ahead = getattr(options, "draft_ahead", False) is True
        settings = HandleOptions(
            options.label,
            options.method,
            options.num_speculative_tokens,
            ahead=ahead,
            greedy=not self.target.info.shared_noise,
        )
        self.proposers.append(proposer)
        return link(self.target, settings, proposer, in_worker=bool(spec))

    def favour_speculation(self):
        favour_speculation(self.router)
        return self


def favour_speculation(router):
    """Gives the controller a large model's costs, under which `auto` grows real trees.

    A tiny target is no slower than its draft, and the controller would rightly do nothing.
    """
    controller, time_round = router.controller, router.controller.time_round
    cost = controller.timing.pass_seconds = FixedCosts(1.0, 0.01)
    controller.time_round = lambda decisions, time: time_round(
        decisions, MeasuredRound(time.batch, time.rows, time.tokens, cost(time.rows), cost(time.rows), 0.0)
    )
    for handle in router.handles:
        if handle.runs_model:
            handle.pass_seconds = FixedCosts(0.01, 0.0001)


class FixedCosts:
    is_observed = True

    def __init__(self, base, per_row):
        self._base, self._per_row = base, per_row

    def __call__(self, rows):
        return self._base + self._per_row * rows

    def seconds_for_range(self, rows, count, step=1):
        return [self(rows + step * more) for more in range(count + 1)]

    def observe(self, rows, seconds, is_first_plain_pass=False):
        pass
