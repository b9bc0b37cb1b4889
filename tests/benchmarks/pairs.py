"""The throughput of speculation over that of plain decoding, prefill included, with its standard error.

outrider bench --url URL --prompts FILE --concurrency 8 --json > report.json
python -m tests.benchmarks.pairs report.json ...

The two arms of `bench` take turns on the same prompts, and each pair of turns counts as one observation.
"""

import math
import sys
from pathlib import Path

from app.bench.report import PLAIN, SPECULATIVE, BenchReport


def speedup_of(plain, drafted):
    """Takes two arms' seconds in each pair of turns. Returns the second's speedup and its standard error."""
    speedup, count = sum(plain) / sum(drafted), len(plain)
    squares = sum((one - speedup * other) ** 2 for one, other in zip(plain, drafted, strict=True))
    return speedup, math.sqrt(squares * count / (count - 1)) / sum(drafted)


def ratio(report):
    plain, drafted = (
        [turn.seconds for turn in report.turns if turn.arm == arm] for arm in (PLAIN, SPECULATIVE)
    )
    return *speedup_of(plain, drafted), len(plain)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        report = BenchReport.model_validate_json(Path(name).read_text())
        print("{}: {:.3f}x ± {:.3f} over {} pairs".format(name, *ratio(report)))
