"""Starts that must fail, and placement on a cluster that declares GPUs."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

from app.http.exchange import WINDOW_BYTES
from deployments.placement import Placement
from deployments.target.rank import local_gpus
from engine.device.batch_limits import gpu_limits
from engine.host.threads import THREAD_ENVIRONMENT
from tests.support import network_guard
from tests.support.server import BIN, Process, Server, free_port, wait_for


def test_serve_run_reports_a_bad_config_once(tiny):
    with Server({"model": tiny(), "tensor_parallel_size": 3}, command="serve") as server:
        wait_for(lambda: "does not divide the 4 attention heads" in server.console, 120)
        code = "from ray import serve; print(serve.status().applications['outrider'].status.value)"
        wait_for(lambda: server.run_python(code).strip().endswith("DEPLOY_FAILED"))
        assert server.console.count("Importing application") == 1


def test_outrider_serve_exits_when_a_worker_cannot_load(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"cut short")
    with Server({"model": str(folder)}) as server:
        assert server.process.wait(180) == 1
        assert server.console.count("model.safetensors) cannot be read") == 1
        assert "Traceback" not in server.console
        wait_for(lambda: not server.family(), 30)


@pytest.fixture(scope="module")
def started(tiny, tmp_path_factory):
    """One start on a busy machine, from a folder with modules that are named as ours and Python's are."""

    def fresh_home(server):
        (server.home / "ray_bootstrap_config.yaml").unlink()
        network_guard.install(server)

    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("start") / "model")
    with Server({"model": str(folder)}, prepare=fresh_home, OUTRIDER_API_KEY="key") as server:
        (server.home / "app").mkdir()
        for name in ("app/__init__.py", "engine.py", "tokenizers.py"):
            (server.home / name).write_text("raise SystemExit('The wrong module was imported.')")
        proxy = wait_for(server.proxies, 120)[0]
        proxy.suspend()
        wait_for(lambda: not server.planners(), 120)
        (folder / "tokenizer.json").unlink()  # Serve's builder has yet to run, and must not need it
        time.sleep(7)  # Serve's own patience is 5 s
        proxy.resume()
        server.ready().first_proxy = proxy
        yield server


def test_outrider_serve_starts_on_a_busy_machine_and_plans_only_once(started):
    assert psutil.Process(started.pids("target")[0]).nice() == psutil.Process().nice()
    assert started.first_proxy.is_running()


