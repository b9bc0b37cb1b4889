"""A server on a busy machine: bursts, starved and stopped processes, slow clients, and a stop under load."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import psutil
import pytest

from app.http.connections import READER_PATIENCE_SECONDS
from tests.support.server import Process, Server, alive, wait_for

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

BURSTS, STREAMS, MIB = 10, 1000, 1 << 20
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"max_tokens": 60_000, "ignore_eos": True}
ROLES = ["Ingress", "proxy", "target", "router", "draft", "metrics"]
# They are Ray's tasks, because Linux may share the cores between sessions before it looks at priorities.
_HOGS = """
import os

@ray.remote(num_cpus=0)
def hog(index):
    os.sched_setaffinity(0, [{core}])
    open(os.path.join({folder!r}, "hog" + str(index)), "w").close()
    while not os.path.exists(os.path.join({folder!r}, "enough")):
        pass

ray.get([hog.remote(index) for index in range(8)])
"""


@pytest.fixture(scope="module")
def server(tiny):
    shape = {"max_position_embeddings": 65536}
    args = {"model": tiny(**shape), "max_model_len": 65536, "chat_template": TEMPLATE}
    args |= {"max_waiting_requests": 256, "access_log": False}
    args["speculative_config"] = {"model": tiny(noise=0.1, **shape), "num_speculative_tokens": 2}
    with Server(args).ready() as server:
        wait_for(lambda: "is ready at" in server.console)
        yield server


def busy_process():
    return Process().start(sys.executable, "-c", "while True: pass")


def pids(server, role):
    if role == "proxy":
        return [each.pid for each in server.proxies()]
    return server.pids(role) if role.islower() else server.replicas(role)


def everyone(server):
    return {role: pids(server, role) for role in [*ROLES, "Router", "Target", "Draft"]}


def private_mib(server, role):
    return psutil.Process(*pids(server, role)).memory_full_info().uss // MIB


def connect(server, body, announced=None):
    client = socket.create_connection(("127.0.0.1", server.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {announced or len(body)}\r\n\r\n"
    client.sendall(head.encode() + body)
    return client


async def burst(url):
    async def chat(http, index):
        body = {"messages": HELLO, "max_tokens": 32, "ignore_eos": True, "stream": True, "seed": index}
        async with http.post("/v1/chat/completions", json=body) as response:
            text = await response.text()
        if response.status == 200:
            assert '"finish_reason":"length"' in text and text.endswith("data: [DONE]\n\n"), text[-300:]
        elif response.status == 429:
            assert json.loads(text)["error"]["type"] == "rate_limit_error"
        return response.status

    options = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout(900)}
    async with aiohttp.ClientSession(url, **options) as http:
        return Counter(await asyncio.gather(*(chat(http, index) for index in range(STREAMS))))


def test_bursts_get_200_or_429_and_no_process_is_replaced(server):
    before = everyone(server)
    with busy_process():
        for _ in range(BURSTS):
            began, statuses = time.monotonic(), asyncio.run(burst(server.url))
            print(f"\n{dict(statuses)} in {time.monotonic() - began:.0f} s, at load {os.getloadavg()[0]:.0f}")
            assert statuses.keys() <= {200, 429} and statuses[200] >= 256
    assert everyone(server) == before
    counts = server.stats()["speculation"]
    assert 0 < counts["num_accepted_tokens"] < counts["num_draft_tokens"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a thread its priority back")
def test_starved_processes_are_not_replaced(server):
    """Each gets a core only when busy processes leave it one, which is almost never."""

    def schedule(policy, cores):
        for role in ("Ingress", "proxy", "target", "router", "draft"):
            for thread in psutil.Process(*before[role]).threads():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setscheduler(thread.id, policy, os.sched_param(0))
                    os.sched_setaffinity(thread.id, cores)

    before, cores = everyone(server), os.sched_getaffinity(0)
    expected = server.text("a", max_tokens=200, ignore_eos=True)
    with ThreadPoolExecutor(9) as pool:
        hogs = pool.submit(server.run_python, _HOGS.format(core=min(cores), folder=str(server.home)))
        wait_for(lambda: len(list(server.home.glob("hog*"))) == 8, 180)
        try:
            schedule(os.SCHED_IDLE, {min(cores)})
            answers = [pool.submit(server.text, "a", max_tokens=200, ignore_eos=True) for _ in range(8)]
            time.sleep(45)
            unanswered = sum(not answer.done() for answer in answers)
        finally:
            (server.home / "enough").touch()
            schedule(os.SCHED_OTHER, cores)
        hogs.result()
        assert ({answer.result() for answer in answers}, unanswered) == ({expected}, 8)
    assert everyone(server) == before


def test_withheld_bodies_and_unread_streams_are_bounded_in_bytes_and_in_time(server):
    before = {role: private_mib(server, role) for role in ("Ingress", "proxy")}
    stream = {"prompt": "a", "stream": True, "logprobs": 20} | ENDLESS
    with contextlib.ExitStack() as clients:
        uploads = [clients.enter_context(connect(server, bytes(8_000_000), 8_000_001)) for _ in range(90)]
        for _ in range(4):
            clients.enter_context(connect(server, json.dumps(stream).encode()))
        time.sleep(20)
        assert server.post([1] * 3000, max_tokens=1).status_code == 200
        grown = {role: private_mib(server, role) - was for role, was in before.items()}
        statuses = Counter(int(each.recv(12)[9:]) for each in uploads)
        print(f"\nGrown by {grown} MiB. The bodies got {dict(statuses)}.")
        assert max(grown.values()) < 512
        assert statuses.keys() == {408, 429} and statuses[408] <= 16
        wait_for(server.idle, 3 * READER_PATIENCE_SECONDS)
        assert server.stats()["requests"]["finished"]["abort"] == 4


@pytest.mark.parametrize("role", ROLES)
def test_a_stopped_process_is_ended_and_replaced(server, role):
    (victim,), began = wait_for(lambda: pids(server, role)), time.monotonic()
    os.kill(victim, signal.SIGSTOP)
    wait_for(lambda: not alive(victim), 20)
    ended = time.monotonic() - began
    wait_for(lambda: server.healthy() and set(pids(server, role)) - {victim}, 180)
    print(f"\n{role}: ended after {ended:.1f} s, replaced after {time.monotonic() - began:.1f} s")
    assert server.ask("a", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2


def test_requests_that_outlast_the_draining_get_their_apis_error(server):
    """Each of these answers would take minutes."""
    chat, message = {"messages": HELLO} | ENDLESS, {"model": server.args["model"], "messages": HELLO}
    message |= {"max_tokens": 60_000, "temperature": 0}  # The greedy answer repeats itself for ever.
    requests = [
        ("/v1/chat/completions", chat),
        ("/v1/chat/completions", chat | {"stream": True}),
        ("/v1/messages", message),
        ("/v1/messages", message | {"stream": True}),
    ]

    def admitted():
        counts = server.stats()["requests"]
        return counts["running"] + counts["waiting"]

    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(server.http.post, route, json=body) for route, body in requests]
        wait_for(lambda: admitted() == 4)
        server.process.terminate()
        whole, stream, whole_message, message_stream = (call.result() for call in calls)
    assert (whole.status_code, whole_message.status_code) == (503, 503), whole_message.text[-300:]
    assert whole.json()["error"]["type"] == "server_error"
    assert whole_message.json()["error"]["type"] == "overloaded_error"
    assert '"error":{"message":"The server is stopping' in stream.text
    assert "event: error" in message_stream.text and "The server is stopping" in message_stream.text
    assert server.process.wait(60) == 0
