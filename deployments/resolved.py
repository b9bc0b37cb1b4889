"""The resolved config that the application builder passes to every deployment and worker."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenizers import Tokenizer

from engine.grammar.matcher import GrammarCompiler
from engine.model.spec import DraftSpec, ModelSpec, Runtime
from proposers.options import Hardware, LearningOptions, WorkerOptions

DraftEntry = tuple[WorkerOptions, DraftSpec]
Demand = tuple[str, int, Hardware]  # a role, its number of workers, and what each worker needs


@dataclass(frozen=True, slots=True)
class VllmSettings:
    depth: int  # the longest draft chain that vLLM will verify
    arguments: Mapping[str, Any]
    speculator: str | None = None  # the `workers_key` of the speculator that vLLM itself runs


@dataclass(frozen=True, slots=True)
class ResolvedConfig:
    """The server's config after validation, with the model, tokenizer and backend already looked up."""

    instance: str  # separates this application's statistics and stored state from other applications'
    served_model_name: str
    spec: ModelSpec
    runtime: Runtime
    hardware: Hardware
    tensor_parallel_size: int
    num_replicas: int
    max_waiting_requests: int
    packed_tokenizer: bytes
    drafts: tuple[DraftEntry, ...]  # the model-based proposers that the server started with
    vllm: VllmSettings | None = None  # None for the native backend
    wait_for_nodes: bool = False
    max_num_seqs: int | None = None  # For this limit and the next, None takes the device's default.
    max_num_batched_tokens: int | None = None
    spare_gpu: float = 0.0  # the share of each rank's GPU that is left for drafts with no GPU of their own
    lora_modules: tuple[tuple[str, str], ...] = ()  # the name and path of each adapter to load at the start

    def with_limits(self, runtime: Runtime, limits: tuple[int, int]) -> Runtime:
        seqs, tokens = self.max_num_seqs or limits[0], self.max_num_batched_tokens or limits[1]
        return replace(runtime, max_num_seqs=seqs, max_num_batched_tokens=tokens)

    def demands(self, drafts: Iterable[WorkerOptions]) -> list[Demand]:
        """The cluster resources that the target, these drafts and their trainers need."""
        demands: list[Demand] = [("the target", self.num_replicas * self.tensor_parallel_size, self.hardware)]
        for options in drafts:
            demands.append((options.label, options.actors, options))
            if isinstance(options, LearningOptions) and options.learn:
                demands.append((f"the trainer of {options.label}", 1, options.learn))
        return demands

    @property
    def colocated(self) -> list[DraftEntry]:
        return [(options, spec) for options, spec in self.drafts if options.colocated]

    @property
    def dtype(self) -> str:
        return self.spec.dtype if self.runtime.dtype == "auto" else self.runtime.dtype

    def grammars(self, tokenizer: Tokenizer | None = None) -> GrammarCompiler:
        return GrammarCompiler(tokenizer or self.tokenizer(), self.spec.vocab_size, self.spec.eos_token_ids)

    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(zlib.decompress(self.packed_tokenizer).decode())
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


def pack_tokenizer(tokenizer: Tokenizer) -> bytes:
    return zlib.compress(tokenizer.to_str().encode(), 1)
