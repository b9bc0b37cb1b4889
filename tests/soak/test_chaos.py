"""Two replicas and two ingresses, while a process of every role in turn is killed or stalled."""

import contextlib
import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import httpx
import pytest

from tests.support.models import SMOL, cycle, downloaded
from tests.support.server import Server, alive, wait_for

pytestmark = [pytest.mark.soak, pytest.mark.timeout(2400)]

PROMPTS = ["The sea", "def add(a, b):", "In 1900", f"{cycle(12)}\nMy cat"]
REQUESTS = [(prompt, seed) for prompt in PROMPTS for seed in range(2)]
# How many processes each role has. Those with a capital are Serve's replicas.
ROLES = {
    "draft": 1,
    "target": 2,
    "router": 2,
    "metrics": 1,
    "Ingress": 2,
    "Router": 2,
    "Draft": 1,
    "Target": 1,
}
CALM_SECONDS = 5


def fields(seed):
    return {"max_tokens": 48, "ignore_eos": True, "temperature": 0.9, "seed": seed}


def answer(server, prompt, seed, stream):
    """The text that came, and whether it came to its end."""
    body, text = fields(seed) | {"prompt": prompt, "stream": stream}, ""
    with (
        contextlib.suppress(httpx.RemoteProtocolError, httpx.ReadError),
        server.http.stream("POST", "/v1/completions", json=body) as response,
    ):
        for line in response.iter_lines() if response.is_success else ():
            if line and line != "data: [DONE]" and not line.startswith(":"):  # a keep-alive
                (choice,) = json.loads(line.removeprefix("data: "))["choices"]
                text += choice["text"]
                if choice["finish_reason"]:
                    return text, True
    return text, False


@pytest.mark.parametrize("colocate", [False, True])
def test_no_request_is_lost_or_changed(colocate):
    downloaded(SMOL)
    roles = {role: count for role, count in ROLES.items() if not (colocate and role == "draft")}
    proposers = [{"model": SMOL, "num_speculative_tokens": 3, "colocate": colocate}, {"method": "suffix"}]
    args = {"model": SMOL, "num_replicas": 2, "api_server_count": 2, "speculative_config": proposers}
    with Server(args).ready() as server:

        def pids(role):
            return server.pids(role) if role.islower() else server.replicas(role)

        def whole():
            return all(len(pids(role)) == count for role, count in roles.items())

        def client(number):
            generator, answered = random.Random(number), 0
            while not done:
                request, began = generator.choice(REQUESTS), time.monotonic()
                text, ended = answer(server, *request, stream=bool(number % 2))
                assert text == expected[request] if ended else expected[request].startswith(text)
                answered += ended
                if not ended:
                    cut.append((began, time.monotonic()))
            return answered

        expected = {(prompt, seed): server.plain(prompt, **fields(seed)) for prompt, seed in REQUESTS}
        faults, chooser = list(product(roles, [signal.SIGKILL, signal.SIGSTOP])), random.Random(0)
        chooser.shuffle(faults)
        done, cut, ingress_faults = False, [], []
        with ThreadPoolExecutor(4) as pool:
            clients = pool.map(client, range(4))
            try:
                for role, fault in faults:
                    wait_for(whole, 180)
                    time.sleep(CALM_SECONDS)
                    victim, began = chooser.choice(wait_for(lambda role=role: pids(role))), time.monotonic()
                    os.kill(victim, fault)
                    wait_for(lambda victim=victim: not alive(victim))
                    gone = time.monotonic()
                    ingress_faults += [(began, gone + 1)] * (role == "Ingress")
                    wait_for(lambda r=role, v=victim: len(set(pids(r)) - {v}) == roles[r], 180)
                    print(
                        f"{role}, {fault.name}: ended after {gone - began:.1f} s, "
                        f"replaced after {time.monotonic() - began:.1f} s"
                    )
                wait_for(whole, 180)
            finally:
                done = True
            answered = list(clients)
        print(f"{sum(answered)} requests were answered, and {len(cut)} ended with their ingress.")
        assert all(
            any(began < until and since < end for since, until in ingress_faults) for began, end in cut
        )
        assert (min(answered) > 10, len(cut) <= 4 * len(ingress_faults)) == (True, True)
        counts = server.stats()["speculation"]
        assert 0 < counts["num_accepted_tokens"] < counts["num_draft_tokens"]
        wait_for(server.idle)
