"""What the engine needs to know about a model, in a form that crosses processes cheaply."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

CPU_CACHE_TOKENS = 8192
# A tap is a place at which hidden states are kept: tap i is the stream on entering layer i.
FINAL = 1 << 20  # the tap after the last norm


@dataclass(frozen=True, slots=True)
class Experts:
    count: int
    per_token: int
    width: int
    normalise: bool
    layers: frozenset[int]
    groups: int = 0  # 0 routes by softmax; else by sigmoid, among the best groups of experts
    kept_groups: int = 0
    scale: float = 1.0
    shared_width: int = 0


@dataclass(frozen=True, slots=True)
class Latent:
    """Multi-head latent attention. A token's cache is one vector of `rank + rotary_dim` numbers."""

    query_rank: int  # 0 where queries are not compressed
    rank: int
    plain_dim: int
    rotary_dim: int
    value_dim: int
    interleaved: bool
    scale: float


@dataclass(frozen=True, slots=True)
class ModelSpec:
    name: str  # a hub name or a folder
    dtype: str  # of the checkpoint
    vocab_size: int  # ids that the tokenizer knows: embedding rows past it are padding
    width: int
    layer_count: int
    max_model_len: int
    tied_head: bool
    eos_token_ids: frozenset[int]
    # The rest is known only of a model that the native runner can run.
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    windows: tuple[int, ...] = ()  # one per layer; 0 attends to everything
    mlp_width: int = 0
    epsilon: float = 1e-6
    frequencies: tuple[float, ...] = ()
    rotary_scale: float = 1.0
    query_key_norm: bool = False
    experts: Experts | None = None
    latent: Latent | None = None

    def cached_heads(self, ranks: int) -> int:
        return 1 if self.latent else self.kv_heads // ranks


@dataclass(frozen=True, slots=True)
class DraftSpec:
    """A proposer's model, checked against the target."""

    model: ModelSpec
    target: ModelSpec
    taps: tuple[int, ...] = ()  # the target's states that it reads, in its own order
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Runtime:
    """How to run a model."""

    device: str = "cpu"
    dtype: str = "auto"
    int8: bool = False  # for drafts only
    cpu_kernels: bool = True
    kv_cache_tokens: int | None = None  # None sizes the cache from free GPU memory
    gpu_memory_share: float = 0.9
    enable_prefix_caching: bool = True
    max_num_batched_tokens: int = 512
    max_num_seqs: int = 64
    cuda_graphs: bool = True
    taps: tuple[int, ...] = ()  # ascending
