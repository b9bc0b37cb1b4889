"""What the worst requests that the limits allow do to another client's stream, and to the server's memory.

python -m tests.benchmarks.worst_bodies [URL] [--only NAME ...]

Without a URL it starts a server of tiny models. Memory is shown only for a server on this machine.
"""

import argparse
import contextlib
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.support.server import Client, Server, wait_for
from tests.support.worst_bodies import CHAT, COMPLETE, HELLO, Worst, ids, worst_bodies

CONTEXT = 1 << 17
SETTLING_SECONDS, ASKING_SECONDS = 10, 0.2
ABANDONED = "n 1024, max_tokens 2000"
LONG_ANSWERS = {"n": 1024, "ignore_eos": True}


class Remote(Client):
    def __init__(self, url):
        self.http = httpx.Client(base_url=url, timeout=600, trust_env=False)


class Bystander:
    """Streams one long answer after another, and beside them keeps asking for a single token."""

    def __init__(self, server):
        self._server, self.leaving = server, threading.Event()
        self._gaps, self._waits = [], []  # when each began and ended

    def listen(self):
        while not self.leaving.is_set():
            last = None
            for _ in self._server.stream("Once", max_tokens=2000, ignore_eos=True, return_token_ids=True):
                now = time.perf_counter()
                self._gaps.append((last or now, now))
                last = now
                if self.leaving.is_set():
                    return

    def ask(self):
        while not self.leaving.wait(ASKING_SECONDS):
            began = time.perf_counter()
            list(self._server.stream("Twice", max_tokens=1, return_token_ids=True))
            self._waits.append((began, time.perf_counter()))

    def longest(self, since):
        """The longest gap inside a stream, and the longest wait for a first chunk."""
        until, kinds = time.perf_counter(), (self._gaps, self._waits)
        wait_for(lambda: all(spans and spans[-1][1] > until for spans in kinds))
        longest = (max(end - max(since, start) for start, end in list(spans)) for spans in kinds)
        return "".join(f"{seconds:12.2f} s" for seconds in longest)


class Memory:
    def __init__(self, server):
        routers, self._roles = server.pids("router"), {}
        if server.http.base_url.host in ("127.0.0.1", "localhost", "::1"):
            # The ingress is no actor of /stats, but Ray starts it as it starts the router.
            router = [psutil.Process(pid) for pid in routers if psutil.pid_exists(pid)]
            siblings = router[0].parent().children() if router else []
            self._roles = {
                "ingress": [each for each in siblings if ":Ingress" in title(each)],
                "router": router,
            }
        self.before, self.leaving = self.now(), threading.Event()
        self.peak = dict(self.before)

    def now(self):
        return {role: sum(map(own_bytes, own)) >> 20 for role, own in self._roles.items()}

    def watch(self):
        while not self.leaving.wait(0.05):
            self.peak = {role: max(size, self.peak[role]) for role, size in self.now().items()}


def own_bytes(process):
    """Without libraries and Ray's object store, whose pages count for every process that has read them."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def title(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def long_work(context):
    scored = LONG_ANSWERS | {"max_tokens": 64}
    prompt = min(128_000, context - 8)
    return {
        "n 1024, logprobs 20": Worst(COMPLETE, lambda: scored | {"prompt": "a", "logprobs": 20}),
        "the same as a chat": Worst(
            CHAT, lambda: scored | {"messages": HELLO, "logprobs": True, "top_logprobs": 20}
        ),
        "the most scores of a prompt": Worst(
            COMPLETE, lambda: {"prompt": ids(min(prompt, 49_000)), "echo": True, "logprobs": 20}
        ),
        **{
            f"{prompt:,} tokens, {method}": Worst(
                COMPLETE,
                lambda method=method: {
                    "prompt": ids(prompt),
                    "max_tokens": 8,
                    "speculation": {"method": method},
                },
            )
            for method in ("suffix", "ngram")
        },
    }


def status_of(server, route, content):
    with server.http.stream("POST", route, content=content) as response:
        for _ in response.iter_raw():
            pass
    return response.status_code


def short_request_seconds(server):
    began = time.perf_counter()
    server.ask("Hello", max_tokens=16, ignore_eos=True)
    return time.perf_counter() - began


def chosen(name, only):
    return not only or any(part in name for part in only)


def send_each(server, bystander, pool, only):
    context = server.http.get("/v1/models").json()["data"][0]["max_model_len"]
    print(f"{'':32}{'status':>8}{'took':>9}{'longest gap':>14}{'first chunk':>14}")
    for name, worst in (worst_bodies(context) | long_work(context)).items():
        if not chosen(name, only):
            continue
        content, began = worst.content(), time.perf_counter()
        sent = [pool.submit(status_of, server, worst.route, content) for _ in range(worst.at_once)]
        statuses = ",".join(sorted({str(each.result()) for each in sent}))
        took = time.perf_counter() - began
        print(f"{name:32}{statuses:>8}{took:7.1f} s{bystander.longest(began)}", flush=True)
    if not chosen(ABANDONED, only):
        return
    alone, began = short_request_seconds(server), time.perf_counter()
    with server.abandoned([LONG_ANSWERS | {"prompt": "a", "max_tokens": min(2000, context - 8)}]):
        time.sleep(1)
        behind = short_request_seconds(server)
    print(f"{ABANDONED:49}{bystander.longest(began)}")
    print(f"A short request takes {behind:.2f} s behind that one, and {alone:.2f} s without it.")


def measure(server, only):
    server.ask(HELLO, max_tokens=1, guided_choice=["a"])  # what first requests load is not counted
    bystander, memory = Bystander(server), Memory(server)
    with ThreadPoolExecutor(80) as pool:
        watchers = [pool.submit(each) for each in (bystander.listen, bystander.ask, memory.watch)]
        try:
            send_each(server, bystander, pool, only)
        finally:
            bystander.leaving.set()
            memory.leaving.set()
            for each in watchers:
                each.result()
    time.sleep(SETTLING_SECONDS)
    for role, after in memory.now().items():
        print(f"{role}: {memory.before[role]} MiB before, {memory.peak[role]} at the peak, {after} after")


def main():
    names = [*worst_bodies(CONTEXT), *long_work(CONTEXT), ABANDONED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="parts of requests' names")
    options = parser.parse_args()
    if unknown := [part for part in options.only if not any(part in name for name in names)]:
        parser.error(f"no request's name holds {unknown[0]!r}")
    if options.url:
        return measure(Remote(options.url), options.only)
    from tests.support.models import TinyModels

    with tempfile.TemporaryDirectory() as folder:
        # Its window is short, so a long prompt costs the target little, and what is left is the server's.
        model = TinyModels(Path(folder))("mistral", max_position_embeddings=CONTEXT)
        proposers = [{"method": "suffix"}, {"method": "ngram"}]
        args = {"model": model, "kv_cache_tokens": 3 * CONTEXT, "speculative_config": proposers}
        with Server(args).ready() as server:
            time.sleep(5)  # Ray is still starting and ending processes
            measure(server, options.only)


if __name__ == "__main__":
    main()
