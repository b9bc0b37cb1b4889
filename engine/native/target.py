"""One rank of the native target. Every rank gets the same steps and reaches the same verdicts."""

import time
from collections.abc import Collection, Mapping, Sequence
from operator import is_

import torch

from engine.cache.batch import cache_slot
from engine.cache.block_table import BLOCK_TOKENS, BlockTable
from engine.controller.costs import PassTimeCurve
from engine.cuda.batch_layout import BUCKETS
from engine.messages import NOT_FINITE, HiddenStates, PackedLogprobs, Step, StepResult, TargetInfo, Verdict
from engine.model.spec import FINAL, Runtime
from engine.native.loading import time_passes
from engine.native.resident.batch import MOST_REQUESTS, RecentlyUsed, padded_size
from engine.native.resident.run import OpenRun
from engine.native.resident.verify import VerifyProgram
from engine.native.scheduler import TREE_ROWS, ScheduledRequest, Scheduler
from engine.native.topk_recorder import TopkRecorder
from engine.native.verification import VerifyOutput, verify
from engine.nn.adapters import AdapterStore
from engine.nn.decoder import Decoder
from engine.tree_shape import TreeShape
from engine.validation import valid_step

_ADAPTER_LOST = "The request's LoRA adapter could not be loaded again after the target had restarted."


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
        self._programs = RecentlyUsed()
        self.adapters = AdapterStore(decoder.weights, runtime.max_lora_rank)

    def keep_adapters(self, wanted: Collection[str]) -> None:
        """Forgets the other adapters, unless a request that has yet to be dropped has one."""
        requests = *self.scheduler.running.values(), *self.scheduler.waiting.values()
        for adapter in self.adapters.shards.keys() - {*wanted, *[each.sampling.adapter for each in requests]}:
            del self.adapters.shards[adapter]

    def forget_graphs(self) -> None:
        """Prepares for the weights and the cache to move. The next step captures the graphs again."""
        self._programs.clear()
        self._prelaunched = None
        self.decoder.forget_graphs()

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
            kernel_faults=self.decoder.kernel_faults,
        )

    @torch.inference_mode()
    def step(self, step: Step) -> StepResult:
        began = time.perf_counter()
        if not valid_step(step, self.decoder.spec.vocab_size):
            raise ValueError("A step has a token or a setting that is out of range.")
        self.decoder.restore_graphs()
        states = self._last_states(step.last_states) if step.last_states else None
        states_seconds = time.perf_counter() - began if states else 0.0
        for request_id in step.dropped:
            self.scheduler.drop(request_id)
        failed = {}
        for added in step.added:
            if added.sampling.adapter and added.sampling.adapter not in self.adapters.shards:
                failed[added.id] = _ADAPTER_LOST
            else:
                self.scheduler.add(added)
        for request_id, masks in step.masks.items():
            if request := self.scheduler.find(request_id):
                request.masks = masks
        works, preempted = self.scheduler.schedule(step.trees)
        while self.scheduler.adapter_slots.to_load:
            self.adapters.load(*self.scheduler.adapter_slots.to_load.popitem())
        prefill_rows = sum(len(work.span.tokens) for work in works if not work.request.decoding)
        plain = not prefill_rows and not any(work.tree.tokens for work in works)
        prelaunched = self._take_prelaunched(works) if plain else None
        self._prelaunched, scheduled = None, time.perf_counter()
        if prelaunched is not None:  # The device has been running this pass since the last step ended.
            began = scheduled = self._ended

        verdicts, moves = {}, []
        outputs, recording = self._run_and_verify(works, prelaunched, plain and step.prelaunch)
        for work, output in zip(works, outputs, strict=True):
            request = work.request
            if not output.finite:
                failed[request.id] = NOT_FINITE
                self.scheduler.drop(request.id)
                continue
            if request.wants_prompt_logprobs:
                if not work.span.start:  # After a preemption the prefill starts again.
                    request.prompt_logprobs = PackedLogprobs()
                request.prompt_logprobs.extend(output.prompt_logprobs)
            if output.tokens:
                verdicts[request.id] = _make_verdict(work, output)
            moves += self.scheduler.commit(work, output.path)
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
            next_started=self._prelaunched is not None,
            recording_seconds=states_seconds + recording,
            states=states,
        )

    @torch.inference_mode()
    def open_resident(
        self, ids: Sequence[str], shape: TreeShape, depths: Sequence[int], max_lengths: Sequence[int]
    ) -> OpenRun | None:
        decoder, scheduler, max_rows = self.decoder, self.scheduler, self._runtime.max_num_batched_tokens
        if not (decoder.has_uniform_passes and len(ids) <= MOST_REQUESTS):
            return None
        size, requests = padded_size(decoder, len(ids)), [scheduler.running[request_id] for request_id in ids]
        rows = size * (1 + len(shape))
        if (
            rows > min(max_rows, BUCKETS[-1])  # A GPU keeps memory for graphs of no more rows.
            or len(shape) > scheduler.pool.most_nodes
            or not scheduler.only_decodes
            or any(
                request.recorded or request.masks or request.sampling.logprobs is not None
                for request in requests
            )
        ):
            return None
        program = self._programs.take((size, shape), lambda: VerifyProgram(decoder, size, shape))
        if not program.open(requests, scheduler.pool, depths, max_lengths):
            return None
        self._prelaunched, usual = None, PassTimeCurve(self._pass_seconds, max_rows)(rows)
        return OpenRun(program, scheduler, requests, depths, max_lengths, usual)

    @torch.inference_mode()
    def states(self, positions: Mapping[str, range], aux_layers: Sequence[int]) -> HiddenStates:
        assert self.decoder.cache.states
        return self.decoder.cache.states.read(self._slots_at(positions), aux_layers)

    @torch.inference_mode()
    def device_states(
        self, positions: Mapping[str, range], aux_layers: Sequence[int]
    ) -> dict[str, torch.Tensor]:
        """The `DeviceStateSource` of a colocated head."""
        assert self.decoder.cache.states
        return self.decoder.cache.states.read_on_device(self._slots_at(positions), aux_layers)

    def _slots_at(self, positions: Mapping[str, range]) -> dict[str, list[int]]:
        """Leaves out any request whose positions have not all been computed."""
        return {
            request_id: [cache_slot(request.table.blocks, position) for position in own]
            for request_id, own in positions.items()
            if (request := self.scheduler.running.get(request_id))
            # While a request is resident, its table's count is not kept up to date.
            and own.stop <= (len(request.tokens) - 1 if request.decoding else request.table.computed)
        }

    def _last_states(self, positions: Mapping[str, range]) -> HiddenStates:
        kept = self.decoder.cache.states
        return self.states(positions, [FINAL]) if kept and FINAL in kept.aux_layers else HiddenStates({})

    def _run_and_verify(
        self, works: Sequence[ScheduledRequest], logits: torch.Tensor | None, prelaunch: bool
    ) -> tuple[list[VerifyOutput], float]:
        """Runs the forward pass, unless `logits` is given. Returns the outputs and the time spent recording.

        With `prelaunch`, a GPU gets its next pass before this pass ends, so that it never idles.
        """
        decoder = self.decoder

        def queue_next(picks: torch.Tensor) -> None:
            if (
                prelaunch
                and decoder.sampler.asynchronous
                and (spans := self.scheduler.reserve_next_pass(works))
            ):
                decoder.cache.flush()
                self._prelaunched = [work.request.table for work in works], decoder.forward(spans, picks)

        if not works:
            return [], 0.0
        if logits is None:
            decoder.cache.flush()
            logits = decoder.forward([work.span for work in works])
        recorded = any(work.request.recorded for work in works)
        recording = TopkRecorder(works, logits, decoder.sampler) if recorded else None
        outputs = verify(works, logits, decoder.sampler, queue_next, self._runtime.logprobs_mode)
        return outputs, recording.finish(outputs) if recording else 0.0

    def _take_prelaunched(self, works: Sequence[ScheduledRequest]) -> torch.Tensor | None:
        """Returns the logits of the prelaunched pass, if that pass has the same requests as this batch."""
        if self._prelaunched is None or len(works) != len(self._prelaunched[0]):
            return None
        tables, logits = self._prelaunched
        return logits if all(map(is_, [work.request.table for work in works], tables)) else None

    def _empty_scheduler(self) -> Scheduler:
        runtime, cache = self._runtime, self.decoder.cache
        max_running = runtime.max_num_seqs
        if cache.recurrent:
            max_running = min(max_running, cache.recurrent.sequences)
        limits = runtime.max_num_batched_tokens, max_running, self._max_model_len, runtime.max_loras
        return Scheduler(cache.empty_pool(), *limits)


def _make_verdict(work: ScheduledRequest, output: VerifyOutput) -> Verdict:
    request = work.request
    prompt_logprobs = None
    if request.wants_prompt_logprobs:
        prompt_logprobs, request.prompt_logprobs = request.prompt_logprobs, PackedLogprobs()
    request.tokens += output.tokens
    tokens, logprobs = tuple(output.tokens), tuple(output.logprobs)
    verified, topk_logprobs = len(work.tree.tokens), output.topk_logprobs
    return Verdict(
        tokens, verified, request.cached_tokens, logprobs, prompt_logprobs, topk_logprobs=topk_logprobs
    )
