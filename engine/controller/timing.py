"""Learns how long a replica's rounds take, and how many tokens a second is worth."""

from dataclasses import dataclass

from engine.controller.costs import Overheads, PassCosts, running_mean
from engine.messages import TargetInfo

_FADING = 0.97
_MOST_SLOWDOWN = 3.0


@dataclass(slots=True)
class Phases:
    """Where one round's seconds went."""

    draft: float = 0.0
    verify: float = 0.0
    transport: float = 0.0
    scheduling: float = 0.0
    detokenising: float = 0.0  # This overlaps the next round, so it is not part of this round's time.


@dataclass(frozen=True, slots=True)
class RoundTime:
    """The measured size and time of one round. Its batch, rows and tokens leave out any prefill."""

    batch: int
    rows: int
    tokens: int
    whole: float  # seconds, as are the rest
    model: float  # the target's pass
    scheduling: float  # on the target
    drafting: float = 0.0  # the calls to drafts
    draft_prefill: float = 0.0  # the part of `drafting` that was the drafts' prefill
    drafted: int = 0  # requests that had a tree
    already_started: bool = False  # whether the first rank began the round without waiting for the router
    padded_rows: int = 0  # set if the pass had more rows than those that it verified
    prefill_rows: int = 0

    @property
    def is_plain(self) -> bool:
        return self.rows == self.batch and not (self.drafting or self.prefill_rows)


class RoundTimings:
    """Learns the cost of the target's passes, the overhead between passes, and the recent token rate."""

    def __init__(self, target: TargetInfo) -> None:
        self.costs = PassCosts(target.pass_seconds, target.max_rows)
        self.overhead = 0.0  # seconds between two passes of a plan
        # A round trip to the router adds these seconds between passes, when the target has to wait for it.
        self.trip = Overheads()
        self._gains: dict[int, tuple[float, float]] = {}  # by batch size: plain and real seconds
        self._was_drafted = False
        self._slowdown = 0.0  # a running mean, which noise can take below zero

    def plain_seconds(self, batch: int) -> float:
        return self.costs(batch) + self.overhead

    def interference(self, batch: int) -> float:
        """The seconds by which a draft slows the target's next pass, as by evicting it from the caches."""
        return max(0.0, self._slowdown) * self.costs(batch)

    def speedup(self, batch: int) -> float:
        """Returns the recent speed at about this batch size, over that of plain decoding."""
        plain, real = self._gains.get(batch.bit_length(), (1.0, 1.0))
        return plain / real

    def token_rate(self, batch: int) -> float:
        """Returns the recent tokens per second at about this batch size."""
        return max(1.0, self.speedup(batch)) * batch / self.plain_seconds(batch)

    def observe(self, time: RoundTime, may_speculate: bool) -> None:
        """Takes a round in which the target did no prefill, and whether any request allowed speculation."""
        rows, was_drafted = time.padded_rows or time.rows, self._was_drafted
        self._was_drafted = not time.is_plain
        if time.drafting and time.rows == time.batch and not was_drafted:
            # This pass differs from the plain one before it only in that a draft ran in between.
            slowdown = min(_MOST_SLOWDOWN, time.model / self.costs(rows) - 1)
            self._slowdown += 0.2 * (slowdown - self._slowdown)
        else:
            # The first plain round after drafted ones shows whether they have misled the curve.
            self.costs.observe(rows, time.model, is_telling=time.is_plain and was_drafted)
            if time.rows > time.batch:  # The curve counts the interference in such passes.
                self._slowdown *= _FADING
        self.overhead = running_mean(self.overhead, time.scheduling)
        if not time.already_started:
            self.trip.observe(time.drafted, time.whole - time.model - time.scheduling - time.drafting)
        if not may_speculate:  # Such rounds would make time look cheap, and the next trees too large.
            return
        plain = self.plain_seconds(time.batch)
        earned, spent = self._gains.get(time.batch.bit_length(), (2 * plain, 2 * plain))
        # One hiccup must not count for much, so a round is held to a few times the usual one.
        seconds = min(time.whole - time.draft_prefill, 4 * max(plain, (1 - _FADING) * spent, time.model))
        earned = _FADING * earned + time.tokens / time.batch * plain
        self._gains[time.batch.bit_length()] = (earned, _FADING * spent + seconds)
