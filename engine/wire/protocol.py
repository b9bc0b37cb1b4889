"""Everything that is said on the wire besides a step and its result."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from engine.lessons import Lesson
from engine.messages import Ask, Budget, Message, Proposal, Sampling, States, Step, StepResult, TargetInfo
from engine.rounds.request import Generation, Output
from engine.soundness import sound_budget, sound_sampling, sound_tokens
from engine.tree import Tree
from engine.wire.codec import UNREADABLE, Reader
from engine.wire.sockets import Address


class Failure(Message, frozen=True):
    """In place of a worker's answer."""

    reason: str


# Between a router and its first rank, which passes `Reset` and each step on to the others.


class Reset(Message, frozen=True):
    """Makes the sender the target's only router."""


class Ready(Message, frozen=True):
    info: TargetInfo


class Halt(Message, frozen=True):
    pass


# Between a head and the first rank.


class ReadStates(Message, frozen=True):
    positions: Mapping[str, range]
    taps: Sequence[int]


class Rows(Message, frozen=True):
    states: States


# Between a router and a proposer.

Settings = tuple[int, Sampling]  # the length of a request's prompt, and how it is sampled


class Attach(Message, frozen=True):
    """A router's first message."""

    proposer: str  # its key among those that the worker holds
    states: Address | None = None  # the rank at which a head finds this router's requests


class Attached(Message, frozen=True):
    pass


class Asks(Struct, frozen=True, array_like=True):
    """Each budget is sent once, and a request's settings only with its first tokens."""

    budgets: Sequence[Budget]
    rows: Sequence[tuple[str, int, tuple[int, ...], int]]  # the id, start, tokens and index of the budget
    settings: Mapping[str, Settings]

    @classmethod
    def of(cls, asks: Sequence[Ask]) -> "Asks":
        budgets = {id(ask.budget): ask.budget for ask in asks}
        indices = {key: index for index, key in enumerate(budgets)}
        return cls(
            list(budgets.values()),
            [(ask.id, ask.start, ask.tokens, indices[id(ask.budget)]) for ask in asks],
            {ask.id: (ask.prompt_length, ask.sampling) for ask in asks if not ask.start},
        )

    def sound(self) -> bool:
        return (
            all(map(sound_budget, self.budgets))
            and all(length >= 0 and sound_sampling(sampling) for length, sampling in self.settings.values())
            and all(0 <= budget < len(self.budgets) and (start or own) for _, start, own, budget in self.rows)
            and sound_tokens([token for row in self.rows for token in row[2]])
            and len({row[0] for row in self.rows}) == len(self.rows)
        )


class Propose(Message, frozen=True):
    asks: Asks


class Proposed(Message, frozen=True):
    proposal: Proposal


class Expect(Message, frozen=True):
    asks: Asks
    trees: Mapping[str, Tree]


class Release(Message, frozen=True):
    ids: Sequence[str]


# Between an ingress and a router.


class Greet(Message, frozen=True):
    """Asks for a `Status` now, and whenever that changes."""


class Status(Message, frozen=True):
    ready: bool  # whether it has a target
    draining: bool  # whether it wants no new request
    max_model_len: int  # of its target


class Submit(Message, frozen=True):
    generation: Generation


class _GenerationId(Struct, frozen=True):
    id: str


class _SubmitEnvelope(Message, frozen=True, tag=Submit.__name__):
    generation: _GenerationId


class UnreadableSubmit(Message, frozen=True):
    """What a router gets in place of a `Submit` of which it can read only the id. It is never sent."""

    id: str
    reason: str


class Cancel(Message, frozen=True):
    id: str


class Refusal(Struct, frozen=True, array_like=True):
    message: str
    status: int
    param: str | None
    code: str | None


class Outputs(Message, frozen=True):
    """A request's first output is empty, and says that it is admitted. A refusal is its last word."""

    outputs: Sequence[tuple[str, Output]] = ()
    refusals: Sequence[tuple[str, Refusal]] = ()


# Between a router and a trainer, besides lessons.


class Activity(Message, frozen=True):
    """A router's first message, which it sends again whenever this changes."""

    busy: bool  # whether it has a request


class Received(Message, frozen=True):
    """A trainer's answer to each message."""


ToProposer = Attach | Propose | Expect | Release
ToWorker = ToProposer | Reset | Step | Halt | ReadStates
FromWorker = Attached | Proposed | Ready | StepResult | Rows | Failure
ToRouter = Greet | Submit | Cancel
FromRouter = Status | Outputs
ToTrainer = Activity | Lesson

to_worker = Reader[ToWorker](ToWorker)
from_worker = Reader[FromWorker](FromWorker)
from_router = Reader[FromRouter](FromRouter)
to_trainer = Reader[ToTrainer](ToTrainer)
from_trainer = Reader[Received](Received)
_whole_to_router = Reader[ToRouter](ToRouter)
_submit_envelope = Reader[_SubmitEnvelope](_SubmitEnvelope)


def to_router(data: bytes) -> ToRouter | UnreadableSubmit:
    """One ingress speaks for many clients, so a wrong value in a request must not end its connection."""
    try:
        return _whole_to_router(data)
    except UNREADABLE as error:
        return UnreadableSubmit(_submit_envelope(data).generation.id, str(error))
