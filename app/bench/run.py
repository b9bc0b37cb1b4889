"""Runs the benchmark. The arms take turns on the same prompts, so machine noise affects all alike."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

import httpx

from app.bench.client import Arm, connect, measure
from app.bench.report import PLAIN, SPECULATIVE, BenchReport, TimedBatch
from app.files.prompt import Prompt
from app.server_client import RemoteError

_WARM_UP = Prompt("warm-up", "Count from one to twenty.")
_WAVES = 2  # With concurrent clients, each sends this many requests before the next arm's turn.


async def find_arms(
    url: str | None, peers: Sequence[str], variants: Sequence[str], model: str | None, api_key: str | None
) -> list[Arm]:
    arms = []
    if url and (server := await connect("server", url, model, api_key)).owner != "outrider":
        arms.append(server)
    elif url:
        arms += [_variant(server, name) for name in dict.fromkeys(variants)]
    for peer in peers:
        name, _, address = peer.partition("=") if "=" in peer.partition("://")[0] else (peer, "", peer)
        arms.append(await connect(name, address, None if url else model, None))
    return arms


def _variant(server: Arm, name: str) -> Arm:
    if name == SPECULATIVE:
        return replace(server, name=name)
    if name == PLAIN:
        return replace(server, name=name, fields={"num_speculative_tokens": 0})
    if name == "auto":
        return replace(server, name=name, fields={"num_speculative_tokens": name})
    if name.isdecimal():
        return replace(server, name=f"depth {name}", fields={"num_speculative_tokens": int(name)})
    return replace(server, name=name, fields={"method": name})


async def run(
    arms: list[Arm], prompts: Sequence[Prompt], report: BenchReport, advance: Callable[[], None]
) -> None:
    settings = report.settings

    async def client(http: httpx.AsyncClient, arm: Arm, queue: Iterator[Prompt], turn: TimedBatch) -> None:
        for prompt in queue:
            try:
                report.samples.append(sample := await measure(http, arm, prompt, settings))
                turn.tokens += sample.tokens
            except RemoteError as error:
                report.failures.append(f"{prompt.origin}: {error}" if prompt.origin else str(error))
            advance()

    async with AsyncExitStack() as stack:
        # Each client has its own pool. A shared pool takes so long to search its connections that it holds
        # back every arm but the first, which finds it empty.
        tls = httpx.create_ssl_context()
        pools = [
            await stack.enter_async_context(httpx.AsyncClient(timeout=1800, verify=tls))
            for _ in range(min(settings.concurrency, len(prompts)))
        ]
        warm_up = replace(_WARM_UP, completion=prompts[0].completion)
        for arm in arms:
            await measure(pools[0], arm, warm_up, settings.model_copy(update={"max_tokens": 16}))
        size = 1 if settings.concurrency == 1 else settings.concurrency * _WAVES
        for number, start in enumerate(range(0, len(prompts), size)):
            for arm in arms[number % len(arms) :] + arms[: number % len(arms)]:
                queue, turn = iter(prompts[start : start + size]), TimedBatch(arm=arm.name)
                began = time.perf_counter()
                await asyncio.gather(*(client(http, arm, queue, turn) for http in pools))
                turn.seconds = time.perf_counter() - began
                report.turns.append(turn)
