"""The doctor and Prometheus on a real server, whose draft has several flaws."""

import json
import re
import shutil
import subprocess

import httpx
import pytest
import torch.nn.functional as F
import yaml
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from app.cli.main import main
from app.doctor.server import diagnose_server
from tests.support.models import random_prompts
from tests.support.server import ROOT, Process, Server, free_port, program, wait_for

KEY = "secret"
MONITORING = ROOT / "k8s" / "monitoring"
UNKNOWN = range(200, 212)  # tokens that the draft has never seen
WIDE = 1 << 18


def variant(source, folder, config, change):
    shutil.copytree(source, folder)
    save_file(
        {key: change(key, value) for key, value in load_file(folder / "model.safetensors").items()},
        folder / "model.safetensors",
    )
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return str(folder)


def padded(key, weight):
    """Zeros change no answer, but must be read: the target is then slow, as a real one is."""
    extra = WIDE - 128
    return F.pad(weight, (0, extra) if "down" in key else (0, 0, 0, extra)) if ".mlp." in key else weight


def flawed(key, weight):
    """Too sure of itself, which shows only in sampling, and wrong after some tokens."""
    if "embed" in key:
        weight[UNKNOWN] = weight[:12].clone()
    return weight * 8 if "lm_head" in key else weight


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder, small = tmp_path_factory.mktemp("flawed"), tiny("mistral", sliding_window=None)
    target = variant(small, folder / "target", {"intermediate_size": WIDE}, padded)
    # As slow as the target. If it were always right too, it would be on the verge of paying.
    slow = tiny("mistral", sliding_window=None, noise=0.1)
    proposers = [
        {"name": "good", "model": variant(small, folder / "draft", {"sliding_window": 128}, flawed)},
        {"name": "stranger", "model": tiny(seed=1)},
        {"name": "slow", "model": variant(slow, folder / "slow", {"intermediate_size": WIDE}, padded)},
    ]
    with Server(
        {"model": target, "dtype": "float32", "speculative_config": proposers}, OUTRIDER_API_KEY=KEY
    ).ready() as server:
        yield server


def ask(server, prompt="Once upon", tokens=80, method="good", depth="auto", tag=None, **fields):
    wish = {"method": method, "num_speculative_tokens": depth, "tag": tag}
    fields = {"logit_bias": dict.fromkeys(UNKNOWN, -50)} | fields
    return server.ask(prompt, max_tokens=tokens, ignore_eos=True, seed=1, speculation=wish, **fields)


def diagnose(server, *requests):
    earlier = server.stats()
    for request in requests:
        ask(server, **request)
    return diagnose_server(server.stats(), earlier)


def causes(diagnosis):
    return [finding.cause for finding in diagnosis.findings]


def test_an_idle_server_has_too_little_data_and_a_healthy_one_gets_no_warning(server):
    def doctor(*more):
        return CliRunner().invoke(main, ["doctor", server.url, *more], env={"OUTRIDER_API_KEY": KEY})

    assert "too little data" in doctor().stdout
    for prompt, tag in (("Once upon", "stories"), ("def f(x):", "code"), ("Dear all,", None)):
        ask(server, prompt, 110, tag=tag)
    diagnosis = json.loads(doctor("--json").stdout)
    assert (diagnosis["findings"], diagnosis["pays"], diagnosis["recommended_num_speculative_tokens"]) == (
        [],
        True,
        "auto",
    )
    assert diagnosis["mean_acceptance_length"] > 2
    assert "too little data" in doctor("--watch", "1").stdout
    assert "needs the right key" in doctor("--api-key", "wrong").stderr


def test_a_depth_that_is_too_large(server):
    """Which depth is best depends on this machine's times. test_doctor.py checks it on a scripted clock."""
    large = diagnose(server, {"depth": 24, "tokens": 110, "temperature": 0.1})
    assert causes(large) == ["depth_too_large"] and large.recommended_num_speculative_tokens in ("auto", 0)


