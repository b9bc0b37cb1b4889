"""Runs inside a fresh network namespace: a head node here, and another node in a second one."""

import json
import os
import signal
import subprocess
import sys
import time
from itertools import chain, pairwise

import httpx

from tests.support.server import BIN, Client, accepted, alive, joined, speculation, wait_for

HERE, THERE = "10.77.0.1", "10.77.0.2"
FIELDS = {"max_tokens": 1000, "ignore_eos": True, "temperature": 0.9, "seed": 1}


def run(command):
    subprocess.run(command.split(), check=True)


def connect_namespaces():
    """Returns the prefix that runs a command in the second. Neither has a way to anywhere else."""
    holder = subprocess.Popen(["unshare", "--net", "sleep", "3600"])
    wait_for(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    there = f"nsenter --target {holder.pid} --net"
    run(f"ip link add near type veth peer name far netns {holder.pid}")
    for prefix, link, address in (("", "near", HERE), (there, "far", THERE)):
        for command in ("link set lo up", f"address add {address}/24 dev {link}", f"link set {link} up"):
            run(f"{prefix} ip {command}")
    return there


def serve(target, draft, target_node, draft_node):
    """Returns once a seeded text has been drafted and verified across the link, and is the plain one."""
    proposer = {"model": draft, "num_speculative_tokens": 3, "resources": {draft_node: 1}}
    flags = ["--resources", json.dumps({target_node: 1}), "--speculative-config", json.dumps(proposer)]
    serving = subprocess.Popen([BIN / "outrider", "serve", target, "--address", f"{HERE}:6379", *flags])
    server = Client()
    server.http = httpx.Client(base_url="http://127.0.0.1:8000", timeout=120, trust_env=False)
    wait_for(lambda: serving.poll() is not None or server.healthy(), 200)

    nodes = {actor["role"]: actor["node"] for actor in server.stats()["actors"]}
    assert nodes["draft"] != nodes["target"] == nodes["router"]
    assert (nodes["router"] == nodes["metrics"]) == (target_node == "here")
    expected, response = server.plain("a", **FIELDS), server.ask("a", **FIELDS)
    assert response["choices"][0]["text"] == expected
    assert 0 < accepted(response) < speculation(response)["num_draft_tokens"]
    return serving, server, expected


def main(target, draft):
    there = connect_namespaces()
    start = f"{BIN / 'ray'} start --disable-usage-stats --object-store-memory 100000000 --node-ip-address"
    run(f'{start} {HERE} --head --include-dashboard false --resources {{"here":1}}')
    run(f'{there} {start} {THERE} --address {HERE}:6379 --resources {{"there":1}}')
    serving, server, _ = serve(target, draft, "there", "here")
    (rank,) = server.pids("target")
    os.kill(rank, signal.SIGSTOP)  # Its supervisor is on the other node, and must observe it from there.
    wait_for(lambda: not alive(rank), 120)
    serving.terminate()
    assert serving.wait(60) == 0
    _, server, expected = serve(target, draft, "here", "there")

    stream = server.stream("a", **FIELDS)
    first = next(stream)
    run("ip link set near down")
    cut = time.monotonic()
    times, chunks = zip(*((time.monotonic(), chunk) for chunk in chain([first], stream)), strict=True)
    assert joined(chunks) == expected
    assert max(after - before for before, after in pairwise(times)) <= 2
    assert server.stats()["fallbacks"]["draft_lost"] > 0
    while server.pids("draft"):  # until Ray has given the node up
        assert server.text("a", **FIELDS) == expected
        assert time.monotonic() < cut + 150
    assert (server.text("a", **FIELDS), server.healthy()) == (expected, True)
    print("It answered throughout.")


if __name__ == "__main__":
    main(*sys.argv[1:])
