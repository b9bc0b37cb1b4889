"""Long runs under load, with the 135M model. `make soak` starts them."""

import asyncio
import itertools
import random
import time
from collections import Counter

import httpx
import pytest

from tests.support.models import SMOL, cycle, downloaded
from tests.support.server import Server, wait_for

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]

SUBJECTS = ["The sea", "A good teacher", "def add(a, b):", "In 1900", "My cat"]
PROMPTS = [f"{cycle(count)}\n{subject}" for count in (0, 1, 3, 12) for subject in SUBJECTS]
FIELDS = {"max_tokens": 12, "ignore_eos": True, "temperature": 0}
SOAK_SECONDS, WARM_UP_SECONDS = 600, 120


@pytest.fixture(scope="module")
def server():
    downloaded(SMOL)
    proposers = [
        {"model": SMOL, "num_speculative_tokens": 2},
        {"method": "suffix", "max_cached_tokens": 4096},
    ]
    with Server(
        {"model": SMOL, "max_waiting_requests": 160, "speculative_config": proposers}
    ).ready() as server:
        yield server


@pytest.fixture(scope="module")
def answers(server):
    return {prompt: server.plain(prompt, **FIELDS) for prompt in PROMPTS}


def run_clients(server, count, client):
    async def main():
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(
            base_url=server.url, timeout=300, limits=limits, trust_env=False
        ) as http:
            await asyncio.gather(*(client(http) for _ in range(count)))

    asyncio.run(main())


def test_a_thousand_requests_get_the_right_answer_or_429(server, answers):
    queue, statuses = itertools.islice(itertools.cycle(PROMPTS), 1000), Counter()

    async def client(http):
        for prompt in queue:
            response = await http.post("/v1/completions", json={"prompt": prompt} | FIELDS)
            statuses[response.status_code] += 1
            if response.status_code == 429:
                await asyncio.sleep(int(response.headers["Retry-After"]))
            else:
                assert response.json()["choices"][0]["text"] == answers[prompt]

    run_clients(server, 256, client)
    print(f"\nstatuses: {dict(statuses)}")
    assert statuses[200] + statuses[429] == 1000
    assert statuses[200] >= 224
    assert server.stats()["speculation"]["num_accepted_tokens"] > 0


def test_memory_is_flat_while_a_tenth_of_the_clients_leave(server, answers):
    def memory():
        return sum(process.memory_full_info().pss for process in server.family())

    began, generator, outcomes, warm = time.monotonic(), random.Random(0), Counter(), []

    async def client(http):
        while (elapsed := time.monotonic() - began) < SOAK_SECONDS:
            if elapsed > WARM_UP_SECONDS and not warm:
                warm.append(memory())
            prompt, unique = generator.choice(PROMPTS), str(generator.random())
            body = {"prompt": prompt, "cache_salt": unique, "speculation": {"tag": unique}} | FIELDS
            if generator.random() < 0.1:
                leaving = body | {"max_tokens": 2000, "stream": generator.random() < 0.5}
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(http.post("/v1/completions", json=leaving), 2 * generator.random())
                outcomes["left"] += 1
            else:
                assert (await http.post("/v1/completions", json=body)).json()["choices"][0][
                    "text"
                ] == answers[prompt]
                outcomes["answered"] += 1

    run_clients(server, 16, client)
    end = memory()
    print(f"\n{dict(outcomes)}; PSS {warm[0] >> 20} MiB after warm-up, {end >> 20} MiB at the end")
    assert end < 1.05 * warm[0]
    wait_for(lambda: server.stats()["kv_cache"]["held_blocks"] == 0, 5)
    assert [actor["held_blocks"] for actor in server.stats()["actors"] if actor["role"] == "draft"] == [0]
