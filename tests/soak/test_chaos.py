"""Ten minutes in which an actor is killed every half minute."""

import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import SMOL, cycle, downloaded
from tests.support.server import Server, joined, wait_for

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]

SECONDS, BETWEEN_KILLS = 600, 30
PROMPTS = ["The sea", "def add(a, b):", "In 1900", f"{cycle(12)}\nMy cat"]
REQUESTS = [(prompt, seed) for prompt in PROMPTS for seed in range(2)]


def fields(seed):
    return {"max_tokens": 48, "ignore_eos": True, "temperature": 0.9, "seed": seed}


def test_no_request_is_lost_or_changed():
    downloaded(SMOL)
    proposers = [{"model": SMOL, "num_speculative_tokens": 3}, {"method": "suffix"}]
    with Server({"model": SMOL, "speculative_config": proposers}).ready() as server:
        expected = {(prompt, seed): server.plain(prompt, **fields(seed)) for prompt, seed in REQUESTS}
        began, killed, chooser = time.monotonic(), Counter(), random.Random(0)

        def client(number):
            generator, answered = random.Random(number), 0
            while time.monotonic() < began + SECONDS:
                prompt, seed = generator.choice(REQUESTS)
                text = (
                    joined(server.stream(prompt, **fields(seed)))
                    if number % 2
                    else server.text(prompt, **fields(seed))
                )
                assert text == expected[prompt, seed]
                answered += 1
            return answered

        with ThreadPoolExecutor(4) as pool:
            clients = pool.map(client, range(4))
            for due in range(BETWEEN_KILLS // 2, SECONDS, BETWEEN_KILLS):
                time.sleep(max(0, began + due - time.monotonic()))
                role = chooser.choice(["draft", "target", "router", "metrics"])
                os.kill(wait_for(lambda role=role: server.pids(role), 120)[0], signal.SIGKILL)
                killed[role] += 1
            answered = list(clients)
        print(f"\n{sum(answered)} requests answered, with these killed: {dict(killed)}")
        assert (min(answered) > 10, len(killed)) == (True, 4)
        assert server.stats()["speculation"]["num_accepted_tokens"] > 0
