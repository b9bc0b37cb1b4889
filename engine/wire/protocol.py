"""The messages between the ingress, router, ranks, draft workers and trainers, and their decoders."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from engine.messages import (
    Ask,
    Budget,
    HiddenStates,
    Proposal,
    ProposerInfo,
    Sampling,
    Step,
    TargetInfo,
    WireMessage,
)
from engine.plans import Drafts, Plan, RoundResult
from engine.requests.request import Generation, Output
from engine.samples import TrainingSample
from engine.serving_state import ServingState
from engine.tree import Tree
from engine.tree_shape import TreeShape
from engine.validation import valid_budget, valid_sampling, valid_tokens
from engine.wire.codec import UNREADABLE, decoder
from engine.wire.sockets import Address


class Failure(WireMessage, frozen=True):
    """A worker's reply when handling a message raised an exception."""

    reason: str


# Between a router and its first rank, besides plans and their reports.


class Reset(WireMessage, frozen=True):
    """Makes the target drop all requests, and take the sender as its only router. It replies `Ready`."""


class Ready(WireMessage, frozen=True):
    info: TargetInfo


class Halt(WireMessage, frozen=True):
    """Ends a run of rounds after the current round."""


class Route(Struct, frozen=True, array_like=True):
    """How the first rank reaches a proposer."""

    key: str  # the proposer's key in its worker
    worker: Address | None  # None if the proposer is colocated
    info: ProposerInfo


class Connect(WireMessage, frozen=True):
    """Replaces the proposers that the first rank can call."""

    routes: Mapping[str, Route]


class Availability(WireMessage, frozen=True):
    """The first rank's list of the proposers that it cannot reach. It is sent whenever it changes."""

    unavailable: frozenset[str]


# From the first rank to the others, besides `Reset` and each `Step`: the calls to a `ResidentRun`.


class BeginRun(WireMessage, frozen=True):
    ids: Sequence[str]
    shape: TreeShape
    depths: Sequence[int]
    max_lengths: Sequence[int]


class LaunchRound(WireMessage, frozen=True):
    nodes: Sequence[Sequence[int]]
    guesses: int


class CommitRound(WireMessage, frozen=True):
    """Waits for the oldest round that was launched, and books it."""


class LeaveRun(WireMessage, frozen=True):
    removed: Sequence[str] = ()
    dropped: Sequence[str] = ()


class EndRun(WireMessage, frozen=True):
    """Closes the run."""


# Between a draft head and the first rank, which holds the target's hidden states.


class ReadStates(WireMessage, frozen=True):
    positions: Mapping[str, range]
    aux_layers: Sequence[int]


class StatesReply(WireMessage, frozen=True):
    states: HiddenStates


# Between a first rank and a draft worker.

Settings = tuple[int, Sampling]  # a request's prompt length and sampling parameters


class Attach(WireMessage, frozen=True):
    """A rank's first message to a draft worker, which selects the proposer for this connection."""

    proposer: str  # the proposer's key in that worker
    states: Address | None = None  # the rank from which a head reads hidden states


class Attached(WireMessage, frozen=True):
    """The worker's reply to `Attach`."""


class PackedAsks(Struct, frozen=True, array_like=True):
    """A compact batch of `Ask`s. Each budget is sent once, and a request's settings with its first tokens."""

    budgets: Sequence[Budget]
    rows: Sequence[tuple[str, int, tuple[int, ...], int]]  # the id, start, tokens and index of the budget
    settings: Mapping[str, Settings]

    @classmethod
    def of(cls, asks: Sequence[Ask]) -> "PackedAsks":
        budgets = {id(ask.budget): ask.budget for ask in asks}
        indices = {key: index for index, key in enumerate(budgets)}
        return cls(
            list(budgets.values()),
            [(ask.id, ask.start, ask.tokens, indices[id(ask.budget)]) for ask in asks],
            {ask.id: (ask.prompt_length, ask.sampling) for ask in asks if not ask.start},
        )

    def valid(self) -> bool:
        return (
            all(map(valid_budget, self.budgets))
            and all(length >= 0 and valid_sampling(sampling) for length, sampling in self.settings.values())
            and all(0 <= budget < len(self.budgets) and (start or own) for _, start, own, budget in self.rows)
            and valid_tokens([token for row in self.rows for token in row[2]])
            and len({row[0] for row in self.rows}) == len(self.rows)
        )


