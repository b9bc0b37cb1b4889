"""The messages between the router, the target model and the proposers.

The types that a proposer's author handles are dataclasses. The others are msgspec structs, which are quicker
to create.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct, msgpack
from numpy.typing import NDArray

from engine.tree import MAX_DEPTH, Tree

FRESH_ROWS = 8  # Each request may add this many tokens to a draft's pass. Any more share a token budget.
NOT_FINITE = "The model's logits are not finite. Try another dtype."
_PACKED_AT_ONCE = 256


class WireMessage(Struct, frozen=True, array_like=True, tag=True):
    """The base of the top-level messages on the wire. Each is tagged with its class's name."""


@dataclass(frozen=True, slots=True)
class Sampling:
    """A request's sampling parameters. Together with its tokens they determine its next token."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many alternatives to report beside each token
    cache_salt: str = ""  # only requests with the same salt share cached prefixes
    prompt_logprobs: int | None = None  # how many alternatives to report beside each prompt token
    grammar: str | None = None  # in llguidance's syntax; the target gets only its token masks
    cut_tokens: int = 0  # tokens cut from the start of a replayed text; sampling noise uses the true position
    adapter: str = ""  # the id of the request's LoRA adapter, or empty for the base model

    @property
    def penalises(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def adjusts_logits(self) -> bool:
        return bool(self.logit_bias or self.min_tokens or self.penalises)


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The target's log-probabilities at one position, as the server's `logprobs_mode` defines them."""

    chosen: float
    top: tuple[tuple[int, float], ...]
    rank: int = field(default=0, compare=False)  # of the chosen token, where the likeliest token has 1


_unpack = msgpack.Decoder(list[Logprobs]).decode


class PackedLogprobs(Struct, array_like=True):
    """Logprobs kept as msgpack. Objects are ten times larger, and a long prompt's would stall the router."""

    packs: list[bytes] = []
    numbers: int = 0  # how many logprobs the packs hold

    @classmethod
    def of(cls, entries: Sequence[Logprobs]) -> "PackedLogprobs":
        packed = cls()
        packed.extend(entries)
        return packed

    def extend(self, entries: Sequence[Logprobs]) -> None:
        for start in range(0, len(entries), _PACKED_AT_ONCE):
            self.packs.append(msgpack.encode(entries[start : start + _PACKED_AT_ONCE]))
        self.numbers += sum(1 + len(entry.top) for entry in entries)

    def __iter__(self) -> Iterator[Logprobs]:
        return (entry for pack in self.packs for entry in _unpack(pack))


class NewRequest(Struct, frozen=True, array_like=True):
    """A request to add to the target. After a preemption or a restart, `tokens` includes its output."""

    id: str
    tokens: tuple[int, ...]
    prompt_length: int
    sampling: Sampling
    recorded: bool = False  # whether its verdicts carry `topk_logprobs`, for a training sample
    max_length: int = 1 << 31  # the number of tokens, with the prompt's, at which the request ends
    priority: int = 0  # A request with a lower value is more urgent.


class Masks(Struct, frozen=True, array_like=True):
    """The bitmasks of allowed tokens for constrained requests: one for a tree's root, then one per node."""

    distinct: tuple[bytes, ...] = ()  # Most masks are equal, so each distinct mask is sent once.
    indices: Mapping[str, tuple[int, ...]] = {}  # into `distinct`, by request id

    @classmethod
    def of(cls, masks: Mapping[str, Sequence[bytes]]) -> "Masks":
        distinct: dict[bytes, int] = {}
        indices = {
            i: tuple(distinct.setdefault(row, len(distinct)) for row in own) for i, own in masks.items()
        }
        return cls(tuple(distinct), indices)

    def items(self) -> list[tuple[str, list[bytes]]]:
        return [(i, [self.distinct[index] for index in own]) for i, own in self.indices.items()]


class Step(WireMessage, frozen=True):
    """The order for one forward pass: requests to add and drop, and the trees to verify."""

    added: tuple[NewRequest, ...] = ()
    dropped: tuple[str, ...] = ()
    # A request that is past its prefill decodes only if it has a tree here. Plain decoding is an empty tree.
    trees: Mapping[str, Tree] = {}
    masks: Masks = Masks()
    prelaunch: bool = False  # whether a plain pass of the same requests should follow, and may start early
    draft_depth: int = 0  # how many tokens a drafter inside the target drafts after this pass
    last_states: Mapping[str, range] = {}  # final hidden states to read, before `dropped` is applied


class Verdict(Struct, frozen=True, array_like=True):
    """What one forward pass gave one request: the outcome of verifying its tree, or its first token."""

    tokens: tuple[int, ...]  # the accepted tokens, then the bonus token
    verified: int = 0  # how many of the tree's nodes fitted into the pass
    cached_tokens: int = 0
    logprobs: tuple[Logprobs, ...] = ()
    prompt_logprobs: PackedLogprobs | None = None  # sent with the first token; starts at prompt token 1
    draft: tuple[int, ...] = ()  # the next draft tokens, from a drafter inside the target
    topk_logprobs: bytes = b""  # one `TOPK_LOGPROBS` per token, if recorded and the backend has logprobs


@dataclass(frozen=True, slots=True)
class HiddenStates:
    """The target's hidden states at committed tokens. Requests that the target does not hold are omitted."""

    lengths: Mapping[str, int]  # how many rows each request has, in the order of `data`
    dtype: str = "float32"
    data: NDArray[np.uint8] | None = None  # [rows, aux layers * width * bytes per number]


