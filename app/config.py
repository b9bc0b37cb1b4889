"""The application's `args`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from app.chat_config import ChatConfig
from app.http_config import HttpConfig
from app.methods import with_method
from app.quantization import parse_quantization
from proposers.options import Count, Dtype, Hardware
from proposers.registry import SpeculativeConfig


class ServerConfig(HttpConfig, ChatConfig, Hardware):
    model: str = Field(min_length=1, description="A hub name or a folder.")
    served_model_name: str | None = Field(None, min_length=1, description="The model's name in the API.")
    backend: Literal["auto", "native", "vllm"] = Field(
        "auto", description="native, vllm, or auto: native where it runs the model, else vLLM."
    )
    engine_args: dict[str, Any] = Field({}, description="Further arguments of vLLM's engine.")
    dtype: Dtype = "auto"
    quantization: Annotated[str | None, BeforeValidator(parse_quantization)] = Field(
        None, description="int8 or int4 quantises a 16-bit target as it loads. Or one of vLLM's methods."
    )
    tensor_parallel_size: Count = Field(1, description="Ranks that share the target.")
    num_replicas: Count = Field(1, description="Router and target groups.")
    autoscaling_config: dict[str, Any] | None = Field(None, description="Serve's, for those groups.")
    wait_for_nodes: bool = Field(False, description="Wait for missing resources, and do not refuse to start.")
    max_model_len: Count | None = Field(None, description="Prompt and answer together, in tokens.")
    max_num_seqs: Count | None = Field(
        None, description="Requests run at once. The default suits the device."
    )
    max_num_batched_tokens: Count | None = Field(
        None, description="Rows of one pass, and the prefill chunk. The default suits the device."
    )
    max_waiting_requests: int = Field(1024, ge=0, strict=True, description="A replica's queue; past it, 429.")
    kv_cache_tokens: Count | None = Field(None, description="The size of the KV cache.")
    enable_prefix_caching: bool = True
    cpu_kernels: bool = Field(True, description="Compile and use the C kernels on CPU.")
    cuda_graphs: bool = Field(True, description="Replay native passes on a GPU as CUDA graphs.")
    trust_remote_code: bool = Field(False, description="Let vLLM run code from the model's files.")
    generation_config: Literal["auto", "none"] = Field(
        "auto", description="Use the model's sampling defaults."
    )
    speculative_config: SpeculativeConfig = Field([], description="One proposer, a list of them, or null.")

    @field_validator("speculative_config", mode="before")
    @classmethod
    def _find_methods(cls, value: Any) -> Any:
        return list(map(with_method, value)) if isinstance(value, list) else with_method(value)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.backend == "native" and (self.engine_args or self.trust_remote_code):
            raise ValueError("engine_args and trust_remote_code are for backend: vllm")
        if self.quantization and (other := self.engine_args.get("quantization")) not in (
            None,
            self.quantization,
        ):
            raise ValueError(f"quantization is {self.quantization}, but in engine_args it is {other}")
        if self.kv_cache_tokens and self.max_model_len and self.kv_cache_tokens < self.max_model_len:
            raise ValueError(
                f"kv_cache_tokens ({self.kv_cache_tokens}) cannot hold one request of "
                f"max_model_len ({self.max_model_len})"
            )
        return self
