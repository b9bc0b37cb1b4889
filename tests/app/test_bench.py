import json

import pytest
from click.testing import CliRunner

from app.bench import prompts
from app.bench.errors import BenchError
from app.bench.prompts import Prompt
from app.bench.report import Report
from app.cli.main import main
from tests.support.models import shared_data
from tests.support.server import free_port

RECORDS = [
    {"category": "coding", "turns": ["Écris\u2028du code", "More"]},
    {"category": "qa", "prompt": "Why?"},
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    def read(text):
        (tmp_path / "prompts").write_text(text, encoding, newline=newline)
        return prompts.read(tmp_path / "prompts")

    expected = [Prompt("conversation", "Écris\u2028du code"), Prompt("qa", "Why?")]
    assert read("\n" + "\n \n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)) == expected
    assert read(json.dumps(RECORDS, indent=2)) == expected
    assert read("\n{a} é \n\nb\n") == [Prompt("text", "{a} é"), Prompt("text", "b")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n\n", "no prompts"),
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3: this is not a JSON object"),
        (b'{"prompt": "a"}\n{"question": "b"}', 'line 2: expected a prompt in "turns"'),
        (b"a\ncaf\xe9", "line 2: this is not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, cause):
    (tmp_path / "prompts").write_bytes(content)
    with pytest.raises(BenchError, match=cause):
        prompts.read(tmp_path / "prompts")


def test_spec_bench_has_six_groups_that_are_sampled_evenly():
    everything = prompts.read(shared_data("spec_bench/question.jsonl"))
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
    report = Report.load(tmp_path / "report.json")
    figures = report.summary()["overall"]["speculative"]
    assert (figures["tokens_per_second"], figures["speedup"], figures["mean_acceptance_length"]) == (10, 2, 3)
    assert figures["speedup_range"] == pytest.approx([6 / 3.5, 4])
    assert report.throughput() == {"plain": 4}
    assert "[/qa]" in CliRunner().invoke(main, ["bench", "--merge", str(tmp_path / "report.json")]).stdout


def test_errors_go_to_stderr_without_a_traceback(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(VERSION_1))
    (tmp_path / "newer.json").write_text(json.dumps(VERSION_1 | {"version": 2}))
    url = f"http://127.0.0.1:{free_port()}"
    for args, cause in [
        (["--url", url], "Cannot reach"),
        (["--merge", tmp_path / "newer.json"], "not a version 1 report"),
        (["--url", url, "--merge", tmp_path / "report.json"], "max_tokens is 128 in one and 32 in another"),
    ]:
        result = CliRunner().invoke(main, ["bench", "--json", *map(str, args)])
        assert (result.exit_code, type(result.exception), result.stdout) == (1, SystemExit, "")
        assert cause in result.stderr
