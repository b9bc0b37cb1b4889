"""One rank of the native target. Every rank gets the same steps and reaches the same verdicts."""

import math
import time

import torch

from engine.messages import Step, StepResult, TargetInfo, Verdict
from engine.model import sampling
from engine.model.blocks import BLOCK_TOKENS, BlockPool
from engine.model.decoder import Decoder
from engine.model.loading import time_passes
from engine.model.spec import Runtime
from engine.native.scheduler import Scheduler, Work
from engine.tree import ROOT


class NativeTarget:
    def __init__(self, decoder: Decoder, runtime: Runtime) -> None:
        self.decoder, self._runtime = decoder, runtime
        self._max_model_len = min(decoder.spec.max_model_len, decoder.cache.blocks * BLOCK_TOKENS)
        self._pass_seconds: dict[int, float] = {}
        self.scheduler = self._empty_scheduler()

    def reset(self) -> TargetInfo:
        """Forgets every request, ready for a new router."""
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
        works, preempted = self.scheduler.schedule(step.trees)
        prefill_rows = sum(len(work.span.tokens) for work in works if not work.entry.decoding)
        scheduled = time.perf_counter()

        logits = self.decoder.forward([work.span for work in works]) if works else torch.empty(0)
        verdicts, failed, moves = {}, {}, []
        for work, own in zip(
            works, logits.split([work.span.wanted for work in works]) if works else (), strict=True
        ):
            path: list[int] = []
            try:
                if work.span.wanted:
                    verdicts[work.entry.id] = self._judge(work, own, path)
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

    def _judge(self, work: Work, logits: torch.Tensor, path: list[int]) -> Verdict:
        """Follows the tree while a child is the target's own pick, and notes that path."""
        entry, children = work.entry, work.tree.children()
        first, logprobs = len(entry.tokens), []
        node: int | None = ROOT
        while node is not None:
            row = logits[node + 1]
            adjusted = sampling.adjust(row, entry.sampling, entry.tokens, entry.prompt_length)
            token = sampling.argmax(sampling.score(adjusted, entry.sampling, len(entry.tokens)))
            if not math.isfinite(row[token]):
                raise ArithmeticError("The model's logits are not finite. Try another dtype.")
            entry.tokens.append(token)
            if entry.sampling.logprobs is not None:
                logprobs.append(sampling.logprobs_of(row, token, entry.sampling.logprobs))
            node = children.get((node, token))
            if node is not None:
                path.append(node)
        return Verdict(tuple(entry.tokens[first:]), len(work.tree), entry.cached_tokens, tuple(logprobs))

    def _empty_scheduler(self) -> Scheduler:
        runtime = self._runtime
        pool = BlockPool(self.decoder.cache.blocks, runtime.enable_prefix_caching)
        return Scheduler(pool, runtime.max_num_batched_tokens, runtime.max_num_seqs, self._max_model_len)
