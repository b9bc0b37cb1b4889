"""Real deployments, each on a Ray cluster of its own that reaches nothing but loopback."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import pytest
import yaml
from huggingface_hub.constants import HF_HOME

from outrider.process import first_free_port

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
# Each test worker has its own, between Ray's workers' ports and those that the system hands out.
_FIRST_PORT = 20000 + 200 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 200))


def free_port():
    """It stays free while a cluster starts, whose processes take ports from the system."""
    return first_free_port(itertools.islice(_PORTS, 200))


def private_environment(home):
    # Without this file, a Ray that we do not start ourselves asks the metadata addresses of three clouds.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    inherited = {
        k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy") and k != "RAY_ADDRESS"
    }
    return inherited | {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "HF_HOME": HF_HOME,
        "HF_HUB_OFFLINE": "1",
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}',  # so one thread for each model: tests run side by side
        "PYTHONPATH": str(ROOT),
    }


def alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def wait_for(condition, seconds=60):
    """A costly condition is checked less often, or it would take the cores from what it waits for."""
    deadline = (began := time.monotonic()) + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(min(max(0.1, 10 * (time.monotonic() - began)), 1))
        began = time.monotonic()
    return result


class Process:
    """A command in a private home. Closing it ends everything that it started."""

    def __init__(self, **environment):
        self.home = Path(tempfile.mkdtemp(prefix="o", dir="/tmp"))  # Ray's socket paths must be short
        self.process = None
        self.environment = private_environment(self.home) | environment

    def start(self, *command):
        with (self.home / "console").open("w") as console:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env=self.environment,
                cwd=self.home,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )
        return self

    def update(self, *words):
        """Runs `outrider update` as the same user would in another shell."""
        command = [BIN / "outrider", "update", *map(str, words)]
        return subprocess.run(
            command, env=self.environment, cwd=self.home, capture_output=True, text=True, timeout=300
        )

    @property
    def console(self):
        return (self.home / "console").read_text()

    def family(self):
        members = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    members.append(process)
        return members

    def close(self):
        while self.process and (family := self.family()):
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)
            time.sleep(0.1)
        if self.process:
            self.process.wait()
        shutil.rmtree(self.home, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind and self.process:
            print(self.console[-6000:])
        self.close()


def serve_config(args, port, **application):
    entry = {"name": "outrider", "import_path": "app.main:build", "args": args} | application
    return {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [entry]}


class Client:
    """Requests to the server at `self.http`."""

    def healthy(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health", timeout=5).status_code == 200

    def stats(self):
        return self.http.get("/stats").raise_for_status().json()

    def pids(self, role):
        return [actor["pid"] for actor in self.stats()["actors"] if actor["role"] == role]

    def idle(self):
        stats = self.stats()
        drafts = [actor["held_blocks"] for actor in stats["actors"] if actor["role"] == "draft"]
        requests = stats["requests"]
        return not any([stats["kv_cache"]["held_blocks"], *drafts, requests["running"], requests["waiting"]])

    @contextlib.contextmanager
    def abandoned(self, bodies):
        """Sends these completions, and hangs up on all of them when the block ends."""
        key, url = self.http.headers.get("Authorization", "none"), self.http.base_url
        with contextlib.ExitStack() as clients:
            for body in map(json.dumps, bodies):
                head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: {key}\r\n"
                client = clients.enter_context(socket.create_connection((url.host, url.port)))
                client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            yield

    def post(self, prompt, **fields):
        route, body = _request(prompt, fields)
        return self.http.post(route, json=body)

    def ask(self, prompt, **fields):
        """A completion of a text or of token ids, or a chat's answer to a list of messages."""
        response = self.post(prompt, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def text(self, prompt, **fields):
        return self.ask(prompt, **fields)["choices"][0]["text"]

    def plain(self, prompt, **fields):
        return self.text(prompt, **fields | {"speculation": {"num_speculative_tokens": 0}})

    def stream(self, prompt, **fields):
        route, body = _request(prompt, {"stream": True, "stream_options": {"include_usage": True}} | fields)
        with self.http.stream("POST", route, json=body) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))


class Server(Process, Client):
    def __init__(self, args, command="outrider", prepare=lambda server: None, **environment):
        """`prepare` may change its home and its environment before it starts."""
        super().__init__(**environment)
        prepare(self)
        self.args, self.port = args, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        key = environment.get("OUTRIDER_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, timeout=200, headers=headers, trust_env=False)
        config = serve_config(args, self.port)
        if command == "serve":  # The shipped config has these for `serve run`.
            config["controller_options"] = yaml.safe_load((ROOT / "config.yaml").read_text())[
                "controller_options"
            ]
        (self.home / "config.yaml").write_text(yaml.safe_dump(config))
        serve_run = (BIN / "serve", "run", "--address", "local")
        self.start(*(serve_run if command == "serve" else (BIN / "outrider", "serve")), "config.yaml")

    def ready(self):
        try:
            wait_for(lambda: self.process.poll() is not None or self.healthy(), 240)
            assert self.process.poll() is None
        except BaseException:
            self.__exit__(True)
            raise
        return self

    def _processes(self, matches):
        found = []
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                found += [process] * matches(process)
        return found

    def replicas(self, deployment):
        """The process ids of one of the application's Serve deployments."""
        name = f"outrider:{deployment}"
        return [each.pid for each in self._processes(lambda process: name in " ".join(process.cmdline()))]

    def planners(self):
        """The forked children of `outrider serve`, which read the model's config and tokenizer."""
        parent = psutil.Process(self.process.pid)
        return self._processes(lambda process: process != parent and process.cmdline() == parent.cmdline())

    def proxies(self):
        return self._processes(lambda process: process.name().startswith("ray::ProxyActor"))

    def change_proposers(self, proposers):
        done = self.update("--speculative-config", json.dumps(proposers))
        assert done.returncode == 0, done.stderr

    def refused_change(self, proposers):
        """The error with which `outrider update` ends."""
        done = self.update("--speculative-config", json.dumps(proposers))
        assert (done.returncode, done.stdout) == (1, "") and "Traceback" not in done.stderr, done
        return done.stderr.splitlines()[-1]

    def deploy_proposers(self, proposers):
        """As KubeRay does, by a new Serve config. It does not wait for the outcome."""
        override = {"name": "Draft", "user_config": {"speculative_config": proposers}}
        config = serve_config(self.args, self.port, deployments=[override])
        self.run_python(
            f"from deployments.serve_internals import *; deploy(ServeDeploySchema.model_validate({config}))"
        )

    def run_python(self, code):
        """Runs code in a process that is connected to this server's cluster, and returns its output."""
        # By its address: "auto" would take any cluster on this machine.
        raylet = next(process for process in self.family() if process.name() == "raylet")
        address = next(arg for arg in raylet.cmdline() if arg.startswith("--gcs-address=")).partition("=")[2]
        prelude = f"import ray; ray.init({address!r}, namespace='serve', log_to_driver=False)\n"
        done = subprocess.run(
            [sys.executable, "-c", prelude + code], env=self.environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout


def _request(prompt, fields):
    chat = isinstance(prompt, list) and isinstance(prompt[0], dict)
    body = {"messages" if chat else "prompt": prompt, "temperature": 0} | fields
    return "/v1/chat/completions" if chat else "/v1/completions", body


def joined(chunks):
    return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


def speculation(response):
    return response["metrics"]["speculative_decoding"]


def accepted(response):
    return speculation(response)["num_accepted_draft_tokens"]


def program(name):
    """The path of a program that some tests need. docs/development.md says where to get each."""
    found = shutil.which(name, path=f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return found or pytest.skip(f"{name} is not installed")
