"""One rank of a vLLM target, behind the same contract as the native one."""

import functools
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import count, takewhile
from typing import Any

import numpy as np
import torch

from engine.contracts import Rank
from engine.device.parallel import Shard
from engine.errors import ConfigError
from engine.loader.identity import verified_weights
from engine.logs import logger
from engine.messages import (
    HiddenStates,
    Logprobs,
    NewRequest,
    PackedLogprobs,
    ProposerInfo,
    Sampling,
    Step,
    StepResult,
    TargetInfo,
    Verdict,
)
from engine.model.spec import FINAL, ModelSpec, Runtime
from engine.samples import TOP_TOKENS
from engine.sampling.tables import GREEDY_BELOW
from engine.sampling.topk_logprobs import estimated_seconds, pack
from engine.tree import Tree
from engine.vllm.arguments import engine_arguments
from engine.vllm.version import check_version


@dataclass(slots=True)
class _VllmRequest:
    key: str  # vLLM's request id, which is new each time that the request is added
    sampling: Sampling
    recorded: bool
    decoding: bool = False
    masks: Sequence[bytes] = ()
    prompt_logprobs: tuple[Logprobs, ...] = ()


class VllmTarget(Rank):
    """Turns each `Step` into one step of an in-process vLLM engine, and vLLM's outputs into verdicts."""

    def __init__(
        self, spec: ModelSpec, runtime: Runtime, shard: Shard, depth: int, given: Mapping[str, Any]
    ) -> None:
        """`shard` has joined its process group, `depth` is the longest chain, `given` is `engine_args`."""
        check_version()
        os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "RANK": str(shard.rank)}
        os.environ.setdefault("LOCAL_RANK", "0")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        from vllm import EngineArgs

        from engine.vllm.internals.engine import InProcessEngine

        if unknown := given.keys() - {field.name for field in fields(EngineArgs)}:
            raise ConfigError(f"Invalid config: unknown key {min(unknown)} in engine_args")
        arguments = engine_arguments(spec, runtime, shard.size, torch.cuda.device_count(), depth, given)
        try:
            # Every rank has the same hidden states, and heads read them only from the first rank.
            with verified_weights(spec):
                self._engine = InProcessEngine(arguments, runtime, keeps_states=shard.rank == 0)
        except (ValueError, RuntimeError, OSError) as error:
            raise ConfigError(f"vLLM cannot serve {spec.name!r}: {' '.join(str(error).split())}") from error
        self._depth, self._vocab_size, self._numbers = depth, spec.vocab_size, count()
        self._device = torch.device(runtime.device)
        self._num_topk = min(TOP_TOKENS, spec.vocab_size, self._engine.raw_logprobs)
        self._entries: dict[str, _VllmRequest] = {}
        self._pass_seconds: dict[int, float] = {}
        self._drafter: ProposerInfo | None = None

    def reset(self) -> TargetInfo:
        engine = self._engine
        self.step(Step(dropped=tuple(self._entries)))
        if not self._pass_seconds:
            self._pass_seconds, self._drafter = self._time_passes(), self._time_drafter()
        return TargetInfo(
            max_model_len=engine.max_model_len,
            max_rows=engine.max_rows,
            max_running=engine.max_running,
            total_blocks=engine.blocks,
            pass_seconds=self._pass_seconds,
            trees=False,
            max_depth=self._depth,
            shared_noise=False,
            drafter=self._drafter,
            vocab_size=self._vocab_size,
        )

    @torch.inference_mode()
    def step(self, step: Step) -> StepResult:
        began, entries, failed = time.perf_counter(), self._entries, {}
        states = self._last_states(step.last_states) if step.last_states else None
        recording = time.perf_counter() - began if states else 0.0
        leaving = (*step.dropped, *(added.id for added in step.added))
        self._engine.drop([entry.key for i in leaving if (entry := entries.pop(i, None))])
        for added in step.added:
            try:
                self._add(added)
            except ValueError as error:
                failed[added.id] = f"vLLM refused the request: {error}"
        for request_id, masks in step.masks.items():
            if request_id in entries:
                entries[request_id].masks = masks
        chains = {e.key: step.trees[i].tokens for i, e in entries.items() if e.decoding and i in step.trees}
        paused = [e.key for i, e in entries.items() if e.decoding and i not in step.trees]
        scheduled = time.perf_counter()

        if speculator := self._engine.speculator:
            speculator.ask(step.draft_depth)
        outcome = self._engine.step(chains, paused, {e.key: e.masks for e in entries.values() if e.masks})
        advanced = [each.id for each in outcome.request_outputs if each.tokens]
        drafts = speculator.collect(advanced) if speculator and step.draft_depth else {}
        drafting = speculator.seconds if speculator else 0.0
        ids, verdicts = {entry.key: request_id for request_id, entry in entries.items()}, {}
        for key in outcome.preempted:
            entries[ids[key]].decoding = False
        for output in (each for each in outcome.request_outputs if each.id in ids):
            entry = entries[ids[output.id]]
            entry.prompt_logprobs = output.prompt_logprobs or entry.prompt_logprobs
            if output.error:
                failed[ids[output.id]] = output.error
            elif output.tokens:
                logprobs = _trim_logprobs(output.logprobs, entry.sampling.logprobs)
                scored = _trim_logprobs(entry.prompt_logprobs, entry.sampling.prompt_logprobs)
                packed = PackedLogprobs.of(scored) if scored else None
                draft = takewhile(range(self._vocab_size).__contains__, drafts.get(output.id, ()))
                topk_logprobs, packing = self._pack(output.logprobs) if entry.recorded else (b"", 0.0)
                counts = output.verified, output.cached_tokens
                verdicts[ids[output.id]] = Verdict(
                    output.tokens, *counts, logprobs, packed, tuple(draft), topk_logprobs
                )
                entry.decoding, entry.prompt_logprobs, recording = True, (), recording + packing
        if any(verdict.topk_logprobs for verdict in verdicts.values()):  # vLLM scores the whole batch.
            scored_rows = sum(1 + verdict.verified for verdict in verdicts.values())
            recording += estimated_seconds(scored_rows, self._vocab_size, self._device)
        return StepResult(
            verdicts=verdicts,
            preempted=tuple(ids[key] for key in outcome.preempted),
            failed=failed,
            occupancy=self._engine.occupancy,
            prefill_rows=sum(rows for key, rows in (outcome.rows or {}).items() if key not in chains),
            model_seconds=time.perf_counter() - scheduled - drafting,
            draft_seconds=drafting,
            scheduling_seconds=scheduled - began,
            recording_seconds=recording,
            states=states,
        )

    @torch.inference_mode()
    def states(self, positions: Mapping[str, range], aux_layers: Sequence[int]) -> HiddenStates:
        assert self._engine.states
        slots = {
            request_id: found
            for request_id, own in positions.items()
            if request_id in self._entries
            and (found := self._engine.states.slots(self._entries[request_id].key, own))
        }
        return self._engine.states.cache.read(slots, aux_layers)

    def _last_states(self, positions: Mapping[str, range]) -> HiddenStates:
        kept = self._engine.states
        return (
            self.states(positions, [FINAL]) if kept and FINAL in kept.cache.aux_layers else HiddenStates({})
        )

    def _pack(self, entries: Sequence[Logprobs]) -> tuple[bytes, float]:
        """Returns the packed top-k logprobs, and the seconds that packing took."""
        began = time.perf_counter()
        top = np.array([entry.top[: self._num_topk] for entry in entries])  # [tokens, k, 2]
        return pack(top[..., 0], top[..., 1], self._vocab_size).tobytes(), time.perf_counter() - began

    def _add(self, added: NewRequest) -> None:
        from vllm import SamplingParams

        s, length = added.sampling, added.prompt_length
        prompt, answer = added.tokens[:length], added.tokens[length:]
        room = self._engine.max_model_len - len(prompt)
        recorded = added.recorded and self._num_topk > 0
        if added.recorded and not recorded:
            _warn_once()
        params = SamplingParams(
            temperature=0.0 if s.temperature < GREEDY_BELOW else s.temperature,
            top_p=s.top_p,
            top_k=max(0, s.top_k),
            min_p=s.min_p,
            seed=s.seed % 2**63,
            presence_penalty=s.presence_penalty,
            frequency_penalty=s.frequency_penalty,
            repetition_penalty=s.repetition_penalty,
            logit_bias=dict(s.logit_bias) or None,
            min_tokens=min(s.min_tokens, room),
            # The router ends requests. vLLM needs the stop tokens only to mask them until `min_tokens`.
            stop_token_ids=sorted(s.stop_token_ids) if s.min_tokens else None,
            ignore_eos=True,
            max_tokens=room,
            logprobs=max(s.logprobs or 0, self._num_topk) if recorded else s.logprobs,
            prompt_logprobs=None if answer else s.prompt_logprobs,
            detokenize=False,
        )
        key = str(next(self._numbers))
        self._engine.add(key, prompt, answer, s.cache_salt, params, added.priority)
        self._entries[added.id] = _VllmRequest(key, s, recorded)

    def _time_passes(self) -> dict[int, float]:
        """Times passes of a few sizes. The list is fixed, since all ranks must run the same passes."""
        most = min(self._depth + 1, self._engine.max_rows, self._engine.max_model_len - 2)
        best: dict[int, float] = {}
        for rows in sorted({1, min(2, most), (most + 1) // 2, most}) * 2:
            self.step(Step(added=(NewRequest("timing", (0,), 1, Sampling()),)))
            seconds = self.step(Step(trees={"timing": Tree.chain([0] * (rows - 1))})).model_seconds
            best[rows] = min(seconds, best.get(rows, seconds))
        self.step(Step(dropped=("timing",)))
        return best

    def _time_drafter(self) -> ProposerInfo | None:
        if not (speculator := self._engine.speculator):
            return None
        added = (NewRequest("timing", (0,), 1, Sampling()),)
        seconds = min(self.step(Step(added=added, draft_depth=1)).draft_seconds for _ in range(2))
        self.step(Step(dropped=("timing",)))
        return ProposerInfo(
            max_rows=self._engine.max_running,
            pass_seconds={1: seconds},
            reads_states=True,
            reads_text=False,
            one_pass=speculator.one_pass,
            inside_target=True,
        )


@functools.cache
def _warn_once() -> None:
    logger.warning("No proposer can learn with the max_logprobs or logprobs_mode that is set.")


def _trim_logprobs(entries: Sequence[Logprobs], count: int | None) -> tuple[Logprobs, ...]:
    """Keeps `count` top logprobs. vLLM gives every request as many as any request in the batch asked for."""
    return () if count is None else tuple(replace(entry, top=entry.top[:count]) for entry in entries)
