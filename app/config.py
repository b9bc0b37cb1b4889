"""The application's `args`."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from proposers.options import Count, Dtype, Hardware
from proposers.registry import SpeculativeConfig


class ServerConfig(Hardware):
    model: str = Field(min_length=1, description="A hub name or a folder.")
    served_model_name: str | None = Field(None, min_length=1, description="The model's name in the API.")
    backend: Literal["native"] = "native"
    dtype: Dtype = "auto"
    tensor_parallel_size: Count = Field(1, description="Ranks that share the target.")
    num_replicas: Count = Field(1, description="Router and target groups.")
    autoscaling_config: dict[str, Any] | None = Field(None, description="Serve's, for those groups.")
    max_model_len: Count | None = Field(None, description="Prompt and answer together, in tokens.")
    max_num_seqs: Count = Field(64, description="Requests that a replica runs at once.")
    max_num_batched_tokens: Count = Field(512, description="Rows of one pass, and the prefill chunk.")
    max_waiting_requests: int = Field(1024, ge=0, strict=True, description="A replica's queue; past it, 429.")
    kv_cache_tokens: Count | None = Field(None, description="The size of the KV cache.")
    enable_prefix_caching: bool = True
    cpu_kernels: bool = Field(True, description="Compile and use the C kernels on CPU.")
    chat_template: str | None = Field(None, description="A Jinja template, or a file that holds one.")
    generation_config: Literal["auto", "none"] = Field(
        "auto", description="Use the model's sampling defaults."
    )
    speculative_config: SpeculativeConfig = Field([], description="One proposer, a list of them, or null.")

    @model_validator(mode="after")
    def _check_cache(self) -> Self:
        if self.kv_cache_tokens and self.max_model_len and self.kv_cache_tokens < self.max_model_len:
            raise ValueError(
                f"kv_cache_tokens ({self.kv_cache_tokens}) cannot hold one request of "
                f"max_model_len ({self.max_model_len})"
            )
        return self
