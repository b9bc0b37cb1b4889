"""One rank of the native target. Every rank gets the same steps and reaches the same verdicts."""

import time
from collections.abc import Mapping, Sequence

import torch

from engine.messages import States, Step, StepResult, TargetInfo, Verdict
from engine.model.batch import cache_slot
from engine.model.blocks import BLOCK_TOKENS, BlockPool
from engine.model.decoder import Decoder
from engine.model.loading import time_passes
from engine.model.spec import Runtime
from engine.native.judging import Judgement, judge
from engine.native.scheduler import TREE_ROWS, Scheduler, Work


class NativeTarget:
    def __init__(self, decoder: Decoder, runtime: Runtime) -> None:
        self.decoder, self._runtime = decoder, runtime
        self._max_model_len = min(decoder.spec.max_model_len, decoder.cache.blocks * BLOCK_TOKENS)
        self._pass_seconds: dict[int, float] = {}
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
            max_tree_rows=min(max_rows, TREE_ROWS),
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
        for work, judgement in zip(works, self._judge(works), strict=True):
            entry = work.entry
            if not judgement.finite:
                failed[entry.id] = "The model's logits are not finite. Try another dtype."
                self.scheduler.drop(entry.id)
                continue
            if entry.scores_prompt:  # after a preemption this starts again from an earlier place
                entry.prompt_logprobs[work.span.start :] = judgement.prompt_logprobs
            if judgement.tokens:
                verdicts[entry.id] = _conclude(work, judgement)
            moves += self.scheduler.commit(work, judgement.path)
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

    def _judge(self, works: Sequence[Work]) -> list[Judgement]:
        if not works:
            return []
        return judge(works, self.decoder.forward([work.span for work in works]), self.decoder.sampler)

    def _empty_scheduler(self) -> Scheduler:
        runtime = self._runtime
        pool = BlockPool(self.decoder.cache.blocks, runtime.enable_prefix_caching)
        return Scheduler(pool, runtime.max_num_batched_tokens, runtime.max_num_seqs, self._max_model_len)


def _conclude(work: Work, judgement: Judgement) -> Verdict:
    entry = work.entry
    entry.tokens += judgement.tokens
    prompt_logprobs, entry.prompt_logprobs = tuple(entry.prompt_logprobs), []
    tokens, logprobs = tuple(judgement.tokens), tuple(judgement.logprobs)
    return Verdict(tokens, len(work.tree.tokens), entry.cached_tokens, logprobs, prompt_logprobs)
