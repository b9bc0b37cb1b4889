"""What the controller learns from resident rounds, in which a GPU runs the draft and the target in one go."""

import pytest

from tests.support.clocked_gpu import ClockedServer, use_simulated_clock

# Clients, their requests, and the least speedup. The last burst follows one that has drained.
LOADS = [(1, 2, 1.6), (8, 16, 1.3), (32, 64, 1.05), (64, 96, 0.97), (128, 160, 0.97), (128, 160, 0.97)]


@pytest.mark.parametrize("accuracy", [0.62, 0.75])
def test_costs_from_small_batches_do_not_make_a_large_one_slower(tmp_path, monkeypatch, accuracy):
    clock = use_simulated_clock(monkeypatch)
    drafted, plain = (ClockedServer(tmp_path / name, accuracy, clock) for name in ("drafted", "plain"))
    for clients, requests, least in LOADS:
        speedup = drafted.throughput(clients, requests, "auto") / plain.throughput(clients, requests, 0)
        assert speedup >= least, clients
    total = drafted.router.recorder.counts.total
    assert 0 < total.accepted_tokens < total.draft_tokens
