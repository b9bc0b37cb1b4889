"""Learns how long a replica's rounds take, and how many tokens a second is worth."""

import math
from dataclasses import dataclass

from engine.controller.costs import Overheads, PassTimeCurve, running_mean
from engine.messages import TargetInfo

_DECAY = 0.97  # the share of a running sum that is kept at each round
_PRIOR_ROUNDS = 2  # A batch size starts as if this many plain rounds had been timed.
_MOST_STALL = 4  # A round counts as at most this many usual ones, so that one stall does not count for much.
LARGE_BATCH = 8  # In a smaller batch, the cost of each request cannot be told from noise.
_REQUEST_LEARNING_RATE, _MOST_PLAIN_SURPRISE = 0.5, 1.5
# This many plain rounds after large trees show what each request costs. Later, the curve has absorbed it.
_REQUEST_TIMING_ROUNDS = 3
_MOST_SLOWDOWN, _SLOWDOWN_LEARNING_RATE = 3.0, 0.2


@dataclass(slots=True)
class Phases:
    """Where one round's seconds went."""

    draft: float = 0.0
    verify: float = 0.0
    transport: float = 0.0
    scheduling: float = 0.0
    detokenising: float = 0.0  # This overlaps the next round, so it is not part of this round's time.


@dataclass(frozen=True, slots=True)
class MeasuredRound:
    """The measured size and time of one round. Its batch, rows and tokens leave out any prefill."""

    batch: int
    rows: int
    tokens: int
    seconds: float  # of the whole round. The next four fields are parts of it.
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
        """Whether it shows the cost of plain decoding. A round that only drops requests has no rows."""
        return 0 < self.rows == self.batch and not (self.drafting or self.prefill_rows)


class TimingEstimator:
    """Learns the cost of the target's passes, the overhead between passes, and the recent token rate."""

    def __init__(self, target: TargetInfo) -> None:
        self.pass_seconds = PassTimeCurve(target.pass_seconds, target.max_rows)
        self.overhead = 0.0  # seconds between two passes of a plan
        # What each further request adds to a pass, whatever its rows: reading its context, and on shared
        # cores streaming its tokens. The profile run has one request, and so cannot show this.
        self.request_seconds = 0.0
        self._largest_timed_batch = 0.0  # of those that have lately shown that cost
        # A round trip to the router adds these seconds between passes, when the target has to wait for it.
        self.round_trip = Overheads()
        # By the bit length of the batch size, two decayed sums: the seconds that plain decoding would have
        # taken for the recent tokens, and the seconds that they did take.
        self._recent_seconds: dict[int, tuple[float, float]] = {}
        self._last_round_drafted, self._rounds_since_large_trees = False, math.inf
        # The share by which a draft slows the next pass. It is a running mean, which noise can make negative.
        self._slowdown = 0.0

    def plain_seconds(self, batch: int) -> float:
        return self.pass_seconds(batch) + self.overhead + self.request_seconds * (batch - 1)

    def interference(self, batch: int) -> float:
        """The seconds by which a draft slows the target's next pass, as by evicting it from the caches."""
        return max(0.0, self._slowdown) * self.pass_seconds(batch)

    def speedup(self, batch: int) -> float:
        """Returns the recent speed at about this batch size, over that of plain decoding."""
        plain_equivalent, actual = self._recent_seconds.get(batch.bit_length(), (1.0, 1.0))
        return plain_equivalent / actual

    def token_rate(self, batch: int) -> float:
        """Returns the recent tokens per second at about this batch size."""
        return max(1.0, self.speedup(batch)) * batch / self.plain_seconds(batch)

    def observe(self, measured: MeasuredRound, may_speculate: bool) -> None:
        """Takes a round in which the target did no prefill, and whether any request allowed speculation."""
        self._observe_pass(measured)
        self.overhead = running_mean(self.overhead, measured.scheduling)
        if not measured.already_started:
            waited = measured.seconds - measured.model - measured.scheduling - measured.drafting
            self.round_trip.observe(measured.drafted, waited)
        if may_speculate:  # Other rounds would make time look cheap, and the next trees too large.
            self._observe_speedup(measured)

    def _observe_pass(self, measured: MeasuredRound) -> None:
        rows, follows_drafts = measured.padded_rows or measured.rows, self._last_round_drafted
        has_large_trees = measured.rows >= 2 * measured.batch
        self._rounds_since_large_trees = 0 if has_large_trees else self._rounds_since_large_trees + 1
        self._last_round_drafted = not measured.is_plain
        if measured.is_plain and measured.batch >= LARGE_BATCH:
            if self._rounds_since_large_trees == 1 and measured.seconds > self.plain_seconds(measured.batch):
                return  # It shared the cores with the streaming of the last round's many tokens.
            if self._rounds_since_large_trees <= _REQUEST_TIMING_ROUNDS:
                self._observe_requests(measured)
        # The curve is given the pass's time without the requests' own, but never less than half of it.
        seconds = max(measured.model - self.request_seconds * (measured.batch - 1), measured.model / 2)
        if measured.drafting and measured.rows == measured.batch and not follows_drafts:
            # This pass differs from the plain one before it only in that a draft ran in between.
            slowdown = min(_MOST_SLOWDOWN, seconds / self.pass_seconds(rows) - 1)
            self._slowdown += _SLOWDOWN_LEARNING_RATE * (slowdown - self._slowdown)
            return
        self.pass_seconds.observe(rows, seconds, is_first_plain_pass=measured.is_plain and follows_drafts)
        if measured.rows > measured.batch:  # The curve takes in the slowdown of such passes by itself.
            self._slowdown *= _DECAY

    def _observe_requests(self, plain: MeasuredRound) -> None:
        """The curve has just been fitted to far more rows, so what it misses now is the requests' cost."""
        rows, further_requests = plain.padded_rows or plain.rows, plain.batch - 1
        expected = self.pass_seconds(rows) + self.request_seconds * further_requests
        missed_seconds = min(plain.model, _MOST_PLAIN_SURPRISE * expected) - expected
        # A small batch's error is shared among few requests, and would be multiplied in a large batch's cost.
        self._largest_timed_batch = max(plain.batch, _DECAY * self._largest_timed_batch)
        weight = plain.batch / self._largest_timed_batch
        change = _REQUEST_LEARNING_RATE * weight**2 * missed_seconds / further_requests
        self.request_seconds = max(0.0, self.request_seconds + change)

    def _observe_speedup(self, measured: MeasuredRound) -> None:
        bucket, plain_seconds = measured.batch.bit_length(), self.plain_seconds(measured.batch)
        plain_equivalent, actual = self._recent_seconds.get(bucket, (_PRIOR_ROUNDS * plain_seconds,) * 2)
        mean_round_seconds = (1 - _DECAY) * actual
        longest = _MOST_STALL * max(plain_seconds, mean_round_seconds, measured.model)
        self._recent_seconds[bucket] = (
            _DECAY * plain_equivalent + measured.tokens / measured.batch * plain_seconds,
            _DECAY * actual + min(measured.seconds - measured.draft_prefill, longest),
        )
