"""The snapshot of active proposers and trainers that the Draft deployment sends to the routers."""

from dataclasses import dataclass

from deployments.placement import ActorInfo
from deployments.resolved import DraftEntry
from engine.messages import ProposerInfo
from proposers.options import ProposerOptions


@dataclass(frozen=True, slots=True)
class WorkerEndpoint:
    """A draft worker, or the target's first rank if that rank holds a colocated draft."""

    member: ActorInfo
    info: ProposerInfo


@dataclass(frozen=True, slots=True)
class TrainerEndpoint:
    proposer: str
    member: ActorInfo
    reads_states: bool


ProposerWorkers = tuple[tuple[ProposerOptions, tuple[WorkerEndpoint, ...]], ...]


@dataclass(frozen=True, slots=True)
class ProposerEndpoints:
    """The active proposers, each with its live workers."""

    version: str
    proposers: ProposerWorkers
    colocated: tuple[DraftEntry, ...]  # the drafts that each router loads into its own target
    trainers: tuple[TrainerEndpoint, ...]
    change: int  # how many times the proposers have been changed
    error: str | None  # why the latest change was rejected
