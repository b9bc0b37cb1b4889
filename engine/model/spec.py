"""What the engine needs to know about a model, in a form that crosses processes cheaply."""

from dataclasses import dataclass

CPU_CACHE_TOKENS = 8192


@dataclass(frozen=True, slots=True)
class Experts:
    count: int
    per_token: int
    width: int
    normalise: bool
    layers: frozenset[int]


@dataclass(frozen=True, slots=True)
class ModelSpec:
    name: str  # a hub name or a folder
    dtype: str  # of the checkpoint
    vocab_size: int  # ids that the tokenizer knows: embedding rows past it are padding
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    windows: tuple[int, ...]  # one per layer; 0 attends to everything
    frequencies: tuple[float, ...]
    rotary_scale: float
    max_model_len: int
    query_key_norm: bool
    tied_head: bool
    experts: Experts | None
    eos_token_ids: frozenset[int]

    @property
    def layers(self) -> int:
        return len(self.windows)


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
