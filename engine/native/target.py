"""One rank of the native target. Every rank gets the same steps and reaches the same verdicts."""

import math
import time
from collections.abc import Mapping, Sequence

import torch

from engine.messages import States, Step, StepResult, TargetInfo, Verdict
from engine.model import sampling
from engine.model.batch import cache_slot
from engine.model.blocks import BLOCK_TOKENS, BlockPool
from engine.model.decoder import Decoder
from engine.model.loading import time_passes
from engine.model.spec import Runtime
from engine.native.picks import Picks, all_at_once, on_demand
from engine.native.scheduler import Scheduler, Work
from engine.tree import ROOT


class NativeTarget:
    def __init__(self, decoder: Decoder, runtime: Runtime) -> None:
        self.decoder, self._runtime = decoder, runtime
        self._max_model_len = min(decoder.spec.max_model_len, decoder.cache.blocks * BLOCK_TOKENS)
        self._pass_seconds: dict[int, float] = {}
        self._picks = on_demand if decoder.device.type == "cpu" else all_at_once
        self.scheduler = self._empty_scheduler()

    def reset(self) -> TargetInfo:
        self.scheduler = self._empty_scheduler()
        max_rows = self._runtime.max_num_batched_tokens
        self._pass_seconds = self._pass_seconds or time_passes(self.decoder, max_rows)
        return TargetInfo(
            max_model_len=self._max_model_len,
            max_rows=max_rows,
            max_running=self.scheduler.max_running,
            total_blocks=self.decoder.cache.blocks,
            pass_seconds=self._pass_seconds,
        )

    @torch.inference_mode()
    def step(self, step: Step) -> StepResult:
        began = time.perf_counter()
        for request_id in step.dropped:
            self.scheduler.drop(request_id)
        for added in step.added:
            self.scheduler.add(added)
        for request_id, masks in step.masks.items():
            if entry := self.scheduler.find(request_id):
                entry.masks = masks
        works, preempted = self.scheduler.schedule(step.trees)
        prefill_rows = sum(len(work.span.tokens) for work in works if not work.entry.decoding)
        scheduled = time.perf_counter()

        verdicts, failed, moves = {}, {}, []
        logits = self._forward(works)
        picks = self._picks(
            [(w, own[-1 - len(w.tree) :]) for w, own in zip(works, logits, strict=True) if w.concludes]
        )
        for work, own in zip(works, logits, strict=True):
            path: list[int] = []
            try:
                if work.entry.scores_prompt:
                    _score_prompt(work, own)
                if work.concludes:
                    verdicts[work.entry.id] = _judge(work, own[-1 - len(work.tree) :], picks, path)
            except ArithmeticError as error:
                failed[work.entry.id] = str(error)
                self.scheduler.drop(work.entry.id)
            else:
                moves += self.scheduler.commit(work, path)
        self.decoder.cache.move(moves)
        return StepResult(
            verdicts=verdicts,
            preempted=tuple(preempted),
            failed=failed,
            occupancy=self.scheduler.occupancy,
            prefill_rows=prefill_rows,
            model_seconds=time.perf_counter() - scheduled,
            scheduling_seconds=scheduled - began,
        )

    @torch.inference_mode()
    def states(self, positions: Mapping[str, range], taps: Sequence[int]) -> States:
        assert self.decoder.cache.states
        slots = {
            request_id: [cache_slot(entry.table.blocks, position) for position in own]
            for request_id, own in positions.items()
            if (entry := self.scheduler.running.get(request_id)) and own.stop <= entry.table.computed
        }
        return self.decoder.cache.states.read(slots, taps)

    def _forward(self, works: Sequence[Work]) -> Sequence[torch.Tensor]:
        spans = [work.span for work in works]
        return self.decoder.forward(spans).split([span.wanted for span in spans]) if spans else ()

    def _empty_scheduler(self) -> Scheduler:
        runtime = self._runtime
        pool = BlockPool(self.decoder.cache.blocks, runtime.enable_prefix_caching)
        return Scheduler(pool, runtime.max_num_batched_tokens, runtime.max_num_seqs, self._max_model_len)


def _score_prompt(work: Work, logits: torch.Tensor) -> None:
    entry, span = work.entry, work.span
    following = entry.tokens[span.start + 1 : span.end + 1]
    # After a preemption this starts again from an earlier place.
    entry.prompt_logprobs[span.start :] = sampling.logprobs_of(
        logits[: len(following)], following, entry.sampling.prompt_logprobs or 0
    )


def _judge(work: Work, logits: torch.Tensor, picks: Picks, path: list[int]) -> Verdict:
    """Follows the tree while a child is the target's own pick, and notes that path."""
    entry, children, tokens = work.entry, work.tree.children(), []
    node: int | None = ROOT
    while node is not None:
        token, score = picks(work, node)
        if not math.isfinite(score):
            raise ArithmeticError("The model's logits are not finite. Try another dtype.")
        tokens.append(token)
        node = children.get((node, token))
        if node is not None:
            path.append(node)
    logprobs = []
    if entry.sampling.logprobs is not None:
        rows = logits[[0, *(node + 1 for node in path)]]
        logprobs = sampling.logprobs_of(rows, tokens, entry.sampling.logprobs)
    entry.tokens += tokens
    prompt_logprobs, entry.prompt_logprobs = tuple(entry.prompt_logprobs), []
    return Verdict(tuple(tokens), len(work.tree), entry.cached_tokens, tuple(logprobs), prompt_logprobs)
