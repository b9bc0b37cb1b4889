"""The dashboard in a browser whose clock a test moves, on a server whose traffic has simulated costs."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from selenium.webdriver.support.select import Select

from engine.controller.proposer_handle import HandleOptions
from engine.stats.cluster import ClusterStats, RouterReport
from engine.stats.counts import Counts
from engine.stats.summary import cluster_json
from tests.support.engine import Engine, link
from tests.support.local import LocalServer
from tests.support.scripted import ScriptedProposer, scripted_router
from tests.support.server import wait_for

_CLOCK = """
let now = 0;
const timers = [];
Date.now = () => now;
window.setInterval = (callback, every) => timers.push([callback, every]);
window.advance = (ms) => {
  for (const end = now + ms; now < end; ) {
    now += 100;
    for (const [callback, every] of timers) if (now % every === 0) callback();
  }
};
"""
_ROWS = """
return [...document.querySelectorAll(`${arguments[0]} tr:has(td)`)].map((row) => ({
  group: row.parentNode.querySelector("[scope=rowgroup]")?.textContent,
  name: row.cells[0].firstChild.textContent,
  marks: [...row.querySelectorAll(".mark")].map((each) => each.innerText),
  notes: [...row.querySelectorAll(".note")].map((each) => each.innerText),
  cells: [...row.querySelectorAll("td")].map((each) => each.innerText),
}));
"""


class ScriptedServer(LocalServer):
    """The real API, router and statistics. The draft is right `accuracy` of the time."""

    def __init__(self, model, **options):
        engine, self.accuracy, self.proposer_error = Engine(model), 0.75, None
        engine.router, self._clock = scripted_router(lambda position: self.accuracy)
        self._cluster, self._now = ClusterStats(), 0.0
        self._cluster.mark(self._now)
        self.learning, self.other_replicas, self.reporting = self._cluster.learning, [], True
        super().__init__(engine, **options)

    def add_proposer(self, name, accuracy):
        proposer = ScriptedProposer(self._clock, lambda position: accuracy)
        self.engine.router.handles.append(
            link(self.engine.router.target, HandleOptions(name, "scripted"), proposer)
        )

    def send(self, requests, tokens=60, depth=None, tag=None, **fields):
        speculation = {"num_speculative_tokens": depth, "tag": tag}
        for first in range(requests):
            self.ask([10 + first, 5], max_tokens=tokens, ignore_eos=True, speculation=speculation, **fields)

    def idle_for(self, seconds):
        self.stats()
        self._cluster.mark(self._now)
        self._now += seconds

    async def call(self, method):
        details = self.engine.router.describe() | {"proposer_error": self.proposer_error}
        report = RouterReport("local", 0, 0, Counts.sum([self.engine.counts]), details=details)
        others = [
            RouterReport(f"other-{n}", 0, n, Counts(), details=own)
            for n, own in enumerate(self.other_replicas, 1)
        ]
        for each in [report, *others] if self.reporting else []:
            self._cluster.receive(each, self._now)
        return {"model": "tiny", **cluster_json(self._cluster, self._now)}


class Gateway(ThreadingHTTPServer):
    """One address for whichever server is up. Its routes can be made to hang or to fail."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream, self.hanging, self.failing = upstream, set(), set()
        self.closed, self.url = threading.Event(), f"http://127.0.0.1:{self.server_port}"
        self.http = httpx.Client(trust_env=False, timeout=60)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()
        self.http.close()

    def handle_error(self, request, client_address):
        """A server that is down, or a browser that has left, just ends the connection."""


class _Forward(BaseHTTPRequestHandler):
    def do_GET(self):
        gateway, route = self.server, self.path.partition("?")[0]
        if route in gateway.hanging:
            gateway.closed.wait()
        elif route in gateway.failing:
            self.send_error(502)
        else:
            headers = {"Authorization": self.headers.get("Authorization", "none"), "Connection": "close"}
            answer = gateway.http.get(gateway.upstream.url + self.path, headers=headers)
            self.send_response_only(answer.status_code)
            for header in answer.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(answer.content)

    def log_message(self, *_):
        pass


class Dashboard:
    def __init__(self, browser, url, real_clock=False):
        self.browser, self.run = browser, browser.execute_script
        source = "" if real_clock else f"{{{_CLOCK}}}"
        script = browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": source})
        browser.get(f"{url}/dashboard")
        browser.execute_cdp_cmd("Page.removeScriptToEvaluateOnNewDocument", script)
        self.wait(0)

    def wait(self, seconds, answering=("stats", "doctor")):
        """Moves the page's clock, and lets the answers arrive at least every two of its seconds."""
        for step in [2] * (seconds // 2) + [seconds % 2]:
            self.run("window.advance?.(arguments[0])", 1000 * step)
            wait_for(lambda: self.run("return arguments[0].every((name) => !feeds[name].request)", answering))

    def show(self, period):
        Select(self.browser.find_element("id", "window")).select_by_value(period)
        self.wait(0)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.innerText)"
        return [text.replace("\xa0", " ") for text in self.run(script, selector)]

    def text(self, selector):
        return "\n".join(self.texts(selector))

    def figures(self):
        return dict(zip(self.texts("#figures dt"), self.texts("#figures .figure"), strict=True))

    def ages(self, feed):
        return set(self.texts(f"[data-feed={feed}] .age"))

    def proposers(self):
        return {row["name"]: row for row in self.run(_ROWS, "#proposers")}

    def breakdown(self, title):
        return {row["name"]: row for row in self.run(_ROWS, "#breakdowns") if row["group"] == title}
