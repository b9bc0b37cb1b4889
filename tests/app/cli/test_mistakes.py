"""A user's mistake in `serve`, `check` or `bench-engine` ends in its cause, and never in a traceback."""

import gc
import os
import shlex
import signal
import socket
import subprocess

import pytest
from click.testing import CliRunner

from app.cli.main import main
from tests.support.folders import LLAMA, folder_of
from tests.support.server import BIN, Process, free_port, wait_for

_OURS = "applications:\n- import_path: app.main:build\n  args: {model: model}\n"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    folder_of(folder / "model", LLAMA)
    (folder / "folder.yaml").mkdir()
    (folder / "loop.yaml").symlink_to("loop.yaml")
    (folder / "binary").write_bytes(bytes(range(256)))
    return folder


@pytest.fixture
def error_of(home, monkeypatch):
    def run(line):
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert result.exit_code and not result.stdout
        return result.stderr

    monkeypatch.chdir(home)
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != "RAY_ADDRESS"})
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield run
    for each in handlers.items():
        signal.signal(*each)
    gc.unfreeze()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve folder.yaml", "Is a directory"),
        ("serve loop.yaml", "symbolic links"),
        ("serve binary", "is not text"),
        ("serve model --config model", "Is a directory"),
        ("serve model --config ~nobody-here/c.yaml", "cannot be read"),
        ("serve ~nobody-here/model --dry-run", "no user's home"),
        (f"serve {'m' * 300} --dry-run", "too long"),
        (f"serve model --seed {'[' * 5000}", "not valid JSON"),
        ("serve model --seed 2026-13-45", "seed"),
        ("serve model --port 0", "1<=x<=65535"),
        ("serve model --port http", "not a valid integer"),
        ("serve model --host a..b", "Cannot listen on a..b:8000"),
        ("serve model --name ''", "(--name) must not be empty"),
        ("serve model --route-prefix llm", "such as /llm"),
        ("serve model --route-prefix /llm/", "such as /llm"),
        ("serve model --address ''", "HOST:PORT"),
        ("serve model --address 127.0.0.1", "HOST:PORT"),
        ("serve model --address 127.0.0.1:99999", "HOST:PORT"),
        ("serve model --address http://127.0.0.1:8265", "HOST:PORT"),
        ("check --url http://[", "http://["),
        ("check --url 127.0.0.1:port", "127.0.0.1:port"),
        ("check model -q int8 --text binary", "is not text"),
        ("check model -q int8 --prompts model", "is a directory"),
        ("check ./absent -q int8", "no such folder"),
        ("check binary -q int8", "binary"),
        ("check model", "is not quantised"),
        ("bench-engine --shape 1,2,3", "LAYERS,WIDTH"),
        ("bench-engine --shape 1,64,64,1,1,1", "at least 2"),
        ("bench-engine --shape 135m --quantization q4_k", "256 divides"),
        ("bench-engine --device cpu --shape 99999,8192,8192,8,8,9", "GB are free"),
        ("bench-engine --device cpu --batch 999999999", "GB are free"),
        ("bench-engine --context 99999999", "1<=x<=1000000"),
    ],
    ids=lambda text: text[:50],
)
def test_a_mistake_on_the_command_line(error_of, line, cause):
    assert cause in error_of(line)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no list of applications"),
        ("a:\n\tb: 1", "line 2"),
        ("a: 1\n---\nb: 2", "line 2"),
        ("a: 2026-13-45", "month must be"),
        ("a: &a [*a]", "cannot be read"),
        ("a: !!set {b}", "of the type set"),
        ("a: !!bool maybe", "maybe"),
        ("[" * 2000, "cannot be read"),
        ("applications: [{import_path: 'app.main:build', args: [model]}]", "args must be a mapping"),
        ("applications: [{import_path: 'app.main:build', args: {1: 2}}]", "1"),
        ("applications: [{args: {}}]", "import_path"),
        (_OURS + "  runtime_env: pip", "runtime_env must be a mapping"),
        (_OURS + "  runtime_env: {env_vars: [a]}", "env_vars must be a mapping"),
        (_OURS + "  runtime_env: {working_dir: 3}", "Invalid Serve config"),
        (_OURS + "  route_prefix: llm", "route_prefix"),
        (_OURS + "  deployments: [3]", "deployments"),
        (_OURS + "http_options: 8000", "http_options must be a mapping"),
        (_OURS + "http_options: {port: 70000}", "65535"),
        (_OURS + 'http_options: {host: "a\\0"}', "Cannot listen"),
        (_OURS + "logging_config: {log_level: LOUD}", "log_level"),
    ],
    ids=lambda text: text[-40:],
)
def test_a_mistake_in_a_config_file(error_of, home, text, cause):
    (home / "c.yaml").write_text(text)
    assert cause in error_of("serve c.yaml")


def test_a_port_that_is_taken_and_a_cluster_that_is_not_there(error_of):
    with socket.socket() as mine:
        mine.bind(("127.0.0.1", 0))
        port = mine.getsockname()[1]
        assert "cannot be reached: Connection refused" in error_of(f"serve model --address 127.0.0.1:{port}")
        mine.listen()
        assert "already in use" in error_of(f"serve model --port {port}")


@pytest.mark.parametrize("stage", ["Reading the config", "Starting Ray"])
def test_an_interrupt_during_the_start_leaves_nothing(tiny, stage):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on SIG_IGN
    with Process().start(BIN / "outrider", "serve", tiny(), "--port", free_port()) as run:
        wait_for(lambda: stage in run.console and len(run.family()) > 1, 180)
        os.killpg(run.process.pid, signal.SIGINT)  # as a terminal does
        run.process.wait(60)
        assert "Traceback" not in run.console
        wait_for(lambda: not run.family(), 30)


def test_a_closed_pipe_is_no_error_to_report():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([BIN / "outrider", "serve", "--help"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, b"")
