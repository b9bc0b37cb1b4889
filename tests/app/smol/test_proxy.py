"""Ids, CORS, the access log and the HTTP counts, through Serve's own proxy."""

import os
import re
import signal
import uuid

from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import wait_for


def counted(server, handler, code):
    families = text_string_to_metric_families(server.http.get("/metrics").raise_for_status().text)
    samples = [s for family in families for s in family.samples if s.name == "http_requests_total"]
    return sum(s.value for s in samples if (s.labels["handler"], s.labels["code"]) == (handler, code))


def test_a_response_has_one_id_which_the_console_shows(server):
    headers = {"X-Request-Id": "mine-1", "Origin": "http://localhost:3000"}
    body = {"prompt": "Private words", "max_tokens": 2, "stream": True}
    response = server.http.post("/v1/completions?private", json=body, headers=headers)
    assert [response.headers.get_list(name) for name in ("x-request-id", "request-id")] == [["mine-1"]] * 2
    assert response.headers["access-control-allow-origin"] == headers["Origin"]
    line = r'INFO .* 127\.0\.0\.1:\d+ "POST /v1/completions" 200 \d+\.\d+s id=mine-1\n'
    assert len(wait_for(lambda: re.findall(line, server.console), 20)) == 1
    assert "Private words" not in server.console

    for offered in ({}, {"X-Request-Id": "x" * 200}, {"X-Request-Id": b"\xff"}):
        response = server.http.get("/nowhere", headers=offered)
        assert response.status_code == 404
        assert response.headers["x-request-id"] == str(uuid.UUID(response.headers["request-id"]))


def test_a_preflight_is_answered(server):
    headers = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    response = server.http.options("/v1/chat/completions", headers=headers)
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, headers["Origin"])
    assert server.http.get("/stats", headers={"Origin": "https://elsewhere.example"}).status_code == 403


def test_a_client_that_leaves_ends_its_generation_and_counts_as_499(server):
    before = counted(server, "/v1/completions", "499")
    aborted = server.stats()["requests"]["finished"].get("abort", 0)
    with server.abandoned([{"prompt": "a", "max_tokens": 1000, "ignore_eos": True}]):
        wait_for(lambda: server.stats()["requests"]["running"])
    wait_for(lambda: counted(server, "/v1/completions", "499") > before, 20)
    wait_for(lambda: server.stats()["requests"]["finished"].get("abort", 0) > aborted, 20)


def test_counts_are_current_and_survive_the_metrics_actor(server):
    before = counted(server, "/v1/models", "200")
    for _ in range(3):
        server.http.get("/v1/models")
    (metrics,) = server.pids("metrics")
    # This scrape leaves the ingress nothing to report, so the next actor has only the store to go by.
    assert counted(server, "/v1/models", "200") == before + 3
    os.kill(metrics, signal.SIGKILL)
    assert counted(server, "/v1/models", "200") == before + 3
    wait_for(lambda: server.pids("router"))
    assert len(server.stats()["replicas"]) == 1
