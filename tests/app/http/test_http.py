"""What stands around the API: CORS, request ids, the access log and the counts."""

import asyncio
import json
import logging
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families

from app.config.http import HttpConfig
from app.config.vllm_arguments import parse_server_config
from app.http.middleware import with_middleware
from app.ingress import split_keys
from engine.errors import ConfigError
from engine.logs import logger
from engine.stats.cluster import ClusterStats
from engine.stats.http import HttpCounts, HttpSeries, IngressStats
from engine.stats.prometheus import prometheus_text
from tests.support.engine import Engine
from tests.support.local import LocalServer
from tests.support.server import wait_for

KEY = "secret"
ORIGIN = {"Origin": "https://app.example"}
CHAT = [{"role": "user", "content": "Hello"}]
ONLY_LETTERS = {"max_tokens": 40, "logit_bias": dict.fromkeys(range(70, 90), 50)}

STREAM = """
const [url, key, body, done] = arguments;
(async () => {
  const headers = {"Authorization": `Bearer ${key}`, "Content-Type": "application/json", "X-Request-Id": "page"};
  const response = await fetch(`${url}/v1/chat/completions`, {method: "POST", headers, body: JSON.stringify(body)});
  let text = "";
  for await (const piece of response.body.pipeThrough(new TextDecoderStream())) text += piece;
  const chunks = text.split("\\n\\n").filter((each) => each.startsWith("data: {")).map((each) => JSON.parse(each.slice(6)));
  const ids = ["x-request-id", "request-id"].map((name) => response.headers.get(name));
  return [response.status, ids, chunks.map((chunk) => chunk.choices[0]?.delta.content ?? "").join("")];
})().then(done, (error) => done(error.name));
"""  # noqa: E501
READ = """
const [url, credentials, done] = arguments;
fetch(url, {credentials}).then((response) => done(response.status), (error) => done(error.name));
"""


def local(tiny, **config):
    server = LocalServer(Engine(tiny(), {"method": "ngram"}), api_key=KEY, **config)
    server.http.headers["Authorization"] = f"Bearer {KEY}"
    return server


@pytest.fixture(scope="module")
def server(tiny):
    with local(tiny) as server:
        yield server


@pytest.fixture
def log():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)


@pytest.fixture(scope="module")
def other_origin():
    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(b"<title>Another origin</title>")

    with ThreadingHTTPServer(("127.0.0.1", 0), Page) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


def line_of(log, response):
    ending = f"id={response.headers['request-id']}"
    (line,) = wait_for(lambda: [line for line in log if line.endswith(ending)], 10)
    return line


def samples(text, name):
    families = text_string_to_metric_families(text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def requests(server):
    found = samples(server.http.get("/metrics").text, "http_requests_total")
    return {tuple(s.labels[key] for key in ("handler", "method", "status", "code")): s.value for s in found}


def test_a_page_of_another_origin_streams_a_chat_unless_it_is_left_out(server, tiny, browser, other_origin):
    def stream(server, key=KEY):
        body = {"messages": CHAT, "stream": True, "temperature": 0, **ONLY_LETTERS}
        return browser.execute_async_script(STREAM, server.url, key, body)

    text = server.ask(CHAT, **ONLY_LETTERS)["choices"][0]["message"]["content"]
    assert len(text) == 40
    browser.get(other_origin)
    assert stream(server) == [200, ["page", "page"], text]
    assert stream(server, "wrong") == [401, ["page", "page"], ""]
    with local(tiny, allowed_origins=[other_origin]) as named:
        assert stream(named) == [200, ["page", "page"], text]
    with local(tiny, allowed_origins=["https://app.example"]) as closed:
        assert stream(closed) == "TypeError"
        assert list(requests(closed)) == [("/v1/chat/completions", "OPTIONS", "4xx", "400")]


@pytest.mark.parametrize("config", [{}, {"allow_credentials": True}])
def test_another_origin_cannot_read_with_the_dashboards_password(tiny, browser, other_origin, config):
    with local(tiny, **config) as server:
        models = f"{server.url}/v1/models"
        browser.get(server.url.replace("//", f"//anyone:{KEY}@") + "/dashboard")
        assert browser.execute_async_script(READ, models, "include") == 200
        browser.get(other_origin)
        assert browser.execute_async_script(READ, models, "include") == "TypeError"
        assert browser.execute_async_script(READ, models, "same-origin") == 401
        # The browser did send the password, and kept the answer from the page.
        assert requests(server)["/v1/models", "GET", "2xx", "200"] == 2


@pytest.fixture(scope="module")
def keyless(tiny):
    with LocalServer(Engine(tiny())) as server:
        yield server


@pytest.mark.parametrize(
    "origin",
    [
        "https://elsewhere.example",
        "http://localhost.elsewhere.example",
        "http://127.0.0.1.elsewhere.example:8000",
        "http://notlocalhost",
        "null",  # any site can make a sandboxed frame
        "",
    ],
)
def test_without_a_key_a_sites_page_is_refused_before_anything_runs(keyless, origin):
    headers, before = {"Origin": origin}, keyless.stats()["tokens"]
    body = json.dumps({"messages": CHAT, "max_tokens": 2})
    responses = [
        keyless.http.post(route, content=body, headers=headers | {"Content-Type": kind})
        for route in ("/v1/chat/completions", "/v1/messages")
        for kind in ("application/json", "text/plain")
    ]
    responses.append(keyless.http.get("/stats", headers=headers))
    # A site whose name has been pointed at this machine is the server's own origin, to the browser.
    rebound = headers | {"Host": origin.partition("//")[2] or "x"}
    responses.append(keyless.http.post("/v1/chat/completions", content=body, headers=rebound))
    for response in responses:
        assert (response.status_code, "allowed_origins" in response.json()["error"]["message"]) == (403, True)
        assert "access-control-allow-origin" not in response.headers
    assert keyless.stats()["tokens"] == before


@pytest.mark.parametrize(
    "origin",
    ["http://localhost:3000", "https://ui.localhost", "http://127.0.0.1:5173", "http://[::1]:80", "app://x"],
)
def test_without_a_key_local_pages_and_other_clients_are_served(keyless, origin):
    assert keyless.post(CHAT, max_tokens=1).status_code == 200
    response = keyless.http.get("/stats", headers={"Origin": origin})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)


