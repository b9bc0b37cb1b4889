"""The kinds of sublayer that a family builds its layers from. No torch: `layers/` runs them."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Rotary:
    frequencies: tuple[float, ...]  # one for each pair of a head's numbers that is turned
    scale: float = 1.0


@dataclass(frozen=True, slots=True)
class Norms:
    """How all of a model's norms work."""

    epsilon: float = 1e-6
    offset: float = 0.0  # added to the stored weights
    centred: bool = False  # a layer norm with a bias, and not an RMS norm


@dataclass(frozen=True, slots=True)
class Pages:
    """A cache with a slot for each token. Prefixes share its blocks, and a wrong guess is overwritten."""

    heads: int
    dim: int
    values: bool = True  # else the keys serve as values

    @property
    def numbers(self) -> int:
        return (1 + self.values) * self.heads * self.dim


@dataclass(frozen=True, slots=True)
class Recurrence:
    """A cache that sums up a whole text, as `recurrent.py` keeps it."""

    state: int  # float32 numbers
    row: int  # numbers for each token that is not yet part of the state
    history: int  # how many rows before its own a token reads


class Kind:
    __slots__ = ()

    def cached(self, ranks: int) -> Pages | Recurrence | None:
        """What one rank keeps between passes."""
        return None

    def splits_over(self, ranks: int) -> bool:
        return True

    @property
    def head_counts(self) -> str:
        """What the ranks must divide, in words."""
        return ""

    @property
    def inner_width(self) -> int:
        """Roughly, of a row on its way through."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Attention(Kind):
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary | None
    scale: float  # of the scores
    window: int = 0  # 0 attends to everything
    query_key_norm: bool = False
    value_norm: bool = False  # which has no weights
    keys_as_values: bool = False  # one projection gives both
    gated: bool = False  # each head's query is followed by a gate for its result
    sinks: bool = False  # each head has a learned score that takes weight and adds nothing
    source: int | None = None  # the earlier layer whose keys and values it reads, having none

    def own_kv_heads(self, ranks: int) -> int:
        """Ranks that outnumber the KV heads each hold a copy of one."""
        return max(1, self.kv_heads // ranks)

    def cached(self, ranks: int) -> Pages | None:
        return Pages(self.own_kv_heads(ranks), self.head_dim) if self.source is None else None

    def splits_over(self, ranks: int) -> bool:
        return self.heads % ranks == 0 and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0)

    @property
    def head_counts(self) -> str:
        return f"{self.heads} attention heads and {self.kv_heads} KV heads"

    @property
    def inner_width(self) -> int:
        return self.heads * self.head_dim * (1 + self.gated)


@dataclass(frozen=True, slots=True)
class LatentAttention(Kind):
    """A token's cache is one vector of `rank + rotary_dim` numbers, which serves all heads."""

    heads: int
    query_rank: int  # 0 where queries are not compressed
    rank: int
    plain_dim: int
    rotary_dim: int
    value_dim: int
    interleaved: bool
    rotary: Rotary
    scale: float

    def cached(self, ranks: int) -> Pages:
        return Pages(1, self.rank + self.rotary_dim, values=False)

    def splits_over(self, ranks: int) -> bool:
        return self.heads % ranks == 0

    @property
    def head_counts(self) -> str:
        return f"{self.heads} attention heads"

    @property
    def inner_width(self) -> int:
        return self.heads * (self.rank + self.rotary_dim)


@dataclass(frozen=True, slots=True)
class LinearAttention(Kind):
    """The gated delta rule, after a short convolution."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    grouped: bool = False  # whether its projections are stored key head by key head

    def cached(self, ranks: int) -> Recurrence:
        keys, values = self.key_heads // ranks, self.value_heads // ranks
        row = 2 * keys * self.key_dim + values * (self.value_dim + 2)
        return Recurrence(values * self.key_dim * self.value_dim, row, self.conv_width - 1)

    def splits_over(self, ranks: int) -> bool:
        return self.key_heads % ranks == 0

    @property
    def head_counts(self) -> str:
        return f"{self.key_heads} key heads of linear attention"

    @property
    def inner_width(self) -> int:
        return 2 * (self.key_heads * self.key_dim + self.value_heads * self.value_dim)


@dataclass(frozen=True, slots=True)
class Mlp(Kind):
    width: int
    activation: Literal["silu", "gelu_tanh", "clamped"] = "silu"
    gated: bool = True
    limit: float = 0.0  # where "clamped" cuts both halves

    @property
    def inner_width(self) -> int:
        return self.width


@dataclass(frozen=True, slots=True)
class Experts(Kind):
    count: int
    per_token: int
    mlp: Mlp
    normalise: bool = True
    groups: int = 0  # 0 routes by softmax; else by sigmoid, among the best groups of experts
    kept_groups: int = 0
    scale: float = 1.0
    shared: Mlp | None = None  # which every token goes through
    shared_gate: bool = False
    # With this, the router has a norm and scales of its own, and the experts have the norm of this name.
    norm: str | None = None
    interleaved: bool = False  # stored as [expert, input, output], with gate and up taking turns

    @property
    def inner_width(self) -> int:
        return self.per_token * self.mlp.width + (self.shared.width if self.shared else 0)


@dataclass(frozen=True, slots=True)
class LayerEmbedding(Kind):
    """An embedding of the token for this layer alone, which the stream gates."""

    width: int

    @property
    def inner_width(self) -> int:
        return self.width


@dataclass(frozen=True, slots=True)
class Sublayer:
    """`stream = (stream + post_norm(kind(norm(stream)))) * scale`. Strings name weights of the layer."""

    kind: Kind
    name: str
    norm: str | None
    post_norm: str | None = None
    scale: str | None = None


@dataclass(frozen=True, slots=True)
class Branches(Kind):
    """The sum of sublayers that read the same stream. They keep no cache."""

    branches: tuple[Sublayer, ...]

    @property
    def inner_width(self) -> int:
        return max(branch.kind.inner_width for branch in self.branches)


LayerSpec = tuple[Sublayer, ...]  # only the first may keep a cache
