"""What a trainer reports after a while, with every outcome of a trial."""

from engine.samples import LearningStatus, LearningTrial

_TRIALS = [
    (20, 2.24, 2.30, 0.09, "declined"),
    (40, 2.22, 2.64, 0.08, "promoted"),
    (60, 2.61, 2.25, 0.07, "confirmed"),
    (80, 2.63, 2.85, 0.06, "promoted"),
    (100, 2.45, 2.66, 0.06, "rolled_back"),
    (120, 2.65, 2.95, 0.07, "deferred"),
    (160, 2.62, 3.25, 0.05, "promoted"),
]
CURVE = tuple(LearningTrial(1.7e9 + 60 * trained, trained, 16, *rest) for trained, *rest in _TRIALS)
LEARNED = LearningStatus("training", 4, 3, 1, 200, 40, CURVE, None, 2, 48, 160, 170.0)
