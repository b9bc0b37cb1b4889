"""What `outrider update` does before it connects. tests/deployments runs it on whole servers."""

import subprocess
import sys

import pytest
import yaml
from click.testing import CliRunner

from app.cli.main import main
from app.launch.serve_config import outrider_applications, serve_config
from app.update.difference import differing_keys, proposers_of
from app.update.discovery import choose, local_servers
from engine.errors import ConfigError
from tests.support.engine import Engine
from tests.support.local import LocalServer
from tests.support.server import free_port


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """No server of another test is found from here."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def start(tmp_path):
    """Starts a process with the command line of a server that has joined a cluster."""
    (tmp_path / "outrider").write_text("print(flush=True); input()")
    started = []

    def start(*words, **environment):
        command, pipe = [sys.executable, "-E", tmp_path / "outrider", *words], subprocess.PIPE
        environment = {"HOME": str(tmp_path)} | environment
        started.append(subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe))
        started[-1].stdout.readline()

    yield start
    for process in started:
        process.communicate(b"\n")


def test_only_this_users_servers_are_found_with_their_tokens(start, tmp_path):
    start("serve", "m", "--config", "absent.yaml", RAY_ADDRESS="127.0.0.1:1", RAY_AUTH_TOKEN="own")
    start("serve", "m", "--address", "127.0.0.1:2", HOME=str(tmp_path / "other"))
    start("serve", "starting")
    start("tune", "m", "--address", "127.0.0.1:3")
    server = choose(local_servers(), None)
    assert (server.address, server.environment) == ("127.0.0.1:1", {"RAY_AUTH_TOKEN": "own"})


def test_of_several_servers_one_must_be_named(start):
    start("serve", "first", "--address", "127.0.0.1:1", "--name", "a", "--api-key", "secret")
    start("serve", "second", "--address", "127.0.0.1:2", "--name", "b", "--port", "9000")
    assert choose(local_servers(), "b").address == "127.0.0.1:2"
    with pytest.raises(
        ConfigError, match=r"--address 127.0.0.1:2 .*model second, port 9000, name b"
    ) as error:
        choose(local_servers(), None)
    assert "127.0.0.1:1" in str(error.value) and "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--spec-method", "ngram"], "No server that you started"),
        (["--speculative-config", "null", "--address", "127.0.0.1:PORT"], "cannot be reached"),
        (["--speculative-config", '{"method": "ngram", "shar": 1}'], "did you mean share?"),
        (["--speculative-config", '{"method": '], "is not valid JSON"),
        (["--speculative-config", "[]", "--max-num-seqs", "3"], "and not --max-num-seqs"),
        (["absent.yaml"], "absent.yaml"),
        (["two.yaml"], "has 2 Outrider applications"),
        (["two.yaml", "--name", "b"], "shares add up to more than 1"),
    ],
)
def test_a_mistake_is_named_before_anything_changes(tmp_path, words, cause):
    override = {
        "name": "Draft",
        "user_config": {"speculative_config": [{"method": m, "share": 0.7} for m in ("ngram", "suffix")]},
    }
    entries = [
        {"name": name, "import_path": "app.main:build", "args": {"model": "m"}, "deployments": [override]}
        for name in "ab"
    ]
    (tmp_path / "two.yaml").write_text(yaml.safe_dump({"applications": entries}))
    words = [word.replace("PORT", str(free_port())) for word in words]
    result = CliRunner().invoke(main, ["update", *words], catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (1, "") and cause in result.stderr


def test_the_address_of_the_http_api_is_not_taken_for_the_clusters(tiny):
    with LocalServer(Engine(tiny())) as server:
        address = f"127.0.0.1:{server.http.base_url.port}"
        result = CliRunner().invoke(main, ["update", "--spec-method", "ngram", "--address", address])
    assert result.exit_code == 1 and "is an HTTP server" in result.stderr


def test_spellings_and_proposers_are_no_difference_and_all_else_is(tmp_path):
    (tmp_path / "model").mkdir()
    (running,) = outrider_applications(
        serve_config("model", {"dtype": "float16", "max_model_len": 8192}, None, None, None, "/llm")
    )
    args = {"model": "model", "dtype": "half", "max-model-len": "8K", "enforce_eager": False}
    override = {"name": "Draft", "user_config": {"speculative_config": {"method": "suffix"}}}
    wanted = {"args": args | {"speculative_config": {"method": "ngram"}}, "deployments": [override]}
    assert differing_keys(wanted, running) == [] and proposers_of(wanted) == {"method": "suffix"}
    other = {
        "args": args | {"model": "other", "data_parallel_size": 2},
        "route_prefix": "/",
        "runtime_env": {"env_vars": {"A": "b"}},
        "deployments": [{"name": "Ingress", "num_replicas": 2}],
    }
    keys = "model", "served_model_name", "num_replicas", "route_prefix", "runtime_env", "deployments"
    assert differing_keys(other, running) == list(keys)
