"""Reads the speculation counts of one period from /stats, and slices them by kind of request."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from engine.stats.counts import Acceptance, ratio
from engine.stats.kinds import TrafficKind

Json = Mapping[str, Any]
_UNTIMED_SECONDS = 1e-9  # Added per round, so that untimed traffic is weighted by its number of rounds.


class TrafficSlice:
    """Acceptance counts for some kinds of request. A guess is a round's first draft token."""

    def __init__(self, kinds: Mapping[TrafficKind, Acceptance]) -> None:
        self.kinds = {kind: part for kind, part in kinds.items() if part.rounds > 0}
        parts = self.kinds.values()
        self.rounds = sum(part.rounds for part in parts)
        self.guesses = sum(part.guesses for part in parts)
        self.right = sum(part.right_guesses for part in parts)
        self.seconds = sum(part.seconds for part in parts) + _UNTIMED_SECONDS * self.rounds

    @classmethod
    def of(cls, view: Json, earlier: Json | None = None) -> "TrafficSlice":
        kinds = defaultdict[TrafficKind, Acceptance](Acceptance)
        for source, sign in ((view, 1), (earlier or {}, -1)):
            for row in source.get("kinds", ()):
                kind = TrafficKind(*(row.get(name, "") for name in TrafficKind._fields))
                kinds[kind].add(acceptance_of(row), sign)
        return cls(kinds)

    @classmethod
    def join(cls, samples: Iterable["TrafficSlice"]) -> "TrafficSlice":
        return cls({kind: part for sample in samples for kind, part in sample.kinds.items()})

    @cached_property
    def total(self) -> Acceptance:
        total = Acceptance()
        for part in self.kinds.values():
            total.add(part)
        return total

    @property
    def rate(self) -> float:
        return self.right / max(1, self.guesses)

    @property
    def batch(self) -> float:
        """The mean size of the batches that these requests were in."""
        return max(1.0, self.total.batch_sizes / max(1, self.rounds))

    @property
    def speedup(self) -> float | None:
        """The measured speedup over plain decoding, including the rounds that had no draft."""
        return ratio(self.total.plain_seconds, self.total.seconds) if self.total.seconds > 1e-9 else None

    def without(self, other: "TrafficSlice") -> "TrafficSlice":
        return TrafficSlice({kind: part for kind, part in self.kinds.items() if kind not in other.kinds})

    def by(self, name: str) -> dict[str, "TrafficSlice"]:
        """Groups the traffic by one field of its kinds, such as `depth`, leaving out unknown values."""
        groups = defaultdict[str, dict[TrafficKind, Acceptance]](dict)
        for kind, part in self.kinds.items():
            groups[getattr(kind, name)][kind] = part
        return {value: TrafficSlice(kinds) for value, kinds in groups.items() if value}


def acceptance_of(row: Json) -> Acceptance:
    """Rebuilds the counters from a row of `/stats`."""
    return Acceptance(
        rounds=row["num_rounds"],
        tokens=row["num_emitted_tokens"],
        drafts=row["num_drafts"],
        draft_tokens=row["num_draft_tokens"],
        guesses=row["guesses"],
        right_guesses=row["right_guesses"],
        seconds=row["speculative_seconds"],
        plain_seconds=row["plain_equivalent_seconds"],
        draft_prefill_seconds=row.get("draft_prefill_seconds", 0.0),
        proposed=_lengths(row["num_drafts"], row["num_drafts_per_pos"]),
        accepted=_lengths(row["num_drafts"], row["num_accepted_tokens_per_pos"]),
        batch_sizes=row.get("num_seats", 0),
    )


def _lengths(drafts: int, at_least: Sequence[int]) -> Counter[int]:
    return Counter({n: these - longer for n, (these, longer) in enumerate(pairwise([drafts, *at_least, 0]))})
