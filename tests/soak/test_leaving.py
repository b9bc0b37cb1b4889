"""Waves of clients that leave, on two replicas beside a busy process."""

import random
import sys
import time

import pytest

from tests.support.server import Process, Server, wait_for

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]

WAVES, CLIENTS = 300, 6


@pytest.mark.parametrize("colocate", [False, True])
def test_no_cancellation_is_lost(tiny, colocate):
    """A request that was not cancelled would hold its replica for minutes."""
    shape, chooser = {"max_position_embeddings": 65536}, random.Random(0)
    args = {"model": tiny(**shape), "num_replicas": 2, "max_num_seqs": 2, "max_num_batched_tokens": 32}
    args["speculative_config"] = {
        "model": tiny(noise=0.1, **shape),
        "num_speculative_tokens": 1,
        "colocate": colocate,
    }
    args["max_model_len"] = 65536
    with Server(args).ready() as server, Process().start(sys.executable, "-c", "while True: pass"):
        wait_for(lambda: len(server.pids("router")) == 2)
        for _ in range(WAVES):
            prompts = [chooser.choices(range(200), k=260) for _ in range(CLIENTS)]
            fields = {"max_tokens": 60_000, "ignore_eos": True, "stream": chooser.random() < 0.5}
            with server.abandoned([fields | {"prompt": prompt} for prompt in prompts]):
                time.sleep(chooser.uniform(0.05, 0.3))
            wait_for(server.idle, 10)
        time.sleep(2)  # for any request that was still on its way
        stats = server.stats()
        print(f"\n{WAVES * CLIENTS} clients left; their requests: {stats['requests']['finished']}")
        assert server.idle()
        assert stats["requests"]["finished"]["abort"] > WAVES * CLIENTS / 2
        assert not stats["requests"]["finished"].get("length")
        assert 0 < stats["speculation"]["num_accepted_tokens"] < stats["speculation"]["num_draft_tokens"]
