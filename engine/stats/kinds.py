"""Classifies traffic by all that may affect speculation at once, so the doctor can tell causes apart."""

from typing import NamedTuple

# Past these numbers of kinds, a new kind loses its tag, then all but proposer and depth, then every field.
_LIMITS = (256, 384, 448)


class TrafficKind(NamedTuple):
    """One combination of the breakdowns' values. A field is empty where it is not known."""

    proposer: str = ""  # the main proposer, which is a model if any model serves the request
    depth: str = ""  # the requested depth, or "auto"
    temperature: str = ""
    context_length: str = ""
    prompt: str = ""
    tag: str = ""
    adapter: str = ""  # the name of a LoRA adapter


class KindLimit:
    """Bounds the number of traffic kinds, since clients choose the tags and depths."""

    def __init__(self) -> None:
        self._known: set[TrafficKind] = set()

    def admit(self, kind: TrafficKind) -> TrafficKind:
        """Returns the kind to count under. It never changes for a kind, so totals can be subtracted."""
        coarser = (kind, kind._replace(tag=""), TrafficKind(kind.proposer, kind.depth))
        for each, limit in zip(coarser, _LIMITS, strict=True):
            if each in self._known or len(self._known) < limit:
                self._known.add(each)
                return each
        return TrafficKind()
