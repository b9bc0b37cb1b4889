"""The alerts for an outage and the queries on learning, against Prometheus's own rule tester."""

import json
import subprocess
from dataclasses import replace

import pytest
import yaml

from engine.stats.cluster import ClusterStats
from engine.stats.prometheus import prometheus_text
from tests.support.curves import LEARNED
from tests.support.manifests import by_kind, serve_config
from tests.support.server import ROOT, program

MONITORING = ROOT / "k8s" / "monitoring"


@pytest.mark.parametrize(
    ("up", "running", "firing"),
    [
        ("1x20", "0x20", []),
        ("1x20", "3x5 stale", ["OutriderNoReplica"]),
        ("1x5 0x14", "3x5 stale", ["OutriderDown"]),
    ],
)
def test_an_outage_fires_the_one_alert_that_names_it(tmp_path, up, running, firing):
    labels = '{job="outrider", instance="head"}'
    case = {
        "interval": "1m",
        "input_series": [
            {"series": f"up{labels}", "values": up},
            {"series": f"vllm:num_requests_running{labels}", "values": running},
        ],
        "promql_expr_test": [
            {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": "15m",
                "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing],
            }
        ],
    }
    check(tmp_path, case)


@pytest.mark.parametrize(
    ("change", "failing"), [({}, False), ({"state": "down"}, True), ({"error": "The disk is full."}, True)]
)
def test_the_queries_on_learning_read_what_the_server_gives(tmp_path, change, failing):
    cluster = ClusterStats()
    cluster.learning["draft"] = replace(LEARNED, **change)
    text = prometheus_text("m", cluster, 0.0).decode()
    subprocess.run([program("promtool"), "check", "metrics"], input=text, text=True, check=True)
    samples = [line.rpartition(" ") for line in text.splitlines() if not line.startswith("#")]
    panels = json.loads((MONITORING / "grafana.json").read_text())["panels"]
    queries = [each["expr"] for panel in panels if "Learning" in panel["title"] for each in panel["targets"]]
    expected = dict(zip(queries, [3.25, 4, 3, 1, 200], strict=True))
    expected['ALERTS{alertname="OutriderTrainerFailing", alertstate="firing"} or vector(0)'] = int(failing)
    case = {
        "interval": "1m",
        "input_series": [{"series": series, "values": f"{value}x20"} for series, _, value in samples],
        "promql_expr_test": [
            {
                "expr": f"max({query.replace('$model', 'm')})",
                "eval_time": "15m",
                "exp_samples": [{"labels": "{}", "value": value}],
            }
            for query, value in expected.items()
        ],
    }
    check(tmp_path, case)


def check(tmp_path, case):
    file = tmp_path / "test.yaml"
    file.write_text(yaml.safe_dump({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": [case]}))
    result = subprocess.run([program("promtool"), "test", "rules", file], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_scrape_job_names_the_service_that_the_operator_makes():
    (job,) = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())["scrape_configs"]
    service, port = by_kind("cpu")["RayService"]["metadata"], serve_config("cpu")["http_options"]["port"]
    assert job["job_name"] == "outrider"
    assert job["static_configs"] == [
        {"targets": [f"{service['name']}-serve-svc.{service['namespace']}.svc:{port}"]}
    ]
