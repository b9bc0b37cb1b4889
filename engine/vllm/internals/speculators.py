"""Fills vLLM's speculator slot, with a stub if Outrider drafts, or else with a wrapper of vLLM's drafter."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from engine.vllm.arguments import METHOD
from engine.vllm.internals.cache import HiddenStateStore

AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
PLACEHOLDER = -1  # a draft token that vLLM never accepts


class ExternalDraftConfig(SpeculatorConfig):  # type: ignore[misc]
    speculator_class = f"{__name__}.ExternalDraftSpeculator"

    @classmethod
    def default_model(cls, spec: Any) -> str:
        return METHOD

    @property
    def uses_aux_hidden_states(self) -> bool:
        return bool(getattr(self.spec_config.target_model_config.hf_config, AUX_LAYERS_KEY, None))


class ExternalDraftSpeculator(BaseSpeculator):  # type: ignore[misc]
    """A speculator that proposes nothing. It only saves the hidden states that vLLM passes to `propose`."""

    states: HiddenStateStore | None = None

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        self._depth, self._device = vllm_config.speculative_config.num_speculative_tokens, device

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        pass

    def capture(self) -> None:
        pass

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Mapping[str, torch.Tensor],
        last_hidden_states: torch.Tensor,
        aux_hidden_states: list[torch.Tensor] | None,
        *_: Any,
        dummy_run: bool = False,
        **__: Any,
    ) -> torch.Tensor:
        if self.states and not dummy_run:
            self.states.write(input_batch, aux_hidden_states or (), last_hidden_states)
        shape = (input_batch.num_reqs, self._depth)
        return torch.full(shape, PLACEHOLDER, dtype=torch.int64, device=self._device)


class BuiltinSpeculator:
    """Sets the depth of one of vLLM's own speculators, which drafts at the end of a step, and times it."""

    def __init__(self, runner: Any, scheduler: Any) -> None:
        self._runner, self._scheduler, self._propose = runner, scheduler, runner.speculator.propose
        self._elapsed: Callable[[], float] = float
        self.one_pass: bool = runner.vllm_config.speculative_config.speculator_config.parallel_drafting
        runner.speculator.propose = self._timed

    def ask(self, depth: int) -> None:
        """Sets the next step's draft depth. At depth 0 the speculator only keeps its KV cache up to date."""
        self._scheduler.dynamic_sd_lookup = [depth] * len(self._scheduler.dynamic_sd_lookup)
        self._elapsed = float

    def collect(self, keys: list[str]) -> dict[str, list[int]]:
        """Returns the chains that the last step drafted, padded with placeholders."""
        states = self._runner.req_states
        chains = states.draft_tokens[[states.req_id_to_index[key] for key in keys]].tolist()
        return dict(zip(keys, chains, strict=True))

    @property
    def seconds(self) -> float:
        return self._elapsed()

    def _timed(self, *args: Any, **more: Any) -> Any:
        if self._runner.device.type != "cuda":
            began = time.perf_counter()
            drafts = self._propose(*args, **more)
            seconds = time.perf_counter() - began
            self._elapsed = lambda: seconds
            return drafts
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()  # The target's pass is still running, and waiting for it here would idle the GPU.
        drafts = self._propose(*args, **more)
        end.record()

        def elapsed() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) / 1000

        self._elapsed = elapsed
        return drafts


def hoist_nested_keys(draft: Any) -> None:
    """SpecForge writes a DSpark head's sizes under `dflash_config`, and vLLM reads them at the top."""
    for key, value in (getattr(draft, "dflash_config", None) or {}).items():
        if ("markov" in key or "confidence" in key) and not hasattr(draft, key):
            setattr(draft, key, value)