def test_the_modules_of_the_working_folder_do_not_hide_ours(started):
    assert started.ask("a", max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4


def test_a_start_says_how_far_it_has_got_and_nothing_else(started):
    wait_for(lambda: "is ready at" in started.console)
    stages = [
        "Reading the config",
        "Starting Ray.",
        "Starting Serve.",
        "Loading the target",
        "The target is loaded",
    ]
    places = [started.console.index(each) for each in [*stages, f"Outrider is ready at {started.url}\n"]]
    assert places == sorted(places)
    assert not re.search(r"Warning|INFO \d{4}|\tINFO|Traceback", started.console), started.console


def test_only_the_health_routes_and_serves_list_of_routes_need_no_key(started):
    paths = ["/health", "/-/healthz", "/-/routes", "/-/other", "/v1/models", "/stats", "/metrics"]
    answers = {path: httpx.get(started.url + path, trust_env=False) for path in paths}
    assert [each.status_code for each in answers.values()] == [200] * 3 + [401] * 4
    assert answers["/-/routes"].json() == {"/": "outrider"}
    assert started.http.get("/v1/models/other").status_code == 404


def test_ray_tries_to_reach_no_other_host_and_needs_no_file_in_the_home_for_that(started):
    guarded, attempts = network_guard.read(started)
    pythons = {each.pid for each in started.family() if "python" in each.exe()}
    assert len(pythons) > 8 and pythons <= guarded
    assert attempts == []
    assert not [each for each in started.family() if "dashboard.py" in " ".join(each.cmdline())]
    assert not list(started.home.glob("*bootstrap*"))


def test_a_reply_of_many_windows_passes_the_proxy_whole(started):
    body = {"prompt": [1], "max_tokens": 200, "ignore_eos": True, "logprobs": 20, "n": 8}
    response = started.http.post("/v1/completions", json=body)
    assert len(response.content) > 4 * WINDOW_BYTES
    assert [len(choice["logprobs"]["tokens"]) for choice in response.json()["choices"]] == [200] * 8
    assert "without Outrider's middleware" not in started.console


def test_while_a_rank_cannot_come_back_requests_are_told_why(started):
    expected, weights = started.text("a", max_tokens=8), Path(started.args["model"], "model.safetensors")
    hidden = weights.rename(weights.with_suffix(".hidden"))
    try:
        weights.write_bytes(b"cut short")
        os.kill(started.pids("target")[0], signal.SIGKILL)
        waiting, new = started.post("a", max_tokens=8), started.post("a", stream=True)
        for response in (waiting, new):
            assert response.status_code == 503
            assert "model.safetensors" in response.json()["error"]["message"]
        assert not started.healthy()
    finally:
        hidden.rename(weights)
    wait_for(started.healthy, 180)
    assert started.text("a", max_tokens=8) == expected


def test_a_server_that_is_stopping_answers_503(started):
    def ask(path):
        with contextlib.suppress(httpx.TransportError):
            return started.http.get(path).status_code

    started.process.terminate()
    statuses = set()
    while started.process.poll() is None:
        statuses |= {ask("/health"), ask("/v1/models")}
        time.sleep(0.05)
    assert statuses - {200, None} == {503}
    assert started.process.returncode == 0 and "Traceback" not in started.console
    last_lines = started.console.partition("Finishing the requests under way")[2].splitlines()[1:]
    assert [line for line in last_lines if not re.search(r"\bINFO \d\d-\d\d ", line)] == []


def test_outrider_serve_exits_without_the_gpus_that_it_needs(tiny):
    with Process(CUDA_VISIBLE_DEVICES="").start(
        BIN / "outrider", "serve", tiny(), "--device", "cuda", "--port", free_port()
    ) as run:
        assert run.process.wait(180) == 1
        assert "Error: This config needs 1 GPU (1 for the target), but the cluster has 0" in run.console
        assert "Traceback" not in run.console


_PLACE = """
import json, sys, ray
from app.config.vllm_arguments import parse_server_config
from app.plan.cluster_fit import resolve
from deployments import internals, placement
from deployments.draft.worker import DraftWorker
from deployments.target.supervisor import place_ranks
from engine.errors import ConfigError

def place(target, draft):
    model = {"model": sys.argv[1]}
    config = parse_server_config(model | target | {"speculative_config": model | draft})
    try:
        resolved = resolve(config).resolved
    except ConfigError as error:
        return str(error)
    group, ranks = place_ranks(resolved)
    places = ray.get([rank.locate.remote(None) for rank in ranks])
    (options, _), = resolved.drafts
    if options.colocated:
        ray.util.remove_placement_group(group)
        return {"inside": [resolved.hardware.gpu_fraction, options.gpu_fraction]}
    resources = placement.bundle(options)
    worker = ray.remote(DraftWorker).options(**placement.actor_options(resources)).remote()
    own = ray.get(worker.locate.remote(None), timeout=100)
    ray.kill(worker)
    ray.util.remove_placement_group(group)
    return {
        "ranks": sorted(each.gpus[0] for each in places),
        "draft": own.gpus[0],
        "shares": [resolved.hardware.gpu_fraction, resources["GPU"]],
        "contending": own.contends_with(places[0]),
    }

results = {}
for gpus, cases in json.loads(sys.argv[2]).items():
    with internals.without_dashboard_and_autoscaler():
        ray.init("local", num_gpus=int(gpus), include_dashboard=False, log_to_driver=False)
    results |= {name: place(*case) for name, case in cases.items()}
    ray.shutdown()
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def placed(tiny):
    """Where the ranks and the draft go, or the error, for each case on clusters of 1, 2 and 3 GPUs."""
    two, half, fifth = {"tensor_parallel_size": 2}, {"gpu_fraction": 0.5}, {"gpu_fraction": 0.2}
    cases = {
        1: {"one GPU": ({}, {}), "one GPU, two processes": ({}, {"colocate": False})},
        2: {
            "default": (two, {"colocate": False}),
            "halves": (two | half, half),
            "fifth": (two | fifth, {"colocate": False}),
            "replicas of fifths": (two | fifth | {"num_replicas": 2}, fifth),
            "large draft": (two | fifth, {"gpu_fraction": 0.7}),
        },
        3: {"apart": (two, {}), "replicas": (two | {"num_replicas": 2}, {})},
    }
    with Process() as run:
        run.environment.pop("CUDA_VISIBLE_DEVICES", None)
        assert run.start(sys.executable, "-c", _PLACE, tiny(), json.dumps(cases)).process.wait(300) == 0
        return json.loads(next(line for line in run.console.splitlines() if line.startswith('{"one')))


def test_the_draft_and_each_rank_take_a_gpu_of_their_own(placed):
    apart = placed["apart"]
    assert sorted([*apart["ranks"], apart["draft"]]) == ["0", "1", "2"]
    assert (apart["shares"], apart["contending"]) == ([1, 1], False)
    assert "needs 5 GPU (4 for the target, 1 for draft_model:" in placed["replicas"]


def test_on_a_machine_with_one_gpu_the_draft_shares_it(placed):
    assert placed["one GPU"] == {"inside": [0.5, 0.5]}
    apart = placed["one GPU, two processes"]
    assert apart == {"ranks": ["0"], "draft": "0", "shares": [0.5, 0.5], "contending": True}


def test_ranks_get_different_gpus_whatever_their_fraction(placed):
    for case, fraction in {"default": 0.501, "halves": 0.5, "fifth": 0.2}.items():
        assert (placed[case]["ranks"], placed[case]["shares"][0]) == (["0", "1"], fraction)
    assert "That takes 4 GPUs, but the cluster has 2" in placed["replicas of fifths"]
    assert "1 for workers that take more than half of one" in placed["large draft"]


def test_a_rank_sees_the_gpus_of_its_group_on_its_own_node():
    places = [
        Placement(node, "", 0, "cuda", (gpu,), frozenset(), 1) for node, gpu in ("a5", "b0", "a2", "a2")
    ]
    seen = [local_gpus(places, rank) for rank in range(4)]
    assert seen == [(["5", "2"], 0), (["0"], 0), (["5", "2"], 1), (["5", "2"], 1)]


@pytest.mark.parametrize(
    ("name", "gibibytes", "limits"),
    [
        ("NVIDIA H100 80GB HBM3", 79, (1024, 8192)),
        ("NVIDIA A100-SXM4-80GB", 79, (256, 2048)),
        ("NVIDIA L4", 22, (256, 2048)),
        ("NVIDIA B200", 178, (1024, 16384)),
    ],
)
def test_batch_limits_follow_the_gpu(name, gibibytes, limits):
    assert gpu_limits(name, gibibytes << 30) == limits


def test_a_worker_sets_how_long_its_threads_spin_before_it_imports_torch():
    code = """
import os, sys
from unittest import mock
from deployments import placement
from deployments.draft import trainer_worker, worker
from deployments.target import rank
with mock.patch.object(placement.Placement, "here"):
    placement.prepare_worker(None)
print("torch" in sys.modules, os.environ["GOMP_SPINCOUNT"])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False", THREAD_ENVIRONMENT["GOMP_SPINCOUNT"]]
