"""The kinds of sublayer that a family builds its layers from, as plain data. `layers/` runs them."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Rotary:
    frequencies: tuple[float, ...]  # one for each rotated pair of a head's dimensions
    scale: float = 1.0


@dataclass(frozen=True, slots=True)
class NormSpec:
    """The settings that all of a model's norms share."""

    epsilon: float = 1e-6
    offset: float = 0.0  # added to the stored weights
    centred: bool = False  # True for LayerNorm with a bias, False for RMSNorm


@dataclass(frozen=True, slots=True)
class PagedCacheSpec:
    """The shape of a layer's paged KV cache, which has a slot for each token."""

    heads: int
    dim: int
    values: bool = True  # False if the keys also serve as values, as in MLA
    window: int = 0  # how many of the latest tokens are read, or 0 for all

    @property
    def numbers(self) -> int:
        return (1 + self.values) * self.heads * self.dim


@dataclass(frozen=True, slots=True)
class RecurrentSpec:
    """The shape of a recurrent layer's cache, which `RecurrentCache` holds."""

    state: int  # float32 elements in one sequence's state
    channels: int  # a token's queries, keys and values
    gates: int  # a token's strengths and decays
    history: int  # how many earlier tokens the convolution reads

    @property
    def row(self) -> int:
        """A token that is not in the state keeps its channels, its gates and, on a GPU, its convolution."""
        return 2 * self.channels + -(-self.gates // 16) * 16


class LayerKind:
    """The base of the descriptions of a sublayer's computation, such as attention or an MLP."""

    __slots__ = ()

    def num_weights(self, width: int) -> int:
        """Of its matrices, in a model of this `width`."""
        raise NotImplementedError

    def cached(self, ranks: int) -> PagedCacheSpec | RecurrentSpec | None:
        """The shape of the cache that one of `ranks` tensor-parallel ranks keeps for this sublayer."""
        return None

    def splits_over(self, ranks: int) -> bool:
        return True

    @property
    def head_counts(self) -> str:
        """The head counts that the tensor-parallel size must divide, for an error message."""
        return ""

    @property
    def inner_width(self) -> int:
        """The approximate width of a token's activations inside the sublayer, for memory estimates."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Attention(LayerKind):
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary | None
    scale: float  # of the scores
    window: int = 0  # 0 attends to everything
    query_key_norm: bool = False
    value_norm: bool = False  # an RMSNorm without weights
    keys_as_values: bool = False  # One projection gives both keys and values.
    gated: bool = False  # Each head's query is followed by a gate for the head's output.
    sinks: bool = False  # Each head has a learned attention sink.
    source: int | None = None  # the earlier layer whose KV cache this layer shares
    always_causal: bool = False  # True if it is causal even in a span that is not

    def num_weights(self, width: int) -> int:
        stored = 0 if self.source is not None else (2 - self.keys_as_values) * self.kv_heads
        return width * self.head_dim * ((2 + self.gated) * self.heads + stored)

    def own_kv_heads(self, ranks: int) -> int:
        """Ranks that outnumber the KV heads each hold a copy of one."""
        return max(1, self.kv_heads // ranks)

    def cached(self, ranks: int) -> PagedCacheSpec | None:
        if self.source is not None:
            return None
        return PagedCacheSpec(self.own_kv_heads(ranks), self.head_dim, window=self.window)

    def splits_over(self, ranks: int) -> bool:
        return self.heads % ranks == 0 and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0)

    @property
    def head_counts(self) -> str:
        return f"{self.heads} attention heads and {self.kv_heads} KV heads"

    @property
    def inner_width(self) -> int:
        return self.heads * self.head_dim * (1 + self.gated)


@dataclass(frozen=True, slots=True)
class LatentAttention(LayerKind):
    """Multi-head latent attention (MLA). A token caches one vector of `rank + rotary_dim` for all heads."""

    heads: int
    query_rank: int  # 0 where queries are not compressed
    rank: int
    plain_dim: int
    rotary_dim: int
    value_dim: int
    interleaved: bool
    rotary: Rotary
    scale: float

    def num_weights(self, width: int) -> int:
        queries = self.heads * (self.plain_dim + self.rotary_dim)
        compressed = (width + queries) * self.query_rank or width * queries
        by_head = self.heads * (self.rank * (self.plain_dim + self.value_dim) + width * self.value_dim)
        return compressed + width * (self.rank + self.rotary_dim) + by_head

    def cached(self, ranks: int) -> PagedCacheSpec:
        return PagedCacheSpec(1, self.rank + self.rotary_dim, values=False)

    def splits_over(self, ranks: int) -> bool:
        return self.heads % ranks == 0

    @property
    def head_counts(self) -> str:
        return f"{self.heads} attention heads"

    @property
    def inner_width(self) -> int:
        return self.heads * (self.rank + self.rotary_dim)


@dataclass(frozen=True, slots=True)
class LinearAttention(LayerKind):
    """Gated DeltaNet: a short convolution, and then the gated delta rule."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    grouped: bool = False  # whether the checkpoint groups the projections' rows by key head

    def num_weights(self, width: int) -> int:
        return width * (2 * self.key_heads * self.key_dim + self.value_heads * (3 * self.value_dim + 2))

    def cached(self, ranks: int) -> RecurrentSpec:
        keys, values = self.key_heads // ranks, self.value_heads // ranks
        state, channels = (
            values * self.key_dim * self.value_dim,
            2 * keys * self.key_dim + values * self.value_dim,
        )
        return RecurrentSpec(state, channels, 2 * values, self.conv_width - 1)

    def splits_over(self, ranks: int) -> bool:
        return self.key_heads % ranks == 0

    @property
    def head_counts(self) -> str:
        return f"{self.key_heads} key heads of linear attention"

    @property
    def inner_width(self) -> int:
        return 2 * (self.key_heads * self.key_dim + self.value_heads * self.value_dim)


@dataclass(frozen=True, slots=True)
class Mlp(LayerKind):
    width: int
    activation: Literal["silu", "gelu_tanh", "clamped"] = "silu"
    gated: bool = True
    limit: float = 0.0  # the bound at which "clamped" clips the gate and up projections

    def num_weights(self, width: int) -> int:
        return (2 + self.gated) * self.width * width

    @property
    def inner_width(self) -> int:
        return self.width


@dataclass(frozen=True, slots=True)
class Experts(LayerKind):
    count: int
    per_token: int
    mlp: Mlp
    normalise: bool = True
    groups: int = 0  # 0 routes by softmax. Otherwise routing is by sigmoid, within the best groups.
    kept_groups: int = 0
    scale: float = 1.0
    shared: Mlp | None = None  # the shared expert, which every token goes through
    shared_gate: bool = False
    # The name of the experts' input norm. If it is set, the router also has its own norm and scales.
    norm: str | None = None
    interleaved: bool = False  # stored as [expert, input, output], with gate and up columns alternating

    def num_weights(self, width: int) -> int:
        shared = self.shared.num_weights(width) if self.shared else 0
        return self.count * (width + self.mlp.num_weights(width)) + shared

    @property
    def inner_width(self) -> int:
        return self.per_token * self.mlp.width + (self.shared.width if self.shared else 0)


@dataclass(frozen=True, slots=True)
class LayerEmbedding(LayerKind):
    """Gemma 4's per-layer token embedding, which the residual stream gates."""

    width: int

    def num_weights(self, width: int) -> int:
        return 3 * self.width * width

    @property
    def inner_width(self) -> int:
        return self.width


@dataclass(frozen=True, slots=True)
class BlockConvolution:
    """DFlash 2's convolutions on both sides of a sublayer. A pass's rows must be whole blocks."""

    name: str
    taps: int
    group: int  # the channels that share a row's change to a tap
    block_size: int


@dataclass(frozen=True, slots=True)
class SublayerSpec:
    """`residual = (residual + post_norm(kind(norm(residual)))) * scale`. The strings are weight names."""

    kind: LayerKind
    name: str
    norm: str | None
    post_norm: str | None = None
    scale: str | None = None
    convolution: BlockConvolution | None = None


@dataclass(frozen=True, slots=True)
class Branches(LayerKind):
    """The sum of parallel sublayers that read the same input. None of them may keep a cache."""

    branches: tuple[SublayerSpec, ...]

    def num_weights(self, width: int) -> int:
        return sum(branch.kind.num_weights(width) for branch in self.branches)

    @property
    def inner_width(self) -> int:
        return max(branch.kind.inner_width for branch in self.branches)


LayerSpec = tuple[SublayerSpec, ...]  # Only a layer's first sublayer may keep a cache.