@pytest.mark.parametrize(
    ("allowed", "statuses"), [(["*"], [200, 200]), (["https://app.example"], [200, 403]), ([], [403, 403])]
)
def test_allowed_origins_replaces_the_default(tiny, allowed, statuses):
    with LocalServer(Engine(tiny()), allowed_origins=allowed) as server:
        origins = (ORIGIN, {"Origin": "http://localhost"})
        assert [server.http.get("/v1/models", headers=each).status_code for each in origins] == statuses


def test_a_preflight_needs_no_key(server):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-a"}
    response = server.http.options("/v1/completions", headers=ORIGIN | asked | {"Authorization": ""})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "*")
    assert response.headers["access-control-allow-headers"] == "authorization,x-a"
    assert "access-control-allow-credentials" not in response.headers


@pytest.mark.parametrize(
    ("status", "path", "key", "handler"),
    [
        (200, "/openapi.json", KEY, "/openapi.json"),
        (401, "/v1/models", "wrong", "/v1/models"),
        (404, "/nowhere", KEY, "none"),
        (405, "/v1/completions", KEY, "/v1/completions"),
        (500, "/dashboard", KEY, "/dashboard"),
    ],
)
def test_every_answer_is_shared_named_logged_and_counted(
    server, log, monkeypatch, status, path, key, handler
):
    monkeypatch.setattr("app.http.routes.HTMLResponse", None)  # the dashboard now crashes
    series, before = (handler, "GET", f"{status // 100}xx", str(status)), requests(server)
    headers = ORIGIN | {"Authorization": f"Bearer {key}", "Connection": "close"}
    response = server.http.get(f"{path}?key=private", headers=headers)
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, "*")
    made = response.headers["x-request-id"]
    assert response.headers["request-id"] == str(uuid.UUID(made))
    assert re.fullmatch(
        rf'127\.0\.0\.1:\d+ "GET {path}" {status} \d+\.\d+s id={made}', line_of(log, response)
    )
    assert requests(server) == before | {series: before.get(series, 0) + 1}


@pytest.mark.parametrize("offered", [b"", b"x" * 129, b"a\tb", "é".encode(), b"\xff"])
def test_an_unfit_id_is_replaced(server, offered):
    headers = server.http.get("/health", headers={"X-Request-Id": offered}).headers
    assert headers["x-request-id"] == str(uuid.UUID(headers["request-id"]))


