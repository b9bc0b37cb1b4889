"""A vLLM engine that is stepped by its caller, and verifies the drafts that it is handed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import CUDAGraphMode
from vllm.inputs import tokens_input
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

from engine.messages import Logprobs, Occupancy
from engine.model.spec import FINAL, Runtime
from engine.vllm.arguments import METHOD
from engine.vllm.graphs import cheap_to_pad
from engine.vllm.internals.cache import HiddenStateStore, kv_cache_size
from engine.vllm.internals.speculators import (
    AUX_LAYERS_KEY,
    PLACEHOLDER,
    BuiltinSpeculator,
    ExternalDraftConfig,
    hoist_nested_keys,
)


class DraftPadding:
    """Hides the padding in draft chains from the model, which cannot embed it, but not from the sampler."""

    def __init__(self, runner: Any) -> None:
        self.expected = False
        self._prepare, self._sample = runner.prepare_inputs, runner.sample
        runner.prepare_inputs, runner.sample = self._hide, self._show

    def _hide(self, *args: Any, **more: Any) -> Any:
        batch = self._prepare(*args, **more)
        if self.expected:
            self._tokens = batch.input_ids.clone()
            batch.input_ids.clamp_(min=0)  # This is in place, since a CUDA graph reads the buffer.
        return batch

    def _show(self, hidden_states: torch.Tensor, batch: Any, grammar_output: Any) -> Any:
        shown = replace(batch, input_ids=self._tokens) if self.expected else batch
        return self._sample(hidden_states, shown, grammar_output)


@dataclass(frozen=True, slots=True)
class VllmRequestOutput:
    """What one vLLM step produced for one request."""

    id: str
    tokens: tuple[int, ...]
    verified: int
    cached_tokens: int
    logprobs: tuple[Logprobs, ...]
    prompt_logprobs: tuple[Logprobs, ...]
    error: str | None


@dataclass(frozen=True, slots=True)
class VllmStepOutput:
    request_outputs: Sequence[VllmRequestOutput] = ()
    preempted: Sequence[str] = ()
    rows: Mapping[str, int] | None = None  # the tokens scheduled for each request


class InProcessEngine:
    """Wraps vLLM's engine core, in this process so that the caller can step it. Each rank has its own."""

    def __init__(self, arguments: dict[str, Any], runtime: Runtime, keeps_states: bool) -> None:
        register_speculative_method(METHOD, ExternalDraftConfig)
        if inner := [aux_layer for aux_layer in runtime.aux_layers if aux_layer != FINAL]:
            arguments = arguments | {
                "hf_overrides": arguments.get("hf_overrides", {}) | {AUX_LAYERS_KEY: inner}
            }
        self._engine = _start(EngineArgs(**arguments), runtime.kv_cache_tokens)
        self._core = self._engine.engine_core.engine_core
        self._scheduler, config = self._core.scheduler, self._engine.vllm_config
        self._runner = self._core.model_executor.driver_worker.worker.model_runner
        self._scheduler.get_grammar_bitmask = self._mask_pass
        self._placeholders = DraftPadding(self._runner)
        self._depth: int = config.num_speculative_tokens
        self._words = -(-config.model_config.get_vocab_size() // 32)
        self._masks: Mapping[str, Sequence[bytes]] = {}
        self._scheduled: Any = None
        self.blocks: int = config.cache_config.num_gpu_blocks - 1  # One is vLLM's null block.
        self.max_model_len: int = config.model_config.max_model_len
        self.max_rows: int = config.scheduler_config.max_num_batched_tokens
        self.max_running: int = config.scheduler_config.max_num_active_seqs
        model = config.model_config
        allowed = model.get_vocab_size() if model.max_logprobs == -1 else model.max_logprobs
        # The most raw logprobs that a request can ask for. Another `logprobs_mode` gives none.
        self.raw_logprobs: int = allowed if model.logprobs_mode == "raw_logprobs" else 0
        self.states: HiddenStateStore | None = None
        self.speculator: BuiltinSpeculator | None = None
        if arguments["speculative_config"]["method"] != METHOD:
            self.speculator = BuiltinSpeculator(self._runner, self._scheduler)
        elif runtime.aux_layers and keeps_states:
            self.states = HiddenStateStore(self._scheduler, config.model_config, runtime.aux_layers)
            self._runner.speculator.states = self.states

    @property
    def occupancy(self) -> Occupancy:
        running, waiting = self._scheduler.get_request_counts()
        return Occupancy(running, waiting, round(self._scheduler.kv_cache_manager.usage * self.blocks))

    def add(
        self,
        key: str,
        prompt: Sequence[int],
        answer: Sequence[int],
        salt: str,
        params: SamplingParams,
        priority: int = 0,
    ) -> None:
        """A resumed request's `answer` is added as output tokens, for penalties and `min_tokens` to count."""
        inputs = tokens_input(list(prompt), cache_salt=salt or None)
        processed = self._engine.input_processor.process_inputs(
            key, inputs, params, supported_tasks=("generate",), priority=priority
        )
        request, wave = self._core.preprocess_add_request(processed)
        if answer:
            request.append_output_token_ids(list(answer))
        self._core.add_request(request, wave)

    def drop(self, keys: Sequence[str]) -> None:
        self._core.abort_requests(list(keys))

    def step(
        self,
        chains: Mapping[str, Sequence[int]],
        paused: Sequence[str],
        masks: Mapping[str, Sequence[bytes]],
    ) -> VllmStepOutput:
        scheduler = self._scheduler
        for request in filter(None, map(scheduler.requests.get, paused)):
            request.next_decode_eligible_step = scheduler.current_step + 2
        self._set_draft_tokens(chains)
        self._masks, self._scheduled = masks, None
        outputs, _ = self._core.step()
        if (scheduled := self._scheduled) is None:
            return VllmStepOutput()
        drafts = scheduled.scheduled_spec_decode_tokens
        request_outputs = [
            VllmRequestOutput(
                each.request_id,
                tuple(each.new_token_ids),
                sum(token != PLACEHOLDER for token in drafts.get(each.request_id, ())),
                each.prefill_stats.num_cached_tokens if each.prefill_stats else 0,
                tuple(_logprobs(each.new_logprobs)),
                tuple(_logprobs(each.new_prompt_logprobs_tensors)),
                str(each.error or "vLLM ended the request.")
                if each.finished and not each.new_token_ids
                else None,
            )
            for client in outputs.values()
            for each in client.outputs
        ]
        return VllmStepOutput(
            request_outputs, sorted(scheduled.preempted_req_ids or ()), scheduled.num_scheduled_tokens
        )

    def _set_draft_tokens(self, chains: Mapping[str, Sequence[int]]) -> None:
        """Gives the draft chains to vLLM: their lengths to the scheduler, and their tokens to the runner."""
        states = self._runner.req_states
        held = {key: chain for key, chain in chains.items() if key in states.req_id_to_index}
        lengths = [len(chain) for chain in held.values()]
        self._placeholders.expected = pad = cheap_to_pad(lengths) and self._padding_gains_a_graph(lengths)
        if any(lengths):
            rows = torch.tensor([_padded(chain, self._depth) for chain in held.values()])
            indices = [states.req_id_to_index[key] for key in held]
            states.draft_tokens[indices] = rows.to(states.draft_tokens)
        least = max(lengths) if pad else 0
        drafts = [_padded(held[key], least) if key in held else [] for key in chains]
        self._scheduler.update_draft_token_ids(DraftTokenIds(list(chains), drafts))

    def _padding_gains_a_graph(self, lengths: Sequence[int]) -> bool:
        running, waiting = self._scheduler.get_request_counts()
        if waiting and running < self.max_running:
            return False  # A prefill is about to join the batch.
        if any(request.is_prefill_chunk for request in self._scheduler.running):
            return False
        count, longest, dispatch = len(lengths), 1 + max(lengths), self._runner.cudagraph_manager.dispatch
        ragged = dispatch(count, count + sum(lengths), None, num_active_loras=0, max_query_len=longest)
        padded = dispatch(count, count * longest, longest, num_active_loras=0, max_query_len=longest)
        return bool(padded.cg_mode == CUDAGraphMode.FULL and ragged.cg_mode != CUDAGraphMode.FULL)

    def _mask_pass(self, scheduled: Any) -> Any:
        """Replaces the scheduler's `get_grammar_bitmask`, which vLLM calls once in every step."""
        self._scheduled = scheduled
        if self.states:
            self.states.follow_copies(scheduled)
        keys = [key for key in scheduled.num_scheduled_tokens if key in self._masks]
        if not keys:
            return None
        size, stride = 4 * self._words, self._depth + 1
        rows = (
            self._masks[key][min(row, len(self._masks[key]) - 1)][:size].ljust(size, b"\0")
            for key in keys
            for row in range(stride)
        )
        return GrammarOutput(keys, np.frombuffer(bytearray().join(rows), np.int32).reshape(-1, self._words))


def _start(arguments: EngineArgs, cache_tokens: int | None) -> LLMEngine:
    config = arguments.create_engine_config()
    hoist_nested_keys(config.speculative_config.draft_model_config.hf_config)
    with kv_cache_size(cache_tokens):
        return LLMEngine.from_vllm_config(config, disable_log_stats=arguments.disable_log_stats)


def _padded(chain: Sequence[int], length: int) -> list[int]:
    return [*chain, *[PLACEHOLDER] * (length - len(chain))]


def _logprobs(stored: Any) -> Iterator[Logprobs]:
    """In each of vLLM's rows the sampled token's logprob comes first, and then the top logprobs."""
    columns = (stored.logprob_token_ids, stored.logprobs, stored[2]) if stored else ()  # The last has ranks.
    for tokens, values, rank in zip(*[each.tolist() for each in columns], strict=True):
        yield Logprobs(values[0], tuple(zip(tokens[1:], values[1:], strict=True)), rank)
