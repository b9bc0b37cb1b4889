"""The base classes of every proposer's options: one entry of `speculative_config`, validated."""

from dataclasses import replace
from difflib import get_close_matches
from os.path import abspath, expanduser
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from engine.contracts import Proposer
from engine.errors import ConfigError
from engine.model.spec import DraftSpec, ModelSpec, Runtime
from engine.tree import MAX_DEPTH
from proposers.vllm_compat import translate_vllm_keys

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# This is the cache of a colocated proposer that has no share of the GPU, whose memory goes to the target.
_COLOCATED_CACHE_TOKENS = 65536


def _check_depth(value: Any) -> Any:
    if value != "auto" and not (type(value) is int and 0 <= value <= MAX_DEPTH):
        raise ValueError(f'must be "auto" or a whole number from 0 to {MAX_DEPTH}')
    return value


Depth = Annotated[Annotated[int, Field(ge=0, le=MAX_DEPTH)] | Literal["auto"], BeforeValidator(_check_depth)]
Count = Annotated[int, Field(ge=1, strict=True)]
# The path is made absolute, since workers have another working directory.
Folder = Annotated[str, Field(min_length=1), AfterValidator(lambda path: abspath(expanduser(path)))]
Dtype = Literal["auto", "bfloat16", "float16", "float32"]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Any) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise ConfigError("Invalid config: " + "; ".join(map(cls._explain, error.errors()))) from None

    @classmethod
    def _explain(cls, problem: ErrorDetails) -> str:
        where = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            known, typed = [*cls.model_fields, *WorkerOptions.model_fields], problem["loc"][-1]
            close = [key for key in get_close_matches(str(typed), known, 1) if key != typed]
            return f"unknown key {where}" + (f" (did you mean {close[0]}?)" if close else "")
        message = problem["msg"].removeprefix("Value error, ")
        given = "" if isinstance(problem["input"], dict | list) else f" (got {problem['input']!r})"
        return f"{where}: {message}{given}" if where else message


class Hardware(Settings):
    """Where a model runs. By default a worker takes a whole GPU if the cluster has any."""

    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="cpu, cuda, or auto: a GPU if there is one."
    )
    accelerator_type: str | None = Field(None, description="Ray's name for a kind of GPU, such as A100.")
    gpu_fraction: float = Field(1.0, gt=0, le=1, description="Less than 1 lets workers share a GPU.")
    resources: dict[str, Annotated[float, Field(gt=0)]] = Field(
        {}, description="Custom Ray resources that each worker needs."
    )
    num_threads: Count | None = Field(
        None, description="Threads of each worker.  [default: its share of the cores]"
    )
    cpu_cores: list[Annotated[int, Field(ge=0)]] | None = Field(
        None, min_length=1, description="Pin the worker to these cores."
    )


class ProposerOptions(Settings):
    backends: ClassVar[tuple[str, ...]] = ("native", "vllm")  # the target backends that it works with

    method: str
    name: str | None = Field(None, min_length=1, max_length=64)
    num_speculative_tokens: Depth = "auto"
    share: float | None = Field(None, ge=0, le=1)

    @model_validator(mode="before")
    @classmethod
    def _take_vllms_keys(cls, entry: Any) -> Any:
        return translate_vllm_keys(entry, cls.model_fields) if isinstance(entry, dict) else entry

    @property
    def label(self) -> str:
        return self.name or self.method

    @property
    def workers_key(self) -> str:
        """Identifies the loaded proposer. Options with the same key can keep the same workers."""
        return self.model_dump_json(exclude={"num_speculative_tokens", "share", "draft_ahead", "learn"})


class LookupOptions(ProposerOptions):
    """The options of a proposer that has no model and runs inside the router."""

    def build(self) -> Proposer:
        raise NotImplementedError


class WorkerOptions(ProposerOptions, Hardware):
    """The options of a proposer that has a model, which runs in draft workers."""

    model: str = Field(min_length=1)
    dtype: Dtype | None = None
    quantization: Literal["auto", "int8", "int4", "none"] | None = "auto"
    max_model_len: Count | None = None
    kv_cache_tokens: Count | None = None
    num_workers: Count = 1
    draft_ahead: bool | Literal["auto"] = "auto"

    @property
    def label(self) -> str:
        return self.name or f"{self.method}:{self.model.rstrip('/').rpartition('/')[2]}"

    @property
    def colocated(self) -> bool:
        """Whether the proposer runs inside the target's first rank, and not in draft workers."""
        return False

    @property
    def actors(self) -> int:
        return 0 if self.colocated else self.num_workers

    def runtime(self, target: Runtime, replicas: int = 1) -> Runtime:
        """Derives the draft's runtime from the target's, for a worker that serves `replicas` replicas."""
        dtype = self.dtype or target.dtype
        # A user who asks for float32 wants exact arithmetic, so `auto` does not quantise the draft.
        plain = self.quantization == "none" or (self.quantization == "auto" and dtype == "float32")
        return replace(
            target,
            dtype=dtype,
            quantization=None if plain else self.quantization,
            kv_cache_tokens=self.kv_cache_tokens
            or (target.kv_cache_tokens and target.kv_cache_tokens * replicas),
            gpu_memory_share=target.share_for(self.gpu_fraction),
            footprint=None,
            aux_layers=(),
        )

    def describe(self, target: ModelSpec, tokenizer: "PreTrainedTokenizerBase") -> DraftSpec:
        """Reads the model's config, but no weights. Raises ConfigError if it does not fit the target."""
        raise NotImplementedError

    def build(self, spec: DraftSpec, runtime: Runtime) -> Proposer:
        raise NotImplementedError


class ColocatableOptions(WorkerOptions):
    """The options of a proposer that can also run inside the target's first rank."""

    colocate: bool | Literal["auto"] = "auto"  # `auto` becomes True if it would share the target's GPU.

    @property
    def colocated(self) -> bool:
        return self.colocate is True

    def runtime(self, target: Runtime, replicas: int = 1) -> Runtime:
        runtime = super().runtime(target, replicas)
        if self.colocated and self.gpu_fraction == 1 and not runtime.kv_cache_tokens:
            return replace(runtime, kv_cache_tokens=_COLOCATED_CACHE_TOKENS)
        return runtime


class LearnOptions(Hardware):
    """The `learn` section, which turns on online training. The hardware fields place the trainer."""

    folder: Folder
    device: Literal["auto", "cpu", "cuda"] = "cpu"  # A trainer takes a GPU only if told to.


class LearningOptions(WorkerOptions):
    """The options of a proposer that can be trained on live traffic."""

    learn: LearnOptions | None = None
    weights: Folder | None = None  # the folder of a learned version to serve

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if self.learn and self.weights:
            raise ValueError("learn serves the best version in its folder, so it cannot be given weights")
        return self

    def runtime(self, target: Runtime, replicas: int = 1) -> Runtime:
        return replace(super().runtime(target, replicas), overlay=self.weights)
