"""Everything that needs a real GPU, within ten minutes and without Ray, vLLM, a network or model files.

python -m tests.benchmarks.gpu [--tiny] [--only STAGE ...] [-k EXPRESSION]

The overview comes first: a token's time, the bits, each kernel's share of a pass, prefill and a large batch
against torch, long contexts and sampling. Then it runs real rounds, times a hybrid, a mixture, FP8 and more
passes against the memory's bandwidth, runs the CUDA tests, and times quantised passes. The weights are
random, and mostly shaped like Llama-3.1-8B and Llama-3.2-1B. A stage that fails or overruns stops no other.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.gpu.packages import missing

CHECKOUT = Path(__file__).parents[3]
# Each stage's weight in the time that is left when it starts.
STAGES = {"overview": 8, "rounds": 5, "published": 2, "passes": 2, "tests": 7, "quantised": 3}
GRACE_SECONDS = 5  # in which an interrupted pytest reports the failures that it has seen


def parse():
    parser = argparse.ArgumentParser(
        "python -m tests.benchmarks.gpu", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tiny", action="store_true", help="Tiny shapes, on the CPU if there is no GPU.")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, help="Just these stages.")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="Just these tests, as for pytest.")
    parser.add_argument("--seconds", type=float, default=570, help="The limit for all stages together (570).")
    return parser.parse_args()


def run(arguments, seconds):
    """Returns what went wrong, if anything. A process of its own contains a CUDA fault or a hang."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        process = subprocess.Popen(
            [sys.executable, "-u", "-X", "faulthandler", "-m", "tests.benchmarks.gpu.stage", *arguments],
            cwd=CHECKOUT,
            env=os.environ | {"TMPDIR": folder, "HF_HUB_OFFLINE": "1"},
            start_new_session=True,
        )
        try:
            status = process.wait(max(0, seconds - GRACE_SECONDS))
            return f"exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(min(seconds, GRACE_SECONDS))
            return "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main():
    options = parse()
    deadline = time.monotonic() + options.seconds
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the stage is ended too
    stages = [stage for stage in STAGES if stage in options.only]
    if lacking := missing(stages):
        print(f"Missing packages: {' '.join(lacking)}. Stages that need them are left out.", flush=True)
    if not (options.tiny or "torch" in lacking):
        import torch

        if not torch.cuda.is_available():
            sys.exit(f"torch {torch.__version__} finds no GPU. With --tiny this runs on the CPU.")
    summary, failed = [], False
    for index, stage in enumerate(stages):
        began, share = time.monotonic(), STAGES[stage] / sum(STAGES[later] for later in stages[index:])
        if lacking := missing([stage]):
            problem = f"needs {' '.join(lacking)}"
        else:
            print(f"\n== {stage} ==", flush=True)
            problem = run([stage, "tiny" if options.tiny else "full", options.k], share * (deadline - began))
        outcome = f"FAILED ({problem})" if problem else "ok"
        summary.append(f"{stage}: {outcome} after {time.monotonic() - began:.0f} s")
        failed |= bool(problem)
    print("\n== summary ==", *summary, sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
