"""The page in a real browser, on the real HTTP API and router."""

import re
from dataclasses import replace

import pytest

from engine.samples import LearningStatus
from tests.support.curves import CURVE, LEARNED
from tests.support.dashboard import Dashboard, Gateway, ScriptedServer
from tests.support.server import wait_for

KEY = "secret"
MARKUP = "<img src=x onerror=\"document.title='run'\">"
LONG_TAG = "W" * 64

# WCAG's ratio for each piece of text, and for each bar, against the nearest background behind it.
CONTRASTS = """
const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
const luminance = (colour) => channels(colour).slice(0, 3).map((value) => value / 255)
  .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4))
  .reduce((total, value, index) => total + value * [0.2126, 0.7152, 0.0722][index], 0);
function behind(node) {
  const colour = getComputedStyle(node).backgroundColor;
  return channels(colour)[3] === 0 ? behind(node.parentElement) : colour;
}
function contrast(...colours) {
  const [dark, light] = colours.map(luminance).sort((a, b) => a - b);
  return (light + 0.05) / (dark + 0.05);
}
const shown = [...document.querySelectorAll("body *")].filter((node) => node.checkVisibility());
const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
return {
  page: luminance(behind(document.body)),
  faded: shown.filter((node) => getComputedStyle(node).opacity !== "1").length,
  text: shown.filter(hasText)
    .map((node) => [contrast(getComputedStyle(node).color, behind(node)), node.innerText]),
  bars: [...document.querySelectorAll(".fill")]
    .map((bar) => contrast(behind(bar), behind(bar.parentElement))),
  inks: [...document.querySelectorAll(".ink")]
    .map((ink) => contrast(getComputedStyle(ink).stroke, behind(ink))),
};
"""
# Each word other than a user's, and whether it is on one line and within its cell or card.
WORDS = """
const words = [], texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
while (texts.nextNode()) {
  const node = texts.currentNode, parent = node.parentElement;
  if (parent.closest(".name") || !node.data.trim()) continue;
  const box = parent.closest("td, th, #figures > div, section").getBoundingClientRect();
  for (const word of node.data.matchAll(/[\\w.,%\\u00a0]+/g)) {
    const range = new Range();
    range.setStart(node, word.index);
    range.setEnd(node, word.index + word[0].length);
    const [first, ...more] = range.getClientRects();
    words.push([word[0], !more.length && first.left >= box.left - 1 && first.right <= box.right + 1]);
  }
}
return words;
"""
# The middle of each such thing in the curve, in the units of the labels on its axes.
PLACES = """
const middle = (node) => {
  const box = node.getBoundingClientRect();
  return [box.left + box.width / 2, box.top + box.height / 2];
};
const all = (selector) => [...document.querySelectorAll(`.curve ${selector}`)];
function reading(labels, anchors, side) {
  const [low, high] = [labels[0], labels.at(-1)].map((each) => Number(each.textContent));
  const [from, to] = [anchors[0], anchors.at(-1)].map((each) => middle(each)[side]);
  return (node) => low + ((high - low) * (middle(node)[side] - from)) / (to - from);
}
const across = all("[text-anchor=middle]");
const x = reading(across, across, 0), y = reading(all("[text-anchor=end]"), all(".grid"), 1);
return all(arguments[0]).map((node) => [x(node), y(node)]);
"""


@pytest.fixture(scope="module")
def mixed(tiny):
    """Usual traffic, a little that is hot, some that is drafted far too deep, odd tags, and learning."""
    with ScriptedServer(tiny()) as server:
        server.send(5)
        server.send(1, tokens=10, tag=MARKUP)
        server.send(1, tokens=10, tag=LONG_TAG)
        server.accuracy = 0.3
        server.send(2, temperature=1.5)
        server.send(5, depth=16, tag="creative")
        server.learning[LONG_TAG] = LEARNED
        yield server


@pytest.fixture
def server(tiny):
    with ScriptedServer(tiny()) as server:
        yield server


@pytest.fixture
def gateway(mixed):
    with Gateway(mixed) as gateway:
        yield gateway


