"""`outrider serve --address` on a cluster where another team's applications run."""

import json
import sys
import threading

import httpx
import pytest
import yaml

from tests.support.server import BIN, Client, Process, free_port, wait_for

_TEAM = """
import json, os, sys, time, ray
from ray import serve
from deployments.serve_internals import ServeDeploySchema, deploy

@serve.deployment(ray_actor_options={"num_cpus": 0})
def pid():
    return os.getpid()

listed = pid.bind()

@ray.remote(num_cpus=0, resources={"seat": 1})
class Sitter: ...

def submit():
    entry = {"name": "listed", "route_prefix": "/listed", "import_path": "team:listed"}
    http = {"host": "127.0.0.1", "port": int(sys.argv[1])}
    deploy(ServeDeploySchema(http_options=http, applications=[entry]))

def statuses():
    return {name: [a.status.value, a.last_deployed_time_s] for name, a in serve.status().applications.items()}

if __name__ == "__main__":
    cluster = ray.init("local", include_dashboard=False, resources={"seat": 1}, namespace="serve")
    submit()
    serve.run(pid.bind())
    while statuses()["listed"][0] != "RUNNING":
        time.sleep(0.1)
    for turn in range(1000):
        while not os.path.exists(f"order{turn}"):
            time.sleep(0.05)
        with open("answer", "w") as answer:
            json.dump(eval(open(f"order{turn}").read()), answer, default=str)
        os.rename("answer", f"answer{turn}")
"""


class Team(Process):
    """It has `default` at / from `serve.run`, and `listed` at /listed from a config."""

    def __init__(self):
        super().__init__(RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S="60", RAY_worker_niceness="0")
        port, self._turn = free_port(), 0
        self.url = f"http://127.0.0.1:{port}"
        (self.home / "team.py").write_text(_TEAM)
        self.start(sys.executable, "team.py", port)

    def does(self, expression):
        (self.home / "order").write_text(expression)
        (self.home / "order").rename(self.home / f"order{self._turn}")
        answer, self._turn = self.home / f"answer{self._turn}", self._turn + 1
        wait_for(lambda: answer.exists() or self.process.poll() is not None, 240)
        assert answer.exists(), self.console
        return json.loads(answer.read_text())

    def pids(self):
        return [httpx.get(self.url + path, trust_env=False, timeout=60).text for path in ("/", "/listed")]

    def outrider(self, *words):
        address = self.does("cluster.address_info['gcs_address']")
        user = Process(HOME=str(self.home), RAY_TMPDIR=str(self.home))  # the cluster's token is there
        return user.start(BIN / "outrider", "serve", *words, "--address", address)


@pytest.fixture(scope="module")
def cluster():
    with Team() as team:
        yield team


@pytest.fixture
def team(cluster):
    """Its applications answer throughout from the same processes, and are all that is left."""
    cluster.does("None")
    answers, over = [cluster.pids()], threading.Event()

    def keep_asking():
        while not over.wait(1):
            answers.append(cluster.pids())

    asking = threading.Thread(target=keep_asking)
    asking.start()
    yield cluster
    assert asking.is_alive()
    over.set()
    asking.join()
    assert all(map(str.isdecimal, answers[0]))
    assert all(each == answers[0] for each in [*answers, cluster.pids()])
    assert cluster.does("sorted(statuses())") == ["default", "listed"]


def test_it_waits_serves_and_ends_beside_the_others(team, tiny):
    before = team.does("statuses()")
    team.does("ray.get((sitter := Sitter.remote()).__ray_ready__.remote())")
    with team.outrider(tiny(), "--route-prefix", "/llm", "--resources.seat", 1, "--port", free_port()) as run:

        def says(text):
            wait_for(lambda: text in run.console or run.process.poll() is not None, 240)
            assert text in run.console

        says("Waiting for 1 seat (the cluster has 1, of which 0 free).")
        team.does("ray.kill(sitter)")
        says(f"Outrider is ready at {team.url}/llm\n")
        assert team.does("statuses()").items() > before.items()

        team.does("submit()")  # their next config does not list ours
        server = Client()
        server.http = httpx.Client(base_url=f"{team.url}/llm", timeout=120, trust_env=False)
        assert server.ask("a", max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4
        assert team.does("statuses()['outrider'][0]") == "RUNNING"

        statuses, done = team.does("statuses()"), run.update("--spec-method", "ngram_gpu")
        assert (done.returncode, done.stdout) == (0, "'outrider' now serves with ngram.\n"), done.stderr
        assert [each["name"] for each in server.stats()["replicas"][0]["proposers"]] == ["ngram"]
        assert team.does("statuses()") == statuses
        address = team.does("cluster.address_info['gcs_address']")
        refused = run.update("--spec-method", "suffix", "--address", address, "--name", "listed")
        assert refused.returncode == 1 and "no Outrider application named 'listed'" in refused.stderr

        run.process.terminate()
        assert run.process.wait(90) == 0
        assert "Traceback" not in run.console and "ServeReplica:listed" not in run.console


@pytest.mark.parametrize(
    ("application", "cause"),
    [
        ({"route_prefix": "/llm"}, "already has an application named 'default'. Choose another --name"),
        (
            {"name": "llm", "route_prefix": "/listed"},
            "application 'listed' already has the route prefix /listed",
        ),
        ({"name": "llm", "route_prefix": "/llm", "import_path": "absent:app"}, "No module named 'absent'"),
    ],
)
def test_a_start_that_fails_leaves_the_others(team, tmp_path, application, cause):
    entry = {"import_path": "app.main:build", "args": {"model": "m"}} | application
    (tmp_path / "c.yaml").write_text(yaml.safe_dump({"applications": [entry]}))
    before = team.does("statuses()")
    with team.outrider(tmp_path / "c.yaml") as run:
        assert run.process.wait(180) == 1
        assert cause in run.console and "Traceback" not in run.console
    assert team.does("statuses()") == before


def test_it_starts_serve_if_need_be_and_leaves_what_has_replaced_its_application(cluster, tmp_path):
    """The last test, since it ends the team's applications. Its own application is in its working folder."""
    cluster.does("serve.shutdown()")
    (tmp_path / "c.yaml").write_text("applications: [{name: mine, import_path: 'mine:listed'}]")
    port = free_port()
    with cluster.outrider(tmp_path / "c.yaml", "--port", port) as run:
        (run.home / "mine.py").write_text(_TEAM)
        wait_for(lambda: "is ready" in run.console or run.process.poll() is not None, 240)
        assert f"is ready at http://127.0.0.1:{port}\n" in run.console
        cluster.does("serve.run(pid.bind(), name='mine') and None")
        assert run.process.wait(90) == 1
        assert "has deleted or replaced 'mine'" in run.console
    assert cluster.does("statuses()['mine'][0]") == "RUNNING"
    assert httpx.get(f"http://127.0.0.1:{port}", trust_env=False, timeout=60).text.isdecimal()