class Propose(WireMessage, frozen=True):
    asks: PackedAsks


class Proposed(WireMessage, frozen=True):
    proposal: Proposal


class Expect(WireMessage, frozen=True):
    """Tells a proposer which trees are being verified, so that it can draft ahead. It has no reply."""

    asks: PackedAsks
    trees: Mapping[str, Tree]


class BeginResident(WireMessage, frozen=True):
    """Opens a resident batch in place of any earlier one, and asks for its first `Nodes`."""

    asks: PackedAsks
    shape: TreeShape
    guesses: int = 0  # the number of verdicts for which it will be asked to draft ahead


class Advance(WireMessage, frozen=True):
    """Gives the resident batch its verdicts as int32, if there are any, and may ask for its next `Nodes`."""

    verdicts: bytes
    drafts: bool
    verifying: bytes = b""  # With the tokens of trees here, the reply has their `Lookahead`.


class Nodes(WireMessage, frozen=True):
    """The tokens of a resident batch's trees as int32. There are none if it was refused or is closed."""

    tokens: bytes = b""
    passes: Sequence[tuple[int, float]] = ()


class Release(WireMessage, frozen=True):
    ids: Sequence[str]


# Between an ingress and a router.


class WatchStatus(WireMessage, frozen=True):
    """An ingress's first message. It asks for the router's status now, and after every change."""


class Status(WireMessage, frozen=True):
    ready: bool  # whether the router has a live target
    draining: bool  # whether the router is stopping, and takes no new requests
    max_model_len: int  # of its target
    state: ServingState = ServingState()


class Submit(WireMessage, frozen=True):
    generation: Generation


class _GenerationId(Struct, frozen=True):
    id: str


class _SubmitEnvelope(WireMessage, frozen=True, tag=Submit.__name__):
    generation: _GenerationId


class UnreadableSubmit(WireMessage, frozen=True):
    """What a router gets in place of a `Submit` of which it can read only the id. It is never sent."""

    id: str
    reason: str


class Cancel(WireMessage, frozen=True):
    id: str


RequestRefusal = tuple[str, int, str | None, str | None]  # the arguments of a `RequestError`


class Outputs(WireMessage, frozen=True):
    """A router's outputs for one ingress. An empty first output admits a request, and a refusal ends it."""

    outputs: Sequence[tuple[str, Output]] = ()
    refusals: Sequence[tuple[str, RequestRefusal]] = ()


# Between a router and a trainer, besides training samples.


class Activity(WireMessage, frozen=True):
    """Tells a trainer whether the router is serving, so that training can give way. Each change is sent."""

    busy: bool


class Received(WireMessage, frozen=True):
    """A trainer's acknowledgement of each message."""


ToProposer = Attach | Propose | Expect | BeginResident | Advance | Release
ToFollower = Step | BeginRun | LaunchRound | CommitRound | LeaveRun | EndRun
ToRank = Reset | Connect | Plan | Halt | ReadStates | ToFollower
ToWorker = ToProposer | ToRank
FromWorker = Attached | Proposed | Nodes | Ready | Availability | Drafts | RoundResult | StatesReply | Failure
ToRouter = WatchStatus | Submit | Cancel
FromRouter = Status | Outputs
ToTrainer = Activity | TrainingSample

decode_to_worker: Callable[[bytes], ToWorker] = decoder(ToWorker)
decode_from_worker: Callable[[bytes], FromWorker] = decoder(FromWorker)
decode_from_router: Callable[[bytes], FromRouter] = decoder(FromRouter)
decode_to_trainer: Callable[[bytes], ToTrainer] = decoder(ToTrainer)
decode_from_trainer: Callable[[bytes], Received] = decoder(Received)
_whole_to_router: Callable[[bytes], ToRouter] = decoder(ToRouter)
_submit_envelope: Callable[[bytes], _SubmitEnvelope] = decoder(_SubmitEnvelope)


def decode_to_router(data: bytes) -> ToRouter | UnreadableSubmit:
    """Decodes an ingress's message. One client's bad value must not close the connection that all share."""
    try:
        return _whole_to_router(data)
    except UNREADABLE as error:
        return UnreadableSubmit(_submit_envelope(data).generation.id, str(error))