def test_the_figures_are_the_servers(browser, mixed):
    page, stats = Dashboard(browser, mixed.url), mixed.stats()
    total, figures = stats["speculation"], page.figures()
    assert 0 < total["num_accepted_tokens"] < total["num_draft_tokens"]
    assert (page.text("#status"), page.text("#model"), page.text("#trouble")) == ("Live", "tiny", "")
    assert figures["Speedup"] == f"{total['speedup']:.2f}x"
    assert figures["Acceptance length"] == f"{total['mean_acceptance_length']:.2f}"
    speed = stats["speed"]
    assert float(figures["Tokens/s"].replace(",", "")) == pytest.approx(speed["tokens_per_second"], abs=0.5)
    assert f"{speed['busy_tokens_per_second']:.1f} in all" in page.text("#figures")
    amount, unit = figures["Time to first token"].split()
    seconds = float(amount) / {"ms": 1000, "s": 1}[unit]
    assert seconds == pytest.approx(speed["time_to_first_token"]["mean"], abs=0.0005, rel=0.05)
    assert len(page.texts("#positions .value")) == 16
    assert "verify" in page.text("#phases")


def test_rows_that_lose_or_rest_on_few_rounds_say_so_in_words(browser, mixed):
    page = Dashboard(browser, mixed.url)
    tags, depths = page.breakdown("By tag"), page.breakdown("By depth asked for")
    marks = {name: row["marks"] for name, row in tags.items()}
    assert marks == {
        "untagged": [],
        "creative": ["▼ loses"],
        MARKUP: ["few rounds"],
        LONG_TAG: ["few rounds"],
    }
    assert (depths["16"]["marks"], depths["auto"]["marks"]) == (["▼ loses"], [])
    assert int(depths["16"]["cells"][1].rstrip("%")) > 60
    assert sum(int(row["cells"][0]) for row in tags.values()) == mixed.stats()["speculation"]["num_rounds"]