def test_a_clients_text_stays_text_in_the_log_and_out_of_the_labels(server, log):
    headers = [("X-Request-Id", 'a "b" %s'), ("X-Request-Id", "second")]
    response = server.http.request("PROPFIND", "/a%0Ab%1B%22%ff/__ray_tqdm_magic_token__", headers=headers)
    assert response.headers.get_list("x-request-id") == ['a "b" %s']
    (line,) = wait_for(lambda: [line for line in log if "PROPFIND" in line], 10)
    assert '"PROPFIND /a%0Ab%1B%22%EF%BF%BD/%5F_ray_tqdm_magic_token__" 404' in line
    assert line.endswith(" id=a%20%22b%22%20%25s")
    assert len(line_of(log, server.http.get("/" + "x" * 5000))) < 300
    assert requests(server)["none", "other", "4xx", "404"] == 1


def test_every_route_is_counted_under_its_template(server):
    templates = server.http.get("/openapi.json").json()["paths"]
    for template in templates:
        server.http.delete(re.sub(r"{.*?}", "some/name", template))
    counted = {handler for handler, method, *_ in requests(server) if method == "DELETE"}
    assert counted == set(templates) - {"/health", "/metrics"}


@pytest.mark.parametrize(
    ("config", "logged"),
    [
        ({}, ["/v1/models"]),
        ({"access_log": False}, []),
        ({"disable_access_log_for_endpoints": "/v1/models, /metrics"}, ["/health", "/stats"]),
    ],
)
def test_what_the_log_leaves_out(tiny, log, config, logged):
    with local(tiny, **config) as server:
        for path in ("/health", "/metrics", "/stats", "/v1/models"):
            server.http.get(path).raise_for_status()
    assert re.findall(r'"GET (\S+)"', "\n".join(log)) == logged


def test_a_client_that_leaves_a_stream_ends_its_generation(server, log):
    stream = server.stream("a", max_tokens=1000, ignore_eos=True, n=8)
    next(stream)
    stream.close()
    wait_for(lambda: any(re.search(r'"POST /v1/completions" 200 .* unfinished$', line) for line in log), 10)
    wait_for(lambda: server.stats()["requests"]["finished"].get("abort") == 8, 10)


def test_a_cancelled_request_stays_cancelled_and_counts_as_499():
    api, counts = FastAPI(), HttpCounts()

    @api.get("/wait")
    async def wait():
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    scope = {"type": "http", "method": "GET", "path": "/wait", "headers": [], "query_string": b""}
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(with_middleware(api, HttpConfig(), counts, behind_serve=True)(scope, None, None))
    assert list(counts.series) == [("/wait", "GET", 499)]


def test_ingresses_are_summed_whatever_the_order_of_their_reports():
    def report(*durations):
        counts = HttpCounts()
        for seconds in durations:
            counts.observe(HttpSeries("/a", "GET", 200), seconds)
        return counts

    ingresses = IngressStats()
    reports = [("a", report(0.1, 1)), ("b", report(1000)), ("a", report(0.1)), ("b", report(1000))]
    for ingress, counts in reports:
        ingresses.receive(ingress, "ab".index(ingress), counts)
    text = prometheus_text("m", ClusterStats(), 0, ingresses.total()).decode()
    buckets = {s.labels["le"]: s.value for s in samples(text, "http_request_duration_seconds_bucket")}
    assert [buckets[bound] for bound in ("0.05", "0.1", "0.5", "1.0", "640.0", "+Inf")] == [0, 1, 1, 2, 2, 3]
    assert samples(text, "http_request_duration_seconds_sum")[0].value == pytest.approx(1001.1)
    assert samples(text, "http_requests_total")[0].value == 3


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("allowed_origins", ["example.com"]),
        ("allowed_origins", ["https://*.example.com"]),
        ("allowed_origins", "https://example.com/chat"),
        ("allowed_methods", ["GET POST"]),
        ("allowed_headers", ["é"]),
        ("disable_access_log_for_endpoints", "health"),
    ],
)
def test_a_setting_that_could_match_nothing_is_refused(key, value):
    with pytest.raises(ConfigError, match=f"{key}: .* is n"):
        parse_server_config({"model": "m", key: value})


def test_origins_are_spelled_as_a_browser_sends_them():
    config = HttpConfig(allowed_origins="https://App.example/, http://[::1]:3000")
    assert config.allowed_origins == ["https://app.example", "http://[::1]:3000"]


def test_keys_are_lines_and_a_blank_one_does_not_open_the_server():
    assert list(map(split_keys, ["", "a b", "a\r\n\nb\n", "\n"])) == [[], ["a b"], ["a", "b"], ["\n"]]


def test_aliases_and_the_seed_reach_the_api(tiny):
    def texts():
        with local(tiny, served_model_aliases=["other"], seed=3) as server:
            return [server.text("a", model="other", temperature=1, max_tokens=20) for _ in range(2)]

    first, second = texts()
    assert first != second
    assert texts() == [first, second]
