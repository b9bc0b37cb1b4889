import json
import os
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from app.bench import prompts, run
from app.bench.report import BenchReport
from app.cli.main import main
from app.files.reading import read_prompts
from tests.support.engine import Engine
from tests.support.local import LocalServer
from tests.support.models import shared_data
from tests.support.server import BIN, free_port


def test_spec_bench_has_six_groups_that_are_sampled_evenly():
    everything = read_prompts(shared_data("spec_bench/question.jsonl"))
    chosen = prompts.select(everything, 12, skip=3)
    groups = ["conversation", "translation", "summarization", "qa", "math_reasoning", "rag"]
    assert [prompt.category for prompt in chosen] == groups * 2
    assert not set(chosen) & set(prompts.select(everything, 18))


def stored_sample(arm, prompt, tokens, seconds):
    names = {
        "arm": arm,
        "category": "[/qa]",
        "prompt": prompt,
        "answer": "x",
        "prompt_tokens": 50,
        "cached_tokens": 0,
    }
    return names | {
        "tokens": tokens,
        "first_token_seconds": 0.5,
        "decode_seconds": seconds,
        "drafts": 5,
        "accepted": 10,
    }


VERSION_1 = {
    "format": "outrider-bench",
    "version": 1,
    "settings": {"max_tokens": 32, "temperature": 0.0, "concurrency": 1},
    "samples": [
        stored_sample("plain", "a", 11, 2.0),
        stored_sample("plain", "b", 31, 6.0),
        stored_sample("speculative", "a", 11, 0.5),
        stored_sample("speculative", "b", 31, 3.5),
    ],
    "turns": [{"arm": "plain", "tokens": 42, "seconds": 10.5}],
}


def test_a_version_1_report_opens_and_pools_tokens_before_dividing(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(VERSION_1))
    report = BenchReport.load(tmp_path / "report.json")
    figures = report.summary()["overall"]["speculative"]
    assert (figures["tokens_per_second"], figures["speedup"], figures["mean_acceptance_length"]) == (10, 2, 3)
    assert figures["speedup_range"] == pytest.approx([6 / 3.5, 4])
    assert report.throughput() == {"plain": 4}
    assert "[/qa]" in CliRunner().invoke(main, ["bench", "--merge", str(tmp_path / "report.json")]).stdout


def test_a_report_that_standard_output_cannot_take_is_not_lost(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(VERSION_1))
    words = ["bench", "--merge", tmp_path / "report.json", "--json", "--plot", tmp_path / "plot.svg"]
    with open("/dev/full", "w") as full:
        done = subprocess.run([BIN / "outrider", *words], stdout=full, stderr=subprocess.PIPE, text=True)
    report, _, error = done.stderr.rpartition("Error: ")
    assert error == "The result cannot be written to standard output: No space left on device.\n"
    assert done.returncode == 1 and json.loads(report)["samples"] and (tmp_path / "plot.svg").exists()


def test_a_report_is_shown_where_the_output_is_only_ascii(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(VERSION_1), "utf-16")
    result = CliRunner(charset="ascii").invoke(main, ["bench", "--merge", str(tmp_path / "report.json")])
    assert result.exit_code == 0 and "2.00x" in result.stdout


CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "Two?"},
]


@pytest.fixture(scope="module")
def server(tiny):
    with LocalServer(Engine(tiny(), {"method": "ngram"})) as server:
        yield server


def bench(url, *args):
    return CliRunner().invoke(main, ["bench", "--url", url, "--max-tokens", "4", "--json", *map(str, args)])


def test_a_conversation_and_a_completion_reach_the_server_as_they_are(server, tmp_path):
    answered = [*CHAT, {"role": "assistant", "content": "Not sent."}]
    requests = [{"body": {"messages": answered}}, {"url": "/v1/completions", "body": {"prompt": "Once"}}]
    (tmp_path / "batch").write_text("\n".join(map(json.dumps, requests)))
    result = bench(f"{server.url}/v1/chat/completions", "--prompts", tmp_path / "batch", "--arm", "plain")
    assert result.exit_code == 0, result.stderr
    expected = [server.ask(prompt, max_tokens=1)["usage"]["prompt_tokens"] for prompt in (CHAT, "Once")]
    assert [sample["prompt_tokens"] for sample in json.loads(result.stdout)["samples"]] == expected


def test_auto_is_a_depth_and_not_a_proposers_name(server):
    result = bench(server.url, "--num-prompts", 1, "--arm", 2, "--arm", "auto")
    assert result.exit_code == 0, result.stderr
    assert {sample["arm"] for sample in json.loads(result.stdout)["samples"]} == {"depth 2", "auto"}


def test_concurrent_clients_share_no_pool_of_connections(server, monkeypatch):
    """A shared pool is slow to search, which would hold back every arm but the first."""
    measure, busy, most = run.measure, [], []

    async def watched(http, *args):
        assert http not in busy
        busy.append(http)
        most.append(len(busy))
        try:
            return await measure(http, *args)
        finally:
            busy.remove(http)

    monkeypatch.setattr(run, "measure", watched)
    assert bench(server.url, "--concurrency", 3).exit_code == 0 and max(most) == 3


def test_an_interrupted_run_reports_what_it_has_measured(server, monkeypatch):
    measure, calls = run.measure, []

    async def interrupted(*args):
        calls.append(args)
        if len(calls) == 4:  # the first warms up
            os.kill(os.getpid(), signal.SIGINT)
        return await measure(*args)

    monkeypatch.setattr(run, "measure", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        result = bench(server.url, "--arm", "plain")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (result.exit_code, len(json.loads(result.stdout)["samples"])) == (1, 2)
    assert "Interrupted" in result.stderr


@pytest.mark.parametrize("args", [["bench", "--merge"], ["doctor"]])
def test_a_closed_pipe_ends_a_command_quietly(tmp_path, args):
    (tmp_path / "report.json").write_text(json.dumps(VERSION_1))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", "from app.cli.main import main; main()", *args, tmp_path / "report.json"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


def test_errors_go_to_stderr_without_a_traceback(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(VERSION_1))
    (tmp_path / "newer.json").write_text(json.dumps(VERSION_1 | {"version": 2}))
    (tmp_path / "chat").write_text(json.dumps({"messages": CHAT}))
    url = f"http://127.0.0.1:{free_port()}"
    for args, cause in [
        (["--url", url], "Cannot reach"),
        (["--url", "http://127.0.0.1:99999"], "is not a server's URL"),
        (["--peer", "name="], "is not a server's URL"),
        (["--url", url, "--api-key", "clé"], "not printable ASCII"),
        (["--url", url, "--plot", tmp_path / "no" / "plot.png"], "cannot be saved"),
        (["--url", url, "--plot", tmp_path / "plot.docx"], "name it .png or .svg"),
        (["--url", url, "--prompts", tmp_path / "report.json"], 'line 1: "turns" is not text'),
        (["--url", url, "--prompts", tmp_path / "chat", "--completions"], "line 1: this is a conversation"),
        (["--merge", tmp_path / "newer.json"], "not a version 1 report"),
        (["--url", url, "--merge", tmp_path / "report.json"], "max_tokens is 128 in one and 32 in another"),
    ]:
        result = CliRunner().invoke(main, ["bench", "--json", *map(str, args)])
        assert (result.exit_code, type(result.exception), result.stdout) == (1, SystemExit, "")
        assert cause in result.stderr