def test_on_a_phone_the_worst_tags_come_first_under_their_headings_and_are_told_apart(browser, server):
    size = {"width": 390, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    for number, tag in enumerate(["qa", "qa ", "qa\u200b", "q a", "q  a", *"abcdefghijklmno"]):
        server.accuracy = 0.1 + 0.025 * (7 * number % 20)
        server.send(1, tokens=90, depth=3, tag=tag)
    page = Dashboard(browser, server.url)
    tags = page.breakdown("By tag")
    assert len(tags) == 20 and {"qa", "qa␣", "qa⟨U+200B⟩", "q a", "q␣␣a"} <= set(tags)
    speedups = [float(row["cells"][-1].rstrip("x")) for row in tags.values()]
    assert speedups == sorted(speedups) and speedups[0] < 1.2 < speedups[-1]
    page.run("window.scrollTo(0, document.body.scrollHeight)")
    table, head = (
        page.run("return document.querySelector(arguments[0]).getBoundingClientRect().top", part)
        for part in ("#breakdowns", "#breakdowns thead")
    )
    assert table < -100 and head == 0


def test_a_reload_keeps_the_period(browser, server):
    Dashboard(browser, server.url).show("10m")
    browser.refresh()
    assert browser.find_element("id", "window").get_property("value") == "10m"
    browser.get(f"{server.url}/dashboard?period=never")
    assert browser.find_element("id", "window").get_property("value") == "all"


def test_a_trainer_says_how_far_it_is_and_how_long_it_may_take(browser, mixed):
    progress = Dashboard(browser, mixed.url).text("#learners .progress")
    assert progress == "Pass 2: 48 of 160 requests done. The next trial ends after about 3 min of idle time."


def test_findings_come_in_the_doctors_order_with_their_values_and_whom_they_help(browser, mixed):
    page = Dashboard(browser, mixed.url)
    findings = mixed.http.get("/doctor", params={"period": "all"}).json()["findings"]
    assert findings[0]["cause"] == "depth_too_large"
    for shown, finding in zip(page.texts("#findings li"), findings, strict=True):
        assert finding["message"] in shown
        assert finding["advice"].replace("`", "") in shown
    depth, first = findings[0]["setting"]["num_speculative_tokens"], page.texts("#findings li")[0]
    assert re.search(rf"num_speculative_tokens .*{depth}.* take \d+%.* Overall", first)
    assert not re.search("Predicted gain|Nothing needs changing", page.text("main"))


def test_a_proposers_row_shows_only_what_it_contributed(browser, server):
    server.add_proposer("poor", 0.03)
    server.send(4, depth=2)
    rows, own = Dashboard(browser, server.url).proposers(), server.stats()["breakdowns"]["proposer"]
    assert 0 < 5 * own["poor"]["num_accepted_tokens"] < own["scripted"]["num_accepted_tokens"]
    for name, row in rows.items():
        assert row["cells"][:2] == [str(own[name][key]) for key in ("num_drafts", "num_accepted_tokens")]
    assert float(rows["poor"]["cells"][2]) < 1.2 < 1.8 < float(rows["scripted"]["cells"][2])
    assert (rows["poor"]["marks"], rows["scripted"]["marks"]) == (["rarely right", "▼ loses"], [])


def test_a_proposer_that_was_switched_off_keeps_its_row_and_says_why(browser, server):
    server.add_proposer("poor", 0.0)
    server.send(6, tokens=150)
    page = Dashboard(browser, server.url)
    rows = page.proposers()
    assert "switched off" in rows["poor"]["marks"]
    assert re.fullmatch(r"Left out of \d\d+% of its rounds, .*", rows["poor"]["notes"][0])
    assert "its guesses did not repay their cost" in page.text("#fallbacks")
    assert rows["scripted"]["marks"] == []


def test_a_dead_draft_is_shown_until_it_is_back(browser, server):
    server.send(2)
    page, down = Dashboard(browser, server.url), server.engine.router.target.down
    down.add("scripted")
    server.send(2)
    page.wait(2)
    assert page.proposers()["scripted"]["marks"] == ["✕ down now"]
    assert re.search(r"missed \d+ rounds: it was dead, restarting or late.", page.text("#fallbacks"))
    assert "scripted is down" in page.text("#findings")
    down.clear()
    page.wait(2)
    assert page.proposers()["scripted"]["marks"] == []
    server.engine.router.set_handles([])
    page.wait(2)
    assert page.proposers()["scripted"]["marks"] == ["removed"]


def test_a_draft_that_is_down_on_some_replicas_and_a_server_with_none(browser, server):
    server.other_replicas = [server.engine.router.describe()] * 2
    server.engine.router.target.down.add("scripted")
    page = Dashboard(browser, server.url)
    assert (page.proposers()["scripted"]["marks"], page.text("#trouble")) == (["✕ down now on 1 of 3"], "")
    server.reporting = False
    server.idle_for(10)
    page.wait(2)
    assert page.text("#trouble") == "No replica is reporting, so the server may not be serving."


def test_the_learning_curve_puts_each_trial_where_its_axes_say(browser, mixed):
    page = Dashboard(browser, mixed.url)
    for selector, figure, outcomes in (
        ("path.promoted", "candidate", {"promoted"}),
        ("path.copy", "candidate", {"declined", "deferred"}),
        ("line.noise", "candidate", {"promoted", "declined", "deferred"}),
        ("path.rolled_back", "serving", {"rolled_back"}),
        ("path.serving", "serving", {"promoted", "declined", "deferred", "confirmed"}),
    ):
        trials, places = [each for each in CURVE if each.outcome in outcomes], page.run(PLACES, selector)
        assert [x for x, _ in places] == pytest.approx([each.trained_on for each in trials], abs=1)
        assert [y for _, y in places] == pytest.approx([getattr(each, figure) for each in trials], abs=0.02)
    shown = page.text("#learning")
    assert "training a copy. Version 4 is serving, after 3 promotions and 1 rollback." in shown
    assert re.search(r"7 trials: Nov 1\d, 2023, .* to Nov 1\d, 2023", shown)
    assert page.texts("#learning tbody tr:first-child td") == ["160", "16", "2.62", "3.25", "±0.05"]
    assert page.texts("#learning tbody th")[2] == "Rolled back to the version before"
    page.show("1m")
    assert page.text("#learning") == shown


def test_the_learning_panel_is_there_only_while_a_proposer_learns(browser, server):
    page = Dashboard(browser, server.url)
    panel = browser.find_element("id", "learning")
    assert not panel.is_displayed()
    server.learning[MARKUP] = LearningStatus("down", error=MARKUP + 5 * LONG_TAG)
    server.learning["flat"] = LearningStatus(
        curve=(replace(CURVE[0], trained_on=0, serving=1, candidate=1, noise=0),)
    )
    page.wait(2)
    down, flat = page.texts("#learners article")
    assert down.count(MARKUP) == 2 and browser.find_elements("tag name", "img") == []
    assert all(words in down for words in ("The trainer is down.", "model as it came", "no trial yet"))
    assert "1 trial: " in flat and not re.search("NaN|undefined|Infinity", panel.get_property("innerHTML"))
    assert panel.get_property("scrollWidth") == panel.get_property("clientWidth")
    server.learning.clear()
    page.wait(2)
    assert not panel.is_displayed()


def test_the_whole_page_shows_one_period(browser, server):
    server.send(20, depth=3)
    server.idle_for(700)
    server.accuracy = 0.3
    server.send(2, depth=12, tag="slow")
    page = Dashboard(browser, server.url)
    for period, pays, tags in (("all", True, {"untagged", "slow"}), ("1m", False, {"slow"})):
        page.show(period)
        speedup = page.figures()["Speedup"]
        assert (float(speedup.rstrip("x")) > 1, "loses" not in page.text("#figures")) == (pays, pays)
        assert speedup in page.text("#summary")
        assert set(page.breakdown("By tag")) == tags
    server.idle_for(100)
    page.wait(2)
    assert set(page.figures().values()) == {"–", "0"}
    assert not re.search(r"\d\.\d\dx|NaN|undefined|null|Infinity", page.text("main"))


def test_figures_are_marked_within_seconds_when_stats_hangs(browser, gateway):
    page = Dashboard(browser, gateway.url)
    figures = page.figures()
    gateway.hanging.add("/stats")
    page.wait(4, answering=["doctor"])
    assert page.text("#status") == "Live"
    page.wait(1, answering=["doctor"])
    assert (page.text("#status"), page.text("#trouble")) == ("Partly stale", "/stats is not answering.")
    assert (page.ages("stats"), page.ages("doctor"), page.figures()) == ({"Stale: 5 s old"}, {""}, figures)
    gateway.hanging.clear()  # the request that hangs is never answered
    page.wait(22, answering=["doctor"])
    page.wait(0)
    assert (page.text("#status"), page.ages("stats")) == ("Live", {""})


def test_a_tab_that_was_hidden_calls_its_figures_stale_and_does_not_blame_the_server(browser, gateway):
    page = Dashboard(browser, gateway.url)
    page.run("Object.defineProperty(document, 'hidden', {value: true, configurable: true}); advance(600000)")
    gateway.hanging |= {"/stats", "/doctor"}
    page.run("delete document.hidden; document.dispatchEvent(new Event('visibilitychange'))")
    assert (page.text("#status"), page.text("#trouble")) == ("Stale", "")
    assert page.ages("stats") == page.ages("doctor") == {"Stale: 10 min old"}


@pytest.mark.parametrize(("failing", "other"), [("doctor", "stats"), ("stats", "doctor")])
def test_whatever_answers_is_shown(browser, gateway, failing, other):
    gateway.failing.add(f"/{failing}")
    page = Dashboard(browser, gateway.url)
    assert (page.text("#status"), page.text("#trouble")) == ("Partly stale", f"/{failing} answered 502.")
    assert (page.ages(failing), page.ages(other)) == ({"No answer"}, {""})
    assert {"stats": bool(page.figures()), "doctor": bool(page.texts("#findings li"))} == {
        failing: False,
        other: True,
    }


def test_a_restart_and_a_change_of_period_while_the_server_is_away(browser, tiny):
    with Gateway(None) as gateway:
        with ScriptedServer(tiny()) as gateway.upstream:
            gateway.upstream.send(3, tag="old")
            gateway.upstream.idle_for(100)
            gateway.upstream.send(1, tag="recent")
            page = Dashboard(browser, gateway.url)
        page.wait(2)
        assert (page.text("#status"), page.ages("doctor")) == ("Stale", {"Stale: 2 s old"})
        assert page.texts("#trouble p") == ["/stats cannot be reached.", "/doctor cannot be reached."]
        assert set(page.breakdown("By tag")) == {"old", "recent"}

        page.show("1m")
        assert (set(page.breakdown("By tag")), page.ages("stats")) == ({"recent"}, {"Stale: 2 s old"})
        assert page.text("#summary") == "There is no diagnosis of this period yet."

        with ScriptedServer(tiny()) as gateway.upstream:
            gateway.upstream.send(3, tag="new")
            page.wait(2)
            assert (page.text("#status"), set(page.breakdown("By tag"))) == ("Live", {"new"})
            assert page.figures()["Speedup"] in page.text("#summary")


def test_with_an_api_key_the_page_keeps_itself_live_until_the_key_changes(browser, tiny):
    with ScriptedServer(tiny(), api_key=KEY) as server, Gateway(server) as gateway:
        assert server.http.get("/dashboard").status_code == 401
        assert server.http.post("/v1/completions", json={"prompt": "a"}, auth=("", KEY)).status_code == 401
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        page = Dashboard(browser, gateway.url.replace("//", f"//anyone:{KEY}@"), real_clock=True)
        server.send(1, tag="later")
        wait_for(lambda: "later" in page.breakdown("By tag"))
        assert KEY not in browser.page_source
        with ScriptedServer(tiny(), api_key="another") as gateway.upstream:
            page.show("1m")
            wait_for(lambda: "/stats refused the API key. Reload" in page.text("#trouble"))
            # The page asks /doctor separately, and is only partly stale until that request is refused too.
            wait_for(lambda: page.text("#status") == "Stale")


def test_users_text_stays_text_and_nothing_comes_from_outside(browser, server):
    server.add_proposer(MARKUP, 0.5)
    server.proposer_error = MARKUP
    tags = {MARKUP, "__proto__", "<=1", "</script>"}
    for tag in tags:
        server.send(1, tag=tag)
    browser.get("about:blank")
    browser.get_log("browser")
    page = Dashboard(browser, server.url)
    assert set(page.breakdown("By tag")) == tags
    assert MARKUP in page.proposers()
    assert all(MARKUP in page.text(part) for part in ("#trouble", "#findings"))
    assert (browser.title, browser.find_elements("tag name", "img")) == ("Outrider", [])
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
    fetched = page.run("return performance.getEntriesByType('resource').map((each) => each.name)")
    assert set(fetched) == {f"{server.url}/stats", f"{server.url}/doctor?period=all"}


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_contrast_meets_wcag_aa(browser, gateway, scheme):
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    page = Dashboard(browser, gateway.url)
    for failing, status in ((set(), "Live"), ({"/stats", "/doctor"}, "Stale")):
        gateway.failing = failing
        page.wait(2)
        found = page.run(CONTRASTS)
        assert (found["page"] > 0.5, found["faded"]) == (scheme == "light", 0)
        assert {status, "▼ loses", "few rounds", "Warning"} <= {text for _, text in found["text"]}
        assert [(ratio, text) for ratio, text in found["text"] if ratio < 4.5] == []
        assert min(found["bars"]) >= 3 and min(found["inks"]) >= 3


@pytest.mark.parametrize("width", [390, 768, 1100])
def test_numbers_and_headings_stay_whole(browser, mixed, width):
    size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    page = Dashboard(browser, mixed.url)
    words = page.run(WORDS)
    assert {"Speedup", "Accepted", "rival", "200", page.figures()["Speedup"]} <= {word for word, _ in words}
    assert [word for word, whole in words if not whole] == []
    root = browser.find_element("tag name", "html")
    assert root.get_property("scrollWidth") == root.get_property("clientWidth") <= width
