import json
import re

import pytest
from click.testing import CliRunner

from app.cli.main import main
from tests.support.engine import Engine
from tests.support.local import LocalServer
from tests.support.server import BIN, Process, wait_for

CHAT = {"messages": [{"role": "user", "content": "Grüße\u2028"}], "max_tokens": 6, "temperature": 0}
ROWS = [
    {"custom_id": "long", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 60, "seed": 1}},
    {"custom_id": "chat", "method": "POST", "url": "/v1/chat/completions", "body": CHAT | {"stream": True}},
    {"custom_id": "bad", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": -1}},
    {"custom_id": "admin", "url": "/pause", "body": {}},
]


@pytest.fixture(scope="module")
def server(tiny):
    with LocalServer(Engine(tiny()), scheduling_policy="priority") as server:
        yield server


def write(folder, rows=ROWS, **how):
    (folder / "in.jsonl").write_text("\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows), **how)


def run(server, folder, *words):
    files = ["-i", str(folder / "in.jsonl"), "-o", str(folder / "out.jsonl")]
    return CliRunner().invoke(main, ["run-batch", "--url", getattr(server, "url", server), *files, *words])


def results(folder):
    return list(map(json.loads, (folder / "out.jsonl").read_text().splitlines()))


@pytest.mark.parametrize(
    "how", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}, {"encoding": "utf-16"}], ids=str
)
def test_each_row_gets_its_result_or_its_error_in_the_order_of_the_input(server, tmp_path, how):
    write(tmp_path, **how)
    done = run(server, tmp_path, "--priority", "5")
    assert done.exit_code == 0 and "4/4" in done.stderr and "2 are errors" in done.stderr
    _, chat, bad, admin = rows = results(tmp_path)
    assert [(row["custom_id"], row["response"]["status_code"]) for row in rows] == [
        ("long", 200), ("chat", 200), ("bad", 400), ("admin", 400),
    ]  # fmt: skip
    assert chat["response"]["body"]["choices"] == server.ask(CHAT["messages"], max_tokens=6)["choices"]
    assert chat["error"] is None and "max_tokens" in str(bad["error"]) and "/pause" in str(admin["error"])


def test_a_run_that_was_cut_off_goes_on_after_its_last_whole_result(server, tmp_path):
    write(tmp_path)
    run(server, tmp_path)
    before, lines = results(tmp_path), (tmp_path / "out.jsonl").read_text().splitlines()
    (tmp_path / "out.jsonl").write_text(f"{lines[1]}\n{lines[0][:50]}")
    lost = run("http://127.0.0.1:1", tmp_path)
    assert lost.exit_code == 1 and "Cannot reach" in lost.stderr and before[1] in results(tmp_path)
    assert run(server, tmp_path).exit_code == 0
    long, chat, *_ = after = results(tmp_path)
    assert len(after) == 4 and chat == before[1] and long["id"] != before[0]["id"]
    assert long["response"]["body"]["choices"] == before[0]["response"]["body"]["choices"]


@pytest.mark.parametrize(
    "rows, output, cause",
    [
        ([*ROWS, ROWS[0]], "", "Line 9 of .* repeats the custom_id 'long'"),
        ([{"body": {}}], "", "needs a string in"),
        ([], "", "has no requests"),
        (ROWS, "Notes that must not be lost", "is not JSON"),
        (ROWS, json.dumps(ROWS[0]), "is no result of this batch"),
        (ROWS, '{"custom_id": "other", "response": {}}', "is no result of this batch"),
    ],
)
def test_bad_files_are_refused_and_left_alone(server, tmp_path, rows, output, cause):
    write(tmp_path, rows)
    (tmp_path / "out.jsonl").write_text(output)
    done = run(server, tmp_path)
    assert (
        done.exit_code == 1
        and re.search(cause, done.stderr)
        and (tmp_path / "out.jsonl").read_text() == output
    )


def test_it_starts_a_server_of_its_own_and_leaves_nothing_running(tiny):
    with Process() as command:
        write(command.home)
        words = "-i", "in.jsonl", "-o", "out.jsonl", "--speculative-config.method", "ngram", "-tp", "1"
        assert command.start(BIN / "outrider", "run-batch", tiny(), *words).process.wait(200) == 0
        assert [row["response"]["status_code"] for row in results(command.home)] == [200, 200, 400, 400]
        wait_for(lambda: not command.family())
