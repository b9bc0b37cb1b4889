"""What a round costs on models that cost almost nothing, as a streaming client sees it.

python -m tests.benchmarks.rounds [--baseline CHECKOUT] [--command serve]

With a baseline, that checkout's server takes turns with this one's. Only one runs at a time.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

from tests.benchmarks.streams import wave
from tests.support.models import TinyModels, random_prompts
from tests.support.server import ROOT, Server

CASES = {"depth 3": (1, 600, 3), "plain": (1, 600, 0), "32 streams, depth 3": (32, 200, 3)}
TURNS, WAVES = 2, 3


def round_milliseconds(server, streams, tokens, depth, seed):
    done = wave(server, random_prompts(streams, 100, 100, seed), tokens, depth, seed)
    assert not depth or all(0 < each.accepted < depth * each.drafts for each in done)
    return 1e3 * sum(each.last - each.first for each in done) / sum(each.rounds for each in done)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="Another checkout of Outrider.")
    parser.add_argument("--command", choices=["outrider", "serve"], default="outrider")
    parser.add_argument("--turns", type=int, default=TURNS)
    options = parser.parse_args()
    servers = {"own actor": (ROOT, {}), "colocated": (ROOT, {"colocate": True})}
    if options.baseline:
        servers["baseline"] = options.baseline.resolve(), {}
    times = {(name, case): [] for name in servers for case in CASES}
    with tempfile.TemporaryDirectory() as folder:
        tiny, shape = TinyModels(Path(folder)), {"max_position_embeddings": 4096}
        draft = {"model": tiny(noise=0.1, **shape), "num_speculative_tokens": 3}
        for name, (checkout, placement) in [*servers.items()] * options.turns:
            args = {"model": tiny(**shape), "kv_cache_tokens": 65536, "speculative_config": draft | placement}
            with Server(args, options.command, PYTHONPATH=str(checkout)).ready() as server:
                time.sleep(2)  # Ray is still starting and ending processes
                for case, load in CASES.items():
                    _, *warm = (round_milliseconds(server, *load, seed) for seed in range(1 + WAVES))
                    times[name, case] += warm
    print(f"Milliseconds a round: the median of {options.turns * WAVES} waves, and their range")
    for case, name in itertools.product(CASES, servers):
        own, theirs = times[name, case], times.get(("baseline", case))
        line = f"{case:22}{name:11}{statistics.median(own):6.2f} ({min(own):.2f} to {max(own):.2f})"
        gain = theirs and theirs is not own and statistics.median(theirs) / statistics.median(own)
        print(line + (f"  {gain:.1f}x cheaper" if gain else ""))


if __name__ == "__main__":
    main()
