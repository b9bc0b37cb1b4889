"""The snapshot of active proposers and trainers that the Draft deployment sends to the routers."""

from dataclasses import dataclass

from deployments.blueprint import Described
from deployments.placement import Member
from engine.messages import ProposerInfo
from proposers.options import ProposerOptions


@dataclass(frozen=True, slots=True)
class Worker:
    """A draft worker, or the target's first rank if that rank holds a colocated head."""

    member: Member
    info: ProposerInfo


@dataclass(frozen=True, slots=True)
class Trainer:
    proposer: str
    member: Member
    reads_states: bool


Proposers = tuple[tuple[ProposerOptions, tuple[Worker, ...]], ...]


@dataclass(frozen=True, slots=True)
class Roster:
    """The active proposers, each with its live workers."""

    version: str
    proposers: Proposers
    colocated: tuple[Described, ...]  # heads that each router loads into its own target
    trainers: tuple[Trainer, ...]
    change: int  # how many times the proposers have been changed
    error: str | None  # why the latest change was rejected
