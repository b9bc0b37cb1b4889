"""Starts that must fail, and placement on a cluster that declares GPUs."""

import json
import shutil
import sys
import time

import psutil

from tests.support.server import BIN, Process, Server, free_port, wait_for


def test_serve_run_reports_a_bad_config_once(tiny):
    with Server({"model": tiny(), "tensor_parallel_size": 3}, command="serve") as server:
        wait_for(lambda: "does not divide the 4 attention heads" in server.console, 120)
        code = "from ray import serve; print(serve.status().applications['outrider'].status.value)"
        wait_for(lambda: server.run_python(code).strip().endswith("DEPLOY_FAILED"))
        assert server.console.count("Importing application") == 1


def test_outrider_serve_exits_when_a_worker_cannot_load(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with Server({"model": str(folder)}) as server:
        assert server.process.wait(180) == 1
        assert server.console.count("model.safetensors) cannot be read") == 1
        assert "Traceback" not in server.console
        wait_for(lambda: not server.family(), 30)


def test_outrider_serve_starts_on_a_busy_machine(tiny):
    def proxies():
        return [each for each in server.family() if each.name().startswith("ray::ProxyActor")]

    with Server({"model": tiny()}) as server:
        proxy = wait_for(proxies, 120)[0]
        proxy.suspend()
        time.sleep(7)  # Serve's own patience is 5 s
        proxy.resume()
        assert psutil.Process(server.ready().pids("target")[0]).nice() == psutil.Process().nice()
        assert proxy.is_running()


def test_outrider_serve_exits_without_the_gpus_that_it_needs(tiny):
    with Process(CUDA_VISIBLE_DEVICES="").start(
        BIN / "outrider", "serve", tiny(), "--device", "cuda", "--port", free_port()
    ) as run:
        assert run.process.wait(180) == 1
        assert "Error: This config needs 1 GPU (1 for the target), but the cluster has 0" in run.console
        assert "Traceback" not in run.console


_PLACE = """
import json, sys, ray
from app.config import ServerConfig
from app.resolve import resolve
from deployments import placement
from deployments.draft_worker import DraftWorker
from deployments.target import place_ranks
from engine.errors import ConfigError

ray.init("local", num_gpus=3, include_dashboard=False, log_to_driver=False)
args = {"model": sys.argv[1], "tensor_parallel_size": 2, "speculative_config": {"model": sys.argv[1]}}
config = ServerConfig.parse(args)
_, ranks = place_ranks(resolve(config)[0])
resources = placement.bundle(config.speculative_config[0])
draft = ray.remote(DraftWorker).options(**placement.actor_options(resources))
sites = ray.get([actor.locate.remote(None) for actor in [*ranks, draft.remote()]])
try:
    resolve(ServerConfig.parse(args | {"num_replicas": 2}))
except ConfigError as error:
    print(json.dumps([[site.gpus for site in sites], sites[0].contends_with(sites[2]), str(error)]))
"""


def test_the_draft_and_each_rank_take_a_gpu_of_their_own(tiny):
    with Process() as run:
        run.environment.pop("CUDA_VISIBLE_DEVICES", None)
        assert run.start(sys.executable, "-c", _PLACE, tiny()).process.wait(180) == 0
        gpus, contending, error = json.loads(
            next(line for line in run.console.splitlines() if line.startswith("[["))
        )
    assert (sorted(gpus), contending) == ([["0"], ["1"], ["2"]], False)
    assert "needs 5 GPU (4 for the target, 1 for draft_model:" in error
