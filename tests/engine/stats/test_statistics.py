import json
import re
from itertools import pairwise

from prometheus_client.parser import text_string_to_metric_families

from engine.samples import LearningStatus
from engine.stats.cluster import ClusterStats, RouterReport
from engine.stats.counts import MAX_TAGS, Acceptance, Counts
from engine.stats.prometheus import prometheus_text
from engine.stats.summary import acceptance_json, cluster_json, log_line
from tests.support.curves import LEARNED
from tests.support.models import shared_data


def from_positions(drafts, accepted_per_position, depth):
    acceptance = Acceptance()
    for length, (at_least, more) in enumerate(pairwise([drafts, *accepted_per_position, 0])):
        for _ in range(at_least - more):
            acceptance.record(depth, depth, length, length + 1)
    return acceptance


def test_the_counts_behind_vllms_lines_reproduce_them():
    lines = re.findall("SpecDecoding metrics:.*", shared_data("vllm_low_acceptance.log").read_text())
    assert len(lines) == 7
    for line in lines:
        drafted = int(re.search(r"Drafted: (\d+)", line)[1])
        seconds = drafted / float(re.search(r"Drafted throughput: ([\d.]+)", line)[1])
        rates = [
            float(rate) for rate in re.search("Per-position acceptance rate: (.*), Avg", line)[1].split(",")
        ]
        drafts = drafted // len(rates)
        acceptance = from_positions(drafts, [round(rate * drafts) for rate in rates], len(rates))
        assert log_line(acceptance, seconds).startswith(f"{line}, Drafts: {drafts}, System efficiency: ")


def test_the_definitions():
    acceptance = from_positions(65, [39, 25, 14, 7, 4], 15)
    acceptance.record(0, 0, 0, 1)  # an empty proposal is a round, and no draft
    figures = acceptance_json(acceptance)
    assert (figures["num_drafts"], figures["num_draft_tokens"], figures["num_accepted_tokens"]) == (
        65,
        975,
        89,
    )
    ratios = ("mean_acceptance_length", "draft_acceptance_rate", "system_efficiency", "tokens_per_round")
    assert [round(figures[name], 3) for name in ratios] == [2.369, 0.091, 0.148, 2.348]


def report(router, sequence, replica, drafts, accepted):
    return RouterReport(router, sequence, replica, Counts(from_positions(drafts, [accepted], 1)))


def test_counts_are_summed_before_dividing_and_never_twice():
    cluster = ClusterStats()
    for each in [
        ("a", 1, 0, 90, 90),
        ("b", 0, 1, 9, 0),
        ("a", 1, 0, 90, 90),
        ("a", 0, 0, 5, 5),
        ("c", 0, 1, 1, 0),
    ]:
        cluster.receive(report(*each), 0.0)
    stats = cluster_json(cluster, 0.0)
    assert (stats["speculation"]["num_drafts"], stats["speculation"]["draft_acceptance_rate"]) == (100, 0.9)
    assert {k: v["num_drafts"] for k, v in stats["breakdowns"]["replica"].items()} == {"0": 90, "1": 10}


def test_windows_hold_only_recent_counts():
    cluster = ClusterStats()
    cluster.mark(0.0)
    cluster.receive(report("a", 0, 0, 10, 10), 1.0)
    assert cluster.mark(5.0).total.drafts == 10
    cluster.receive(report("a", 1, 0, 13, 10), 100.0)
    recent = cluster_json(cluster, 100.0)["recent"]
    assert [recent[window]["speculation"]["num_drafts"] for window in ("1m", "10m")] == [3, 13]


def test_an_idle_cluster_has_nulls_and_no_nan():
    cluster = ClusterStats()
    cluster.receive(RouterReport("a", 0, 0, Counts()), 0.0)
    stats = json.loads(json.dumps(cluster_json(cluster, 0.0), allow_nan=False))
    assert stats["speculation"]["mean_acceptance_length"] is stats["speculation"]["speedup"] is None
    assert b"NaN" not in prometheus_text("m", cluster, 0.0)


def test_tags_stay_text_and_bounded_however_many_routers_come():
    cluster, nasty = ClusterStats(), '<b>"\\\n'
    for router in range(100):
        counts = Counts()
        counts.slices["tag", f"{nasty}{router}"].record(1, 1, 1, 2)
        cluster.receive(RouterReport(str(router), 0, 0, counts), 0.0)
    families = {
        f.name: f for f in text_string_to_metric_families(prometheus_text("m", cluster, 0.0).decode())
    }
    tags = {
        sample.labels["value"]: sample.value for sample in families["outrider_breakdown_num_drafts"].samples
    }
    assert (len(tags), sum(tags.values()), tags[f"{nasty}0"]) == (MAX_TAGS + 1, 100, 1)


def test_learning_is_summed_and_given_by_proposer():
    cluster, nasty = ClusterStats(), '<b>"\\\n'
    assert cluster_json(cluster, 0.0)["learning"] == {"promotions": 0, "rollbacks": 0, "proposers": {}}
    cluster.learning |= {nasty: LEARNED, "new": LearningStatus(promotions=2)}
    learning = json.loads(json.dumps(cluster_json(cluster, 0.0)))["learning"]
    assert (learning["promotions"], learning["rollbacks"]) == (5, 1)
    assert [trial["trained_on"] for trial in learning["proposers"][nasty]["curve"]][-2:] == [120, 160]
    families = {
        f.name: f for f in text_string_to_metric_families(prometheus_text("m", cluster, 0.0).decode())
    }
    trials = families["outrider_learning_tokens_per_round"].samples
    assert {(each.labels["proposer"], each.labels["version"]): each.value for each in trials} == {
        (nasty, "serving"): 2.62,
        (nasty, "candidate"): 3.25,
    }
