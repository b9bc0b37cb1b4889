"""Describes a model and how to run it, as plain data that is cheap to send between processes."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, Literal

from engine.errors import ConfigError
from engine.model.kinds import LayerKind, LayerSpec, NormSpec
from engine.serving_state import short_digest

# The default KV cache on a CPU. A model with a shorter context gets it too, to serve several requests.
CPU_CACHE_TOKENS = 8192
_MOST_RANKS = 128
# Aux layers are the layers whose hidden states are kept for heads. Aux layer i is the input of layer i.
FINAL = 1 << 20  # the aux layer that stands for the output of the final norm
# Processed values come after penalties, temperature and truncation, and raw values before all of them.
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]


@dataclass(frozen=True, slots=True)
class FileIdentity:
    name: str  # in the model's folder or repository
    size: int
    method: Literal["sha256", "git", "samples"]
    digest: str
    stamp: tuple[int, ...] = ()  # The inode, size and times let an untouched file go unread.


@dataclass(frozen=True, slots=True)
class WeightIdentity:
    """The weight files that a model had when the server was built, as `identify_weights` found them."""

    files: tuple[FileIdentity, ...]
    backend: str  # the backend that reads the files
    repository: str | None = None
    commit: str | None = None
    host: str = ""  # The machine on which the files were read.

    @property
    def fingerprint(self) -> str:
        return short_digest(*[file.digest for file in self.files])


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """A model's sizes, vocabulary and layers, without its weights."""

    name: str  # a hub name or a folder
    dtype: str  # of the checkpoint
    vocab_size: int  # the ids that the tokenizer knows; any further embedding rows are padding
    width: int
    layer_count: int
    max_model_len: int
    tied_head: bool
    eos_token_ids: frozenset[int]
    tokenizer: str | None = None  # a hub name or a folder, if it is not the model's own
    suppress_token_ids: frozenset[int] = frozenset()  # tokens that the model must never emit
    length_reason: str | None = None  # why max_model_len is less than the model's own, and what raises it
    weights: WeightIdentity | None = None  # None loads whatever files are there
    # The remaining fields are set only for a model that the native backend can run.
    layers: tuple[LayerSpec, ...] = ()
    norms: NormSpec = NormSpec()
    embedding_scale: float = 1.0
    learned_positions: bool = False  # whether each position has an embedding too
    logit_cap: float = 0.0
    renames: tuple[tuple[str, str], ...] = ()  # (pattern, replacement) for stored weight names
    transposed: bool = False  # whether the layers' matrices are stored as [inputs, outputs]
    fp8_activations: str = ""  # "token" or "group", if FP8 layers scale their inputs by those

    @property
    def outline(self) -> "ModelSpec":
        """This spec with only its required fields and suppressed tokens, which every backend knows."""
        required = [getattr(self, each.name) for each in fields(self) if each.default is MISSING]
        return replace(ModelSpec(*required), suppress_token_ids=self.suppress_token_ids)

    @property
    def kinds(self) -> list[LayerKind]:
        return [sublayer.kind for layer in self.layers for sublayer in layer]

    def splits_over(self, ranks: int) -> bool:
        return all(kind.splits_over(ranks) for kind in self.kinds)

    def check_split(self, ranks: int) -> None:
        if misfit := next((kind for kind in self.kinds if not kind.splits_over(ranks)), None):
            fitting = [n for n in range(1, _MOST_RANKS + 1) if self.splits_over(n)]
            raise ConfigError(
                f"tensor_parallel_size {ranks} does not divide the {misfit.head_counts} of {self.name!r}. "
                f"These sizes do: {fitting}."
            )


@dataclass(frozen=True, slots=True)
class DraftSpec:
    """A proposer's model, checked against the target."""

    model: ModelSpec
    target: ModelSpec
    aux_layers: tuple[int, ...] = ()  # the target's hidden states that the proposer reads, in its order
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Footprint:
    """The memory that some of a server's processes use on one machine."""

    fixed_bytes: int = 0
    token_bytes: int = 0  # for each token that the target's cache holds

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(self.fixed_bytes + other.fixed_bytes, self.token_bytes + other.token_bytes)

    def __mul__(self, copies: int) -> "Footprint":
        return Footprint(self.fixed_bytes * copies, self.token_bytes * copies)


@dataclass(frozen=True, slots=True)
class Runtime:
    """How to run a model."""

    device: str = "cpu"
    dtype: str = "auto"
    # How to quantise plain weights on load: int8, int4, or auto, which is int8 with the CPU kernels only.
    quantization: str | None = None
    cpu_kernels: bool = True
    kv_cache_tokens: int | None = None  # None sizes the cache by free GPU memory, or by `footprint`.
    footprint: Footprint | None = None  # the memory of all the workers on this worker's node
    gpu_memory_utilization: float | None = None  # of a worker's part of its GPU, if the user set it
    gpu_memory_share: float = 0.9
    enable_prefix_caching: bool = True
    max_num_batched_tokens: int = 512
    max_num_seqs: int = 64
    cuda_graphs: bool = True
    aux_layers: tuple[int, ...] = ()  # ascending
    overlay: str | None = None  # a learned version's folder, whose tensors replace the model's own
    # The remaining fields apply only to a target.
    max_loras: int = 0  # the device's slots for LoRA adapters
    max_lora_rank: int = 16
    logprobs_mode: LogprobsMode = "raw_logprobs"

    def share_for(self, gpu_fraction: float) -> float:
        """The `gpu_memory_share` of a worker that has this part of a GPU."""
        return (self.gpu_memory_utilization or 0.9) * gpu_fraction
