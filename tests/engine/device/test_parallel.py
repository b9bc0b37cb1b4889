"""The collectives of three ranks over gloo. Two ranks are tested with whole models."""

import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

from engine.device.parallel import Shard

RANKS, WIDTH = 3, 1000


def check_rank(rank, port, listener):
    shard = Shard(rank, RANKS)
    shard.join("127.0.0.1", port, "cpu", None if rank else listener)
    for dtype in (torch.float32, torch.bfloat16):
        terms = torch.randn(RANKS, 200, WIDTH, generator=torch.Generator().manual_seed(0)).to(dtype)
        in_order = (terms[0].float() + terms[1] + terms[2]).to(dtype)
        for rows in (1, 7, 198, 200):  # The last two are summed by slices, which the last fills unevenly.
            partial = terms[rank, :rows].clone()
            assert shard.all_reduce(partial) is partial and torch.equal(partial, in_order[:rows])
    for total in (WIDTH, WIDTH - 1):
        whole = terms[0, :5, :total]
        assert torch.equal(shard.gather_columns(whole[:, shard.part(total)], total), whole)
        tied = whole.float().round().clamp_max(2)
        tied[0, : total // 2], tied[1, -1] = -9, torch.nan
        tokens, values = shard.best_column(tied[:, shard.part(total)], total)
        assert torch.equal(tokens[:, 0], tied.argmax(1)) and values.isnan().flatten().tolist()[:2] == [0, 1]
    assert shard.maximum([rank, -rank], torch.device("cpu")) == [RANKS - 1, 0]
    torch.distributed.barrier()


def test_sums_have_the_order_of_the_ranks_whatever_their_size():
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.device.test_parallel"],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["0"] * RANKS, done.stderr[-3000:]


if __name__ == "__main__":  # The ranks are forked, so that torch is imported only once.
    server, context = socket.create_server(("127.0.0.1", 0)), multiprocessing.get_context("fork")
    address = server.getsockname()[1], server.fileno()
    ranks = [context.Process(target=check_rank, args=(rank, *address), daemon=True) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(20)
        print(process.exitcode)
