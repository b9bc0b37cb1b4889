"""The statistics' share of a server's CPU time: python -m tests.benchmarks.statistics_cost URL

Run it on the server's machine. It counts all of the metrics actor's time, Ray's own work in that
process included, and the time that the router has measured for its counting and reporting.
"""

import contextlib
import itertools
import sys
import time

import httpx
import psutil

from app.bench.prompts import BUILT_IN
from tests.support.server import Client

SECONDS, SCRAPE_SECONDS = 60, 15


def cpu_seconds(processes):
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def main(url):
    server = Client()
    server.http = httpx.Client(base_url=url, timeout=600, trust_env=False)
    metrics = psutil.Process(server.pids("metrics")[0])
    driver = next(process for process in metrics.parents() if process.name() == "raylet").parent()
    everything = [driver, *driver.children(recursive=True)]

    def spent():
        return cpu_seconds(everything), cpu_seconds([metrics]), server.stats()["time"]["statistics_seconds"]

    before, began, scrapes = spent(), time.monotonic(), 0
    for prompt in itertools.cycle(BUILT_IN):
        server.ask(
            [{"role": "user", "content": prompt.text}], max_tokens=48, speculation={"tag": prompt.category}
        )
        if time.monotonic() - began > SECONDS:
            break
        if time.monotonic() - began > scrapes * SCRAPE_SECONDS:
            scrapes += server.http.get("/metrics").is_success
    whole, actor, router = (after - was for after, was in zip(spent(), before, strict=True))
    print(
        f"{whole:.1f} s of CPU: {actor / whole:.2%} in the metrics actor, {router / whole:.2%} in the router"
    )


if __name__ == "__main__":
    main(sys.argv[1])
