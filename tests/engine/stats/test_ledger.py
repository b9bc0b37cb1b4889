import pickle

import pytest

from engine.stats.cluster import ClusterStats, RouterReport
from engine.stats.counts import Counts
from engine.stats.http import HttpCounts, HttpSeries, IngressStats
from engine.stats.ledger import CountsLedger


def served(rounds):
    counts = Counts()
    for _ in range(rounds):
        counts.total.record(3, 3, 1, 2)
    return counts


def test_a_thousand_routers_take_no_more_room_than_twenty_and_lose_no_count():
    store, sizes = {}, {}
    cluster = ClusterStats(store)
    for number in range(1000):
        for sequence in (1, 3, 2):  # the last is late
            cluster.receive(
                RouterReport(f"{number:04}", sequence, number % 2, served(sequence)), float(number)
            )
        cluster.receive(RouterReport("steady", number, 2, served(5)), float(number))
        sizes[number] = len(pickle.dumps(cluster)), len(store)
    assert sizes[999][0] < 1.05 * sizes[19][0]
    assert sizes[999][1] == sizes[19][1]
    assert [report.router for report in cluster.live(1000.0)] == ["0998", "0999", "steady"]
    for each in (cluster, ClusterStats(store)):
        assert {k: own.total.drafts for k, own in each.by_replica().items()} == {0: 1500, 1: 1500, 2: 5}


def test_nor_do_a_thousand_ingresses():
    store, counts = {}, HttpCounts()
    counts.observe(HttpSeries("/a", "GET", 200), 1)
    ingresses = IngressStats(store)
    for number in range(1000):
        ingresses.receive(str(number), 0, counts)
    assert (len(store), ingresses.total().requests, IngressStats(store).total().requests) == (5, 1000, 1000)


def test_a_death_halfway_through_a_merge_counts_nothing_twice():
    class Dying(dict):
        def __delitem__(self, key):
            raise SystemExit

    store = Dying()
    ledger = CountsLedger(sum, store)
    for source in "abcd":
        ledger.record(source, 0, 0, 1)
    with pytest.raises(SystemExit):
        ledger.record("e", 0, 0, 1)
    assert CountsLedger(sum, dict(store)).by_position() == {0: 5}
