"""Predicts what a change would gain on the traffic of one proposer."""

from collections.abc import Callable
from dataclasses import dataclass

from app.doctor.costs import MeasuredCosts
from app.doctor.diagnosis import Finding
from app.doctor.forecast import Forecast
from app.doctor.traffic_slice import Json, TrafficSlice
from engine.controller.cost_model import DEEPEST

USUAL_RATE = 0.7  # The typical hit rate of a draft model that suits its target and its text.
FEWEST_GUESSES = 20  # A hit rate over fewer first draft tokens is too noisy to use.
LEAST_GAIN = 1.02  # A smaller predicted gain is not reported.
_FEWEST_ROUNDS = 50

Gain = Callable[[str, TrafficSlice], float]  # Maps a depth setting and its traffic to a speedup.


@dataclass(frozen=True, slots=True)
class ProposerTraffic:
    """One proposer's traffic in the period, with the cost model of its rounds."""

    sample: TrafficSlice
    costs: MeasuredCosts
    known_rate: float  # The hit rate since the server started, used if the period has too few guesses.
    whole: TrafficSlice  # every proposer's traffic
    learns: bool

    @property
    def proposer(self) -> Json:
        return self.costs.proposer

    @property
    def name(self) -> str:
        return str(self.proposer["name"])

    @property
    def enough(self) -> bool:
        return self.sample.guesses >= FEWEST_GUESSES or self.sample.rounds >= _FEWEST_ROUNDS

    def rate(self, part: TrafficSlice) -> float:
        return part.rate if part.guesses >= FEWEST_GUESSES else self.known_rate

    def speed(self, setting: str, rate: float, batch: float) -> float:
        """The speedup if each draft token is accepted at `rate`. `setting` is a fixed depth or `auto`."""
        deepest = DEEPEST if setting == "auto" else int(setting)
        return Forecast.at_rate(self.costs, rate, batch, deepest).speedup(setting)

    def speedup(self, part: TrafficSlice) -> float:
        """The measured speedup of `part`, or the cost model's prediction if it was not timed."""
        rate = self.rate(part)
        return part.speedup or part.seconds / self.seconds_after(
            part, lambda setting, own: self.speed(setting, rate, own.batch)
        )

    def seconds_after(self, part: TrafficSlice, gain: Gain) -> float:
        return sum(own.seconds / gain(setting, own) for setting, own in part.by("depth").items())

    def better_guesses(self, before: float, after: float) -> Gain:
        speed = self.speed
        return lambda setting, own: speed(setting, after, own.batch) / speed(setting, before, own.batch)

    def with_predicted_gain(
        self, finding: Finding, part: TrafficSlice, gain: Gain, condition: str = ""
    ) -> Finding:
        """Adds the predicted gain on `part` to the finding, unless the gain is negligible."""
        times = part.seconds / self.seconds_after(part, gain)
        return (
            finding.with_gain(times, part.seconds / self.whole.seconds, condition)
            if times >= LEAST_GAIN
            else finding
        )