class Occupancy(Struct, frozen=True, array_like=True):
    running: int = 0
    waiting: int = 0
    held_blocks: int = 0


class StepResult(Struct, frozen=True, array_like=True):
    """The target's reply for one forward pass, with a verdict for each request that got tokens."""

    verdicts: Mapping[str, Verdict]
    preempted: tuple[str, ...] = ()
    failed: Mapping[str, str] = {}  # the requests that the target dropped, each with the reason
    occupancy: Occupancy = Occupancy()
    prefill_rows: int = 0
    model_seconds: float = 0.0  # the pass and its sampling
    scheduling_seconds: float = 0.0
    next_started: bool = False  # True if the target has prelaunched its next pass
    draft_seconds: float = 0.0  # of a drafter inside the target; not included in `model_seconds`
    recording_seconds: float = 0.0  # the part of the times above that was spent on training samples
    states: HiddenStates | None = None  # if the step had `last_states`
    padded_rows: int = (
        0  # the rows of a resident pass, in which even a request without a tree has all of them
    )


@dataclass(frozen=True, slots=True)
class ProposerInfo:
    """What a proposer can do and what it needs. The defaults describe a lookup."""

    max_model_len: int | None = None
    max_rows: int = 0
    pass_seconds: Mapping[int, float] = field(default_factory=dict)  # forward time by tokens, at start
    reads_states: bool = False  # whether it needs the target's hidden states
    reads_text: bool = True  # whether it must prefill the whole text, or needs only the last token
    one_pass: bool = False  # whether a single forward pass drafts every depth
    max_depth: int = MAX_DEPTH  # of a tree that it can draft
    inside_target: bool = False  # whether the target runs it, and sends its draft with each verdict
    resident: bool = False  # whether it implements `Proposer.open_resident`
    asynchronous: bool = False  # whether its device works on while the host does, as a GPU's does
    kernel_faults: tuple[str, ...] = ()  # as in `TargetInfo`

    @property
    def runs_model(self) -> bool:
        """True if proposing costs forward passes, which accepted tokens must repay. A lookup is free."""
        return bool(self.pass_seconds)

    def passes(self, depth: int) -> int:
        """Returns how many forward passes it takes to draft a chain of this depth."""
        return min(1, depth) if self.one_pass else depth

    @property
    def reads_prompts_early(self) -> bool:
        """True if it has a model that can prefill a prompt without waiting for the target's hidden states."""
        return self.runs_model and not self.reads_states


@dataclass(frozen=True, slots=True)
class TargetInfo:
    """What a target can do. The defaults describe one that can do everything."""

    max_model_len: int
    max_rows: int  # the most tokens in one forward pass
    max_running: int
    total_blocks: int
    pass_seconds: Mapping[int, float]  # the time of a forward pass by its tokens, measured at start
    trees: bool = True  # If False, the target verifies only chains.
    max_depth: int = MAX_DEPTH
    max_tree_rows: int | None = None  # set if trees may use fewer rows than `max_rows`
    shared_noise: bool = True  # If False, a draft cannot share the sampling noise, and should be greedy.
    drafter: ProposerInfo | None = None  # a drafter that runs inside the target
    vocab_size: int = 1 << 31
    kernel_faults: tuple[str, ...] = ()  # a sentence for each kernel that failed its check at the start


@dataclass(frozen=True, slots=True)
class Budget:
    """What a proposer may spend on one request. Prices are in expected tokens."""

    depth: int
    # The cost of verifying the first, second, ... node, in ascending order. Empty asks for a full chain.
    prices: tuple[float, ...] = ()
    pass_price: float = 0.0  # what one more forward pass of the proposer's model costs
    trust: float = 1.0  # the proposer's correct guesses per unit of confidence, on this request
    branches: bool = True  # whether the target can verify siblings
    rate: float = 0.7  # the acceptance rate of the proposer's top guess, on this request
    # Kernels work in tiles, so a pass's cost rises in steps, which `prices` averages out. A batch's only
    # request gets the steps too, so that its tree does not end just past one.
    stepped_prices: tuple[float, ...] = ()

    @property
    def is_fixed_depth(self) -> bool:
        """True if the user has set the depth, so that the whole chain is verified whatever it costs."""
        return not self.prices

    @property
    def branching(self) -> bool:
        return self.branches and bool(self.prices)


@dataclass(frozen=True, slots=True)
class Ask:
    """One request in a call to a proposer. `tokens` holds only the new tokens, from position `start`."""

    id: str
    start: int
    tokens: tuple[int, ...]
    prompt_length: int
    sampling: Sampling
    budget: Budget
    target_draft: tuple[int, ...] = ()  # the last verdict's `draft`; only proposers in the router get it


@dataclass(frozen=True, slots=True)
class Proposal:
    """A proposer's reply: a draft tree for each request that it could serve, and what drafting cost."""

    trees: Mapping[str, Tree]
    fallbacks: Mapping[str, str] = field(default_factory=dict)  # why a request has no tree
    behind: Mapping[str, int] = field(default_factory=dict)  # tokens that it has yet to prefill
    passes: tuple[tuple[int, float], ...] = ()  # the rows and seconds of each forward pass
    seconds: float = 0.0
    ahead_tries: int = 0  # requests for which it drafted ahead while the target verified
    ahead_hits: int = 0  # those whose verdict it had predicted
