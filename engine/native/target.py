"""One rank of the native target. Every rank gets the same steps and reaches the same verdicts."""

import time
from collections.abc import Mapping, Sequence
from operator import is_

import torch

from engine.messages import PackedLogprobs, States, Step, StepResult, TargetInfo, Verdict
from engine.model.batch import cache_slot
from engine.model.blocks import BLOCK_TOKENS, BlockPool, BlockTable
from engine.model.decoder import Decoder
from engine.model.loading import time_passes
from engine.model.spec import FINAL, Runtime
from engine.native.judging import Judgement, judge
from engine.native.recording import Recording
from engine.native.scheduler import TREE_ROWS, Scheduler, Work
from engine.soundness import sound_step


class NativeTarget:
    """Outrider's own engine core: a step schedules a batch, runs the decoder, verifies and commits."""

    def __init__(self, decoder: Decoder, runtime: Runtime) -> None:
        self.decoder, self._runtime = decoder, runtime
        self._max_model_len = min(decoder.spec.max_model_len, decoder.cache.blocks * BLOCK_TOKENS)
        self._pass_seconds: dict[int, float] = {}
        self.scheduler = self._empty_scheduler()
        # The block tables and logits of a decode pass that was launched before its step arrived.
        self._prelaunched: tuple[list[BlockTable], torch.Tensor] | None = None
        self._ended = 0.0

    def reset(self) -> TargetInfo:
        self.scheduler, self._prelaunched = self._empty_scheduler(), None
        max_rows = self._runtime.max_num_batched_tokens
        self._pass_seconds = self._pass_seconds or time_passes(self.decoder, max_rows)
        return TargetInfo(
            max_model_len=self._max_model_len,
            max_rows=max_rows,
            max_running=self.scheduler.max_running,
            total_blocks=self.decoder.cache.blocks,
            pass_seconds=self._pass_seconds,
            max_tree_rows=min(max_rows, TREE_ROWS),
            vocab_size=self.decoder.spec.vocab_size,
        )

    @torch.inference_mode()
    def step(self, step: Step) -> StepResult:
        began = time.perf_counter()
        if not sound_step(step, self.decoder.spec.vocab_size):
            raise ValueError("A step has a token or a setting that is out of range.")
        states = self._last_states(step.last_states) if step.last_states else None
        states_seconds = time.perf_counter() - began if states else 0.0
        for request_id in step.dropped:
            self.scheduler.drop(request_id)
        for added in step.added:
            self.scheduler.add(added)
        for request_id, masks in step.masks.items():
            if entry := self.scheduler.find(request_id):
                entry.masks = masks
        works, preempted = self.scheduler.schedule(step.trees)
        prefill_rows = sum(len(work.span.tokens) for work in works if not work.entry.decoding)
        plain = not prefill_rows and not any(work.tree.tokens for work in works)
        prelaunched = self._take_prelaunched(works) if plain else None
        self._prelaunched, scheduled = None, time.perf_counter()
        if prelaunched is not None:  # The device has been running this pass since the last step ended.
            began = scheduled = self._ended

        verdicts, failed, moves = {}, {}, []
        judgements, recording = self._run_and_verify(works, prelaunched, plain and step.run_on > 0)
        for work, judgement in zip(works, judgements, strict=True):
            entry = work.entry
            if not judgement.finite:
                failed[entry.id] = "The model's logits are not finite. Try another dtype."
                self.scheduler.drop(entry.id)
                continue
            if entry.scores_prompt:
                if not work.span.start:  # After a preemption the prefill starts again.
                    entry.prompt_logprobs = PackedLogprobs()
                entry.prompt_logprobs.extend(judgement.prompt_logprobs)
            if judgement.tokens:
                verdicts[entry.id] = _make_verdict(work, judgement)
            moves += self.scheduler.commit(work, judgement.path)
        self.decoder.cache.move(moves)
        self._ended = time.perf_counter()
        return StepResult(
            verdicts=verdicts,
            preempted=tuple(preempted),
            failed=failed,
            occupancy=self.scheduler.occupancy,
            prefill_rows=prefill_rows,
            model_seconds=self._ended - scheduled,
            scheduling_seconds=scheduled - began,
            running_on=self._prelaunched is not None,
            recording_seconds=states_seconds + recording,
            states=states,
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

    def _last_states(self, positions: Mapping[str, range]) -> States:
        kept = self.decoder.cache.states
        return self.states(positions, [FINAL]) if kept and FINAL in kept.taps else States({})

    def _run_and_verify(
        self, works: Sequence[Work], logits: torch.Tensor | None, runs_on: bool
    ) -> tuple[list[Judgement], float]:
        """Runs the forward pass, unless `logits` is given. Returns the outputs and the time spent recording.

        In multi-step decoding, a GPU gets its next pass before this pass ends, so that it never idles.
        """
        decoder = self.decoder

        def queue_next(picks: torch.Tensor) -> None:
            if runs_on and decoder.sampler.asynchronous and (spans := self.scheduler.following(works)):
                self._prelaunched = [work.entry.table for work in works], decoder.forward(spans, picks)

        if not works:
            return [], 0.0
        if logits is None:
            logits = decoder.forward([work.span for work in works])
        recorded = any(work.entry.recorded for work in works)
        recording = Recording(works, logits, decoder.sampler) if recorded else None
        judgements = judge(works, logits, decoder.sampler, queue_next)
        return judgements, recording.finish(judgements) if recording else 0.0

    def _take_prelaunched(self, works: Sequence[Work]) -> torch.Tensor | None:
        """Returns the logits of the prelaunched pass, if that pass has the same requests as this batch."""
        if self._prelaunched is None or len(works) != len(self._prelaunched[0]):
            return None
        tables, logits = self._prelaunched
        return logits if all(map(is_, [work.entry.table for work in works], tables)) else None

    def _empty_scheduler(self) -> Scheduler:
        runtime, cache = self._runtime, self.decoder.cache
        pool = BlockPool(cache.blocks, runtime.enable_prefix_caching, cache.recurrent)
        max_running = runtime.max_num_seqs
        if cache.recurrent:
            max_running = min(max_running, cache.recurrent.sequences)
        return Scheduler(pool, runtime.max_num_batched_tokens, max_running, self._max_model_len)


def _make_verdict(work: Work, judgement: Judgement) -> Verdict:
    entry = work.entry
    prompt_logprobs = None
    if entry.scores_prompt:
        prompt_logprobs, entry.prompt_logprobs = entry.prompt_logprobs, PackedLogprobs()
    entry.tokens += judgement.tokens
    tokens, logprobs = tuple(judgement.tokens), tuple(judgement.logprobs)
    verified, likeliest = len(work.tree.tokens), judgement.likeliest
    return Verdict(tokens, verified, entry.cached_tokens, logprobs, prompt_logprobs, likeliest=likeliest)
