"""The server's config, which is the `args` of its Serve application."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from app.config.chat import ChatConfig
from app.config.fine_tunes import FineTuneConfig
from app.config.http import HttpConfig
from app.config.quantization import parse_quantization
from engine.loader import hub
from proposers.options import Count, Dtype, Hardware, Settings
from proposers.registry import SpeculativeConfig

_REVISION = r"^[^\s:]+$"  # A colon would begin the name of a GGUF quant.
_LEAST_TOP_P = 1e-6  # This keeps only the most probable token, which is what a top_p of 0 means.


class SamplingDefaults(Settings):
    """Default sampling parameters for requests that omit them, with the same limits as a request's."""

    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("must be a number")
        return value

    @field_validator("top_p")
    @classmethod
    def _keep_one_token(cls, value: float | None) -> float | None:
        return _LEAST_TOP_P if value == 0 else value


class ServerConfig(HttpConfig, ChatConfig, FineTuneConfig, Hardware):
    """Every config key. Each is also a flag of `outrider serve`, with its description as the help."""

    model: str = Field(min_length=1, description="A hub name or a folder.")
    revision: str | None = Field(None, pattern=_REVISION, description="The model's branch, tag or commit.")
    tokenizer: str | None = Field(
        None, min_length=1, description="A hub name or a folder with another tokenizer."
    )
    tokenizer_revision: str | None = Field(None, pattern=_REVISION, description="The tokenizer's revision.")
    download_dir: str | None = Field(None, min_length=1, description="Where files from the hub are kept.")
    served_model_name: str | None = Field(
        None, min_length=1, description="The model's name in the API, or several names."
    )
    backend: Literal["auto", "native", "vllm"] = Field(
        "auto", description="native, vllm, or auto: native where it runs the model, else vLLM."
    )
    engine_args: dict[str, Any] = Field({}, description="Further arguments of vLLM's engine.")
    dtype: Dtype = Field(
        "auto", description="bfloat16, float16 (half), float32 (float), or auto: the checkpoint's."
    )
    quantization: Annotated[str | None, BeforeValidator(parse_quantization)] = Field(
        None, description="int8 or int4 quantises a 16-bit target as it loads. Or one of vLLM's methods."
    )
    tensor_parallel_size: Count = Field(1, description="Ranks that share the target.")
    num_replicas: Count = Field(1, description="Copies of the target, each with its router.")
    api_server_count: Count = Field(1, description="Ingresses, which share the work of the HTTP API.")
    autoscaling_config: dict[str, Any] | None = Field(
        None, description="Ray Serve's autoscaling settings for the replicas."
    )
    wait_for_nodes: bool = Field(False, description="Wait for missing resources, and do not refuse to start.")
    max_model_len: Count | None = Field(
        None,
        description="Prompt and answer together, in tokens, such as 8192, 32k or 32K; auto is what fits.",
    )
    fit_model_len: bool = Field(False, description="Let vLLM shorten the context to what its cache holds.")
    gpu_memory_utilization: float | None = Field(
        None, gt=0, le=1, description="How much of its GPU a worker may fill.  [default: 0.9]"
    )
    max_num_seqs: Count | None = Field(
        None, description="Requests run at once. The default suits the device."
    )
    max_num_batched_tokens: Count | None = Field(
        None, description="Rows of one pass, and the prefill chunk. The default suits the device."
    )
    max_waiting_requests: int = Field(1024, ge=0, strict=True, description="A replica's queue; past it, 429.")
    kv_cache_tokens: Count | None = Field(None, description="The size of the KV cache, in tokens.")
    enable_prefix_caching: bool = Field(True, description="Reuse the cache of prompts that begin alike.")
    cpu_kernels: bool = Field(True, description="Compile and use the C kernels on CPU.")
    cuda_graphs: bool = Field(True, description="Replay passes on a GPU as CUDA graphs.")
    trust_remote_code: bool = Field(False, description="Let vLLM run code from the model's files.")
    generation_config: str = Field(
        "auto",
        min_length=1,
        description="Whose sampling defaults: auto (the model's), none (or vllm), or a folder's.",
    )
    override_generation_config: SamplingDefaults = Field(
        SamplingDefaults.parse({}), description="Sampling defaults, such as temperature, over the model's."
    )
    speculative_config: SpeculativeConfig = Field([], description="One proposer, a list of them, or null.")

    @property
    def source(self) -> str:
        """The name by which the target's files are loaded, including the revision."""
        return hub.at_revision(self.model, self.revision)

    @property
    def model_names(self) -> list[str]:
        """The base model's names in the API."""
        return [self.served_model_name or self.model, *self.served_model_aliases]

    @property
    def tokenizer_source(self) -> str | None:
        """The name by which the tokenizer is loaded, or None if it is among the target's files."""
        name = self.tokenizer or self.model
        revision = self.tokenizer_revision or (self.revision if name == self.model else None)
        source = hub.at_revision(name, revision)
        return None if source == self.source else source

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.backend == "native" and (self.engine_args or self.trust_remote_code):
            raise ValueError("engine_args and trust_remote_code are for backend: vllm")
        if taken := self.adapters.keys() & self.model_names:
            raise ValueError(f"lora_modules gives an adapter the base model's name, {min(taken)!r}")
        other = self.engine_args.get("quantization")
        if self.quantization and other not in (None, self.quantization):
            raise ValueError(f"quantization is {self.quantization}, but in engine_args it is {other}")
        if self.kv_cache_tokens and self.max_model_len and self.kv_cache_tokens < self.max_model_len:
            raise ValueError(
                f"kv_cache_tokens ({self.kv_cache_tokens}) cannot hold one request of "
                f"max_model_len ({self.max_model_len})"
            )
        return self
