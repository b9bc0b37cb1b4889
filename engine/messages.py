"""What the router, the target and the proposers say to each other.

What a proposer's author handles is a dataclass. The rest are structs, which are quicker to make.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct, msgpack
from numpy.typing import NDArray

from engine.tree import EMPTY, MAX_DEPTH, Tree

FRESH_ROWS = 8  # a draft may always read this many tokens of a request; more share an allowance
_PACKED_AT_ONCE = 256


class Message(Struct, frozen=True, array_like=True, tag=True):
    """Can be sent over the wire by itself, under its class's name."""


@dataclass(frozen=True, slots=True)
class Sampling:
    """With a request's tokens, this decides its next token."""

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
    prompt_logprobs: int | None = None  # the same for the prompt's tokens
    grammar: str | None = None  # llguidance's; the target sees only its masks
    cut_tokens: int = 0  # in a replay, those left off the text's start: the noise goes by the true position

    @property
    def penalises(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def adjusts_logits(self) -> bool:
        return bool(self.logit_bias or self.min_tokens or self.penalises)


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The target's log-probabilities at one position, before temperature and penalties."""

    chosen: float
    top: tuple[tuple[int, float], ...]


_unpack = msgpack.Decoder(list[Logprobs]).decode


class PackedLogprobs(Struct, array_like=True):
    """As objects they take ten times the room, and passing a long prompt's on would stop every stream."""

    packs: list[bytes] = []
    numbers: int = 0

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


class Addition(Struct, frozen=True, array_like=True):
    """A request that the target does not hold. A resumed one has tokens past its prompt."""

    id: str
    tokens: tuple[int, ...]
    prompt_length: int
    sampling: Sampling
    recorded: bool = False  # whether its verdicts carry `likeliest`


class Masks(Struct, frozen=True, array_like=True):
    """For a constrained request: a bit for each token that may follow its last token, then each node."""

    distinct: tuple[bytes, ...] = ()  # most are alike, and each is sent once
    indices: Mapping[str, tuple[int, ...]] = {}

    @classmethod
    def of(cls, masks: Mapping[str, Sequence[bytes]]) -> "Masks":
        distinct: dict[bytes, int] = {}
        indices = {
            i: tuple(distinct.setdefault(row, len(distinct)) for row in own) for i, own in masks.items()
        }
        return cls(tuple(distinct), indices)

    def items(self) -> list[tuple[str, list[bytes]]]:
        return [(i, [self.distinct[index] for index in own]) for i, own in self.indices.items()]


class Step(Message, frozen=True):
    added: tuple[Addition, ...] = ()
    dropped: tuple[str, ...] = ()
    # A request that is past its prefill and has no tree here, not even an empty one, sits out.
    trees: Mapping[str, Tree] = {}
    masks: Masks = Masks()
    run_on: int = 0  # the most plain passes that the target may then run by itself
    stop_tokens: frozenset[int] = frozenset()  # any of these may end a request, and so ends those passes
    draft_depth: int = 0  # how many tokens a drafter inside the target guesses after this pass
    last_states: Mapping[str, range] = {}  # positions whose final states are read before anything is dropped

    def after(self, result: "StepResult", halted: bool = False) -> "Step | None":
        """The target's own next step. One that it has begun is run even if the router wants a change."""
        changes = halted or result.prefill_rows or result.preempted or result.failed or not result.verdicts
        stops = not all(self.stop_tokens.isdisjoint(verdict.tokens) for verdict in result.verdicts.values())
        run_on = 0 if changes or stops else self.run_on
        if not (run_on or result.running_on):
            return None
        trees = dict.fromkeys(result.verdicts, EMPTY)
        return Step(trees=trees, run_on=max(0, run_on - 1), stop_tokens=self.stop_tokens)


class Verdict(Struct, frozen=True, array_like=True):
    tokens: tuple[int, ...]  # the accepted tokens, then the bonus token
    verified: int = 0  # how many of the tree's nodes fitted into the pass
    cached_tokens: int = 0
    logprobs: tuple[Logprobs, ...] = ()
    prompt_logprobs: PackedLogprobs | None = None  # with the first token, for the prompt's second token on
    draft: tuple[int, ...] = ()  # what a drafter inside the target expects after these tokens
    likeliest: bytes = b""  # a `lessons.LIKELIEST` for each token, if it is recorded and the target can say


@dataclass(frozen=True, slots=True)
class States:
    """Hidden states of committed tokens. A request that the target does not hold is left out."""

    lengths: Mapping[str, int]  # each request's rows, in order
    dtype: str = "float32"
    data: NDArray[np.uint8] | None = None  # [rows, the bytes of taps * width numbers]


class Occupancy(Struct, frozen=True, array_like=True):
    running: int = 0
    waiting: int = 0
    held_blocks: int = 0


class StepResult(Message, frozen=True):
    verdicts: Mapping[str, Verdict]
    preempted: tuple[str, ...] = ()
    failed: Mapping[str, str] = {}  # dropped, with the reason
    occupancy: Occupancy = Occupancy()
    prefill_rows: int = 0
    model_seconds: float = 0.0  # the pass and its sampling
    scheduling_seconds: float = 0.0
    running_on: bool = False  # whether another result follows with no further step
    draft_seconds: float = 0.0  # of a drafter inside the target, which are no part of `model_seconds`
    recording_seconds: float = 0.0  # the part of all these that went on lessons
    states: States | None = None  # if the step had `last_states`


@dataclass(frozen=True, slots=True)
class ProposerInfo:
    """What a proposer can do and what it needs. The defaults describe a lookup."""

    max_model_len: int | None = None
    max_rows: int = 0
    pass_seconds: Mapping[int, float] = field(default_factory=dict)  # of its model, by rows, timed at start
    reads_states: bool = False  # whether it needs the target's hidden states
    reads_text: bool = True  # whether it must read every token, or only the last
    one_pass: bool = False  # whether a single pass gives every depth
    inside_target: bool = (
        False  # whether the target runs it after a pass, and sends its draft with the verdict
    )

    @property
    def runs_model(self) -> bool:
        """Whether asking it takes passes of a model, which its guesses must repay. A lookup is free."""
        return bool(self.pass_seconds)

    def passes(self, depth: int) -> int:
        """How many it takes to draft a chain of that depth."""
        return min(1, depth) if self.one_pass else depth

    @property
    def reads_prompts_early(self) -> bool:
        """Whether it can read a prompt before the target has, and gains by that."""
        return self.runs_model and not self.reads_states


@dataclass(frozen=True, slots=True)
class TargetInfo:
    """What a target can do. The defaults describe one that can do everything."""

    max_model_len: int
    max_rows: int
    max_running: int
    total_blocks: int
    pass_seconds: Mapping[int, float]  # by rows, timed at start
    trees: bool = True  # else it verifies chains only
    max_depth: int = MAX_DEPTH
    max_tree_rows: int | None = None  # if it cuts trees to fewer rows than `max_rows`
    shared_noise: bool = True  # else it samples by its own rule, and the best draft is the greedy one
    drafter: ProposerInfo | None = None  # one that runs inside it
    vocab_size: int = 1 << 31


@dataclass(frozen=True, slots=True)
class Budget:
    """What a proposer may spend on one request. Prices are in expected tokens."""

    depth: int
    # What the first, second, ... node costs to verify, never falling. Empty asks for a full chain.
    prices: tuple[float, ...] = ()
    step_price: float = 0.0  # what one more pass of the proposer costs
    trust: float = 1.0  # how its confidence has compared with its hits on this request
    branches: bool = True  # whether the target can verify siblings
    rate: float = 0.7  # how often its first guess has been right on this request

    @property
    def branching(self) -> bool:
        return self.branches and bool(self.prices)


@dataclass(frozen=True, slots=True)
class Ask:
    """A request as a proposer sees it: only the tokens that it has not been sent yet."""

    id: str
    start: int
    tokens: tuple[int, ...]
    prompt_length: int
    sampling: Sampling
    budget: Budget
    target_draft: tuple[int, ...] = ()  # that of its last verdict, which only the router's own proposers see


@dataclass(frozen=True, slots=True)
class Proposal:
    trees: Mapping[str, Tree]
    fallbacks: Mapping[str, str] = field(default_factory=dict)  # why a request has no tree
    behind: Mapping[str, int] = field(default_factory=dict)  # tokens that it has yet to read
    passes: tuple[tuple[int, float], ...] = ()  # the rows and seconds of each
    seconds: float = 0.0
    ahead_tries: int = 0
    ahead_hits: int = 0