@pytest.mark.parametrize(
    ("cause", "request_"),
    [
        ("high_temperature", {"temperature": 1.4}),
        ("long_context", {"prompt": "0123456789 " * 40 + "and so on, " * 12}),
        ("random_prompts", {"prompt": list(random_prompts(1, 60, 60)[0]), "tokens": 60}),
        ("weak_category", {"tag": "runes", "logit_bias": dict.fromkeys(UNKNOWN, 50)}),
    ],
)
def test_a_kind_of_request_that_is_guessed_badly(server, cause, request_):
    diagnosis = diagnose(server, {"depth": 3, "tag": "usual"}, request_ | {"depth": 3})
    assert [each for each in causes(diagnosis) if not each.startswith("depth")] == [cause]
    # The gain for long contexts is a loss that this machine has timed. test_doctor.py checks its size.
    least_gain = 1 if cause == "long_context" else 1.2
    assert cause == "random_prompts" or diagnosis.findings[0].predicted_gain > least_gain


def test_a_draft_that_does_not_match(server):
    diagnosis = diagnose(server, {"method": "stranger", "depth": 3})
    assert (sorted(causes(diagnosis)), diagnosis.pays) == (["depth_too_large", "draft_mismatch"], False)
    assert diagnosis.recommended_num_speculative_tokens in ("auto", 0)


def test_a_draft_that_is_too_slow(server):
    assert causes(diagnose(server, {"method": "slow", "tokens": 150})) == ["draft_too_slow"]


def test_a_high_load_is_not_blamed_on_the_guesses(server):
    """Whether it is too high depends on this machine's times. test_doctor.py has it on a scripted clock."""
    diagnosis = diagnose(server, {"prompt": "a", "n": 48, "tokens": 16})
    assert diagnosis.speedup_is_measured and causes(diagnosis) in ([], ["load_too_high"], ["little_to_gain"])
    assert all(each.setting["num_replicas"] > 1 for each in diagnosis.findings if each.setting)


def test_promtool_passes_the_metrics_the_rules_and_the_scrape_config(server):
    def promtool(*args, input=None):
        return subprocess.run(
            [program("promtool"), "check", *args], input=input, capture_output=True, text=True
        )

    problems = promtool("metrics", input=server.http.get("/metrics").text).stderr.splitlines()
    assert [
        line for line in problems if not re.fullmatch(r"vllm:\S+ metric names should not contain ':'", line)
    ] == []
    assert promtool("rules", MONITORING / "alerts.yaml").returncode == 0
    assert promtool("config", "--syntax-only", MONITORING / "prometheus.yaml").returncode == 0


def test_prometheus_scrapes_it_and_every_query_returns_data(server):
    config, port = yaml.safe_load((MONITORING / "prometheus.yaml").read_text()), free_port()
    config |= {"global": {"scrape_interval": "500ms"}, "rule_files": [str(MONITORING / "alerts.yaml")]}
    config["scrape_configs"][0] |= {
        "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}],
        "authorization": {"credentials": KEY},
    }
    panels = json.loads((MONITORING / "grafana.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$model", ".*").replace("$__rate_interval", "5m")
        for p in panels
        for target in p["targets"]
    ]
    rules = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
    queries += [re.sub(r"(<|>|==) [\d.]+", ">= 0", rule["expr"]) for rule in rules]
    queries = [query for query in queries if "outrider_learning_" not in query]  # nothing learns here
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)

    def has_data(query):
        try:
            response = http.get("/api/v1/query", params={"query": query})
        except httpx.TransportError:
            return False
        return response.is_success and any(
            each["value"][1] != "NaN" for each in response.json()["data"]["result"]
        )

    with Process() as prometheus:
        (prometheus.home / "config.yaml").write_text(yaml.safe_dump(config))
        prometheus.start(
            program("prometheus"),
            "--config.file=config.yaml",
            "--storage.tsdb.path=data",
            f"--web.listen-address=127.0.0.1:{port}",
        )
        wait_for(lambda: has_data("up == 1"))
        for _ in range(2):
            ask(server, tag="scraped", depth=3)
        wait_for(lambda: all(map(has_data, queries)), 20)
