import json
import os
import random
import re
import shutil
import signal
import string
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from app.cli.main import main
from app.config.vllm_arguments import parse_server_config
from app.files.prompt import Prompt
from app.launch.serve_config import checked_schema
from app.plan.plan import make_plan
from app.tune import answers, candidates, hardware, passes, run, traffic
from app.tune.answers import RecordedAnswer
from app.tune.folder import WorkFolder
from app.tune.passes import TargetTimings
from app.tune.replay import LoadedProposer, ReplayStats, ServerReplay
from app.tune.report import CandidateScore
from engine.errors import ConfigError
from engine.messages import TargetInfo
from proposers.ngram import NgramOptions
from tests.support import heads
from tests.support.engine import Engine, generation, run_all, speculated
from tests.support.files import open_to_others, umask
from tests.support.local import LocalServer
from tests.support.models import byte_tokenizer, random_prompts

NGRAM = {"method": "ngram"}


def slow_costs(info):
    """A target whose pass takes 100 s, and a second more for each guess: real time counts for nothing."""
    return TargetTimings(replace(info, pass_seconds={n: 99.0 + n for n in (1, 2, 4, 8, 64)}), 100.0, 0.0, 0)


@pytest.fixture
def slow_target(monkeypatch):
    """A tiny target is no slower than its draft, so nothing would pay."""
    monkeypatch.setattr(passes, "measure", lambda target, info, *_: slow_costs(info))


@pytest.fixture
def tune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hardware, "_container_cores", lambda: 1)  # other tests run beside these
    (tmp_path / "prompts.txt").write_text("".join(f"Say {n} and {n} and {n} again.\n" for n in range(3)))

    def tune(*words, candidates=()):
        flags = ["--prompts", "prompts.txt", "--max-tokens", 24, "--work-dir", "work"]
        flags += [word for each in candidates for word in ("--candidate", json.dumps(each))]
        result = CliRunner().invoke(main, ["tune", *map(str, [*flags, *words])])
        assert isinstance(result.exception, SystemExit | None), repr(result.exception)
        return result

    return tune


def report_of(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_it_ranks_drafts_and_writes_a_config_that_serves_the_best(tiny, tune, slow_target, tmp_path):
    shutil.copytree(tiny(noise=0.1), "near")
    shutil.copytree(tiny(), "broken")
    (tmp_path / "broken" / "model.safetensors").write_bytes(b"cut")
    near, far = {"model": "near"}, {"model": tiny(seed=1), "num_speculative_tokens": 8}
    tried = [far, {"model": "./absent"}, {"model": "broken"}, near]
    flags = ["--dtype", "float32", "--max-model-len=256", "--out", "tuned.yaml", "--plot", "tuned.svg"]
    report = report_of(tune(tiny(), *flags, "--temperature", 0, "--json", candidates=tried))

    assert [each["speculative_config"] for each in report["candidates"]] == [near, far]
    (best, worst), plain = report["candidates"], report["plain"]
    assert best["speedup"] > 1.5 and plain["speedup"] == 1 and worst["speedup"] < 1
    assert 0 < best["accepted_tokens"] < best["draft_tokens"]
    assert [each["speculative_config"] for each in report["failed"]] == tried[1:3]
    assert "draft_model:near" in (tmp_path / "tuned.svg").read_text()
    assert not list((tmp_path / "work").iterdir())

    checked_schema(yaml.safe_load((tmp_path / "tuned.yaml").read_text()))  # as `serve run` reads it
    plan = json.loads(CliRunner().invoke(main, ["serve", "tuned.yaml", "--dry-run"]).stdout)
    assert (plan["dtype"], plan["max_model_len"]) == ("float32", 256)
    assert [each["model"] for each in plan["proposers"]] == [str(tmp_path / "near")]


def test_with_no_candidate_it_tries_the_usual_ones_and_combines_the_best(
    tiny, tune, slow_target, monkeypatch, tmp_path
):
    target = heads.with_mtp(tiny("qwen3", **heads.TARGET, use_sliding_window=False), tmp_path / "target")
    small = tiny(num_hidden_layers=1, hidden_size=32)
    monkeypatch.setattr(
        "app.plan.recommendation.SMALL_MODELS", {("</s>", 257): dict.fromkeys((small, tiny(), "./absent"), 1)}
    )
    report = report_of(tune(target, "--json"))
    configs = [each["speculative_config"] for each in report["candidates"]]
    for config in (NGRAM, {"method": "suffix"}, {"method": "mtp"}):
        assert config in configs
    alone = [each for each in configs if isinstance(each, dict)]
    model, lookup = (
        next(each for each in alone if each["method"] in methods)
        for methods in (("mtp", "draft_model"), ("suffix", "ngram"))
    )
    assert [model, lookup] in configs and {"method": "draft_model", "model": small} in configs
    large, absent = (each["cause"] for each in report["skipped"])
    assert "too large to pay" in large and "not found" in absent
    assert (report["failed"], report["temperature"]) == ([], 0.0)


def test_a_lookup_that_shares_answers_between_users_is_offered_and_never_chosen(tiny, tune, slow_target):
    Path("prompts.txt").write_text("Say the same again.\n" * 6)
    report = report_of(tune(tiny(), "--json", "--out", "tuned.yaml"))
    (choice,) = report["choices"]
    assert choice["speculative_config"]["max_cached_tokens"] and "trust each other" in choice["reveals"]
    assert choice["speedup"] > 1.5 * report["candidates"][0]["speedup"]
    assert "max_cached_tokens" not in Path("tuned.yaml").read_text() + json.dumps(report["candidates"])
    assert re.search(r"A choice: .*max_cached_tokens.* gives \d.*reveal", tune(tiny()).stdout)


@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_it_trains_the_best_draft_on_other_prompts_and_hands_it_over(
    tiny, tune, slow_target, tmp_path, method
):
    model = heads.with_mtp(tiny("llama"), tmp_path / "mtp") if method == "mtp" else tiny("llama", noise=0.25)
    candidate, flags = {"method": method, "model": str(model)}, ["--dtype", "float32", "--learn", "learned"]
    assert "at least 32 different prompts" in tune(tiny("llama"), *flags, candidates=[candidate]).output
    assert "needs a draft model" in tune(tiny("llama"), *flags, candidates=[NGRAM]).output
    words = random.Random(0)
    lines = ["Ticket: " + "".join(words.choices(string.ascii_letters, k=10)) for _ in range(100)]
    Path("prompts.txt").write_text("\n".join(lines))
    report = report_of(tune(tiny("llama"), *flags, "--json", "--out", "tuned.yaml", candidates=[candidate]))
    learning, (best, original) = report["learning"], report["candidates"]
    assert learning["requests"] == 88 and original["speculative_config"] == candidate
    assert learning["speedup_after"] == best["speedup"] > 1.1 * learning["speedup_before"]
    assert 0 < best["accepted_tokens"] < best["draft_tokens"]
    (application,) = yaml.safe_load(Path("tuned.yaml").read_text())["applications"]
    served = Engine(tiny("llama"), [application["args"]["speculative_config"]]).favour_speculation()
    assert Path(best["speculative_config"]["weights"]).parent == tmp_path / "learned"
    assert speculated(served.run(random_prompts(4), 24, depth=3))
    assert not open_to_others(tmp_path / "learned")


def test_plain_decoding_wins_if_nothing_pays(tiny, tune, slow_target, tmp_path):
    config = {"model": tiny(), "speculative_config": {"model": tiny(seed=2), "num_speculative_tokens": 9}}
    served = {"applications": [{"name": "mine", "import_path": "app.main:build", "args": config}]}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(served))
    useless = {"model": tiny(seed=1), "num_speculative_tokens": 8, "name": "[/odd]"}
    result = tune("mine.yaml", "--temperature", 0, "--out", "tuned.yaml", candidates=[useless])
    assert "No candidate beats plain decoding" in result.stdout
    assert "[/odd] (depth=8)" in result.stdout and "(depth=9)" in result.stdout
    (application,) = yaml.safe_load((tmp_path / "tuned.yaml").read_text())["applications"]
    assert (application["name"], application["args"]["speculative_config"]) == ("mine", None)


def test_an_interrupted_run_resumes_without_the_target_or_the_candidates_that_it_has_scored(
    tiny, tune, monkeypatch, tmp_path, caplog
):
    serve, replays, loads, load = ServerReplay.serve, [], [], run.load_target

    def interrupted(requests):
        yield next(requests)
        os.kill(os.getpid(), signal.SIGTERM)

    def counted(self, requests, salt):
        replays.append([each.options.method for each in self._proposers])
        return serve(self, interrupted(requests) if len(replays) == 3 else requests, salt)

    monkeypatch.setattr(ServerReplay, "serve", counted)
    monkeypatch.setattr(run, "load_target", lambda *args: loads.append(args) or load(*args))
    words, tried = (tiny(), "--json"), [NGRAM, {"method": "suffix"}]
    stopped = tune(*words, candidates=tried)
    (folder,) = (tmp_path / "work").iterdir()
    assert (stopped.exit_code, stopped.stdout, folder.stat().st_mode & 0o077) == (1, "", 0)
    assert f"The same command resumes from work/{folder.name}" in stopped.stderr

    other = tune(*words, "--temperature", 0.5, candidates=[NGRAM])
    assert "Resuming" not in other.stderr and len(loads) == 2
    del replays[3:]
    report = report_of(tune(*words, candidates=tried))
    assert (len(loads), replays[3:], len(report["candidates"])) == (2, [[], ["suffix"]], 2)
    seconds = list(report["pass_seconds"].values())
    assert seconds == sorted(seconds) and len(seconds) >= 8 and min(seconds[0], report["trip_seconds"]) > 0
    assert not folder.exists() and not any(record.exc_info for record in caplog.records)


@pytest.mark.parametrize(("full", "written"), [("tuned.yaml", "tuned.svg"), ("tuned.svg", "tuned.yaml")])
def test_a_full_disk_under_one_output_loses_neither_the_ranking_nor_the_work(
    tiny, tune, slow_target, tmp_path, monkeypatch, full, written
):
    (tmp_path / full).write_text("earlier")
    (tmp_path / f".{full}.partial").symlink_to("/dev/full")  # The failed write removes the link.
    words = tiny(), "--out", "tuned.yaml", "--plot", "tuned.svg"
    with umask(0):
        result = tune(*words, candidates=[NGRAM])
    assert result.exit_code == 1 and f"saved to {full}: No space left on device." in result.stderr
    assert "ngram" in result.stdout and ("serve tuned.yaml" in result.stdout) == (written == "tuned.yaml")
    assert (tmp_path / full).read_text() == "earlier" and (tmp_path / written).exists()
    (folder,) = (tmp_path / "work").iterdir()
    assert any(folder.iterdir()) and not open_to_others(folder)
    monkeypatch.setattr(run, "load_target", None)
    assert tune(*words, candidates=[NGRAM]).exit_code == 0 and (tmp_path / full).read_text() != "earlier"


def test_a_full_disk_under_the_work_folder_still_gives_a_ranking(tiny, tune, slow_target, monkeypatch):
    monkeypatch.setattr("app.tune.folder.write_private", lambda _, data: Path("/dev/full").write_bytes(data))
    result = tune(tiny(), "--json", candidates=[NGRAM])
    assert len(report_of(result)["candidates"]) == 1
    assert len(re.findall(r"work/tune-\w+/answer-\S+ cannot be written: No space", result.stderr)) == 1


def test_a_candidate_may_be_written_like_a_speculative_config_flag(tiny, tune):
    (candidate,) = report_of(tune(tiny(), "--candidate", "{method: ngram}", "--json"))["candidates"]
    assert candidate["speculative_config"] == {"method": "ngram"}


def test_prompts_that_do_not_fit_are_left_out_and_the_rest_fill_the_context(tiny, tune, tmp_path):
    (tmp_path / "prompts.txt").write_text(f"Hello.\n{'long ' * 20}\n")
    result = tune(tiny(), "--max-model-len", 32, "--ignore-eos", "--json", candidates=[NGRAM])
    report = report_of(result)
    assert "1 of 2 prompts do not fit" in result.stderr
    assert (report["prompts"], report["answer_tokens"]) == (1, 32 - len("user: Hello.\nassistant:"))
    assert report["candidates"][0]["speedup_standard_error"] is None


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--candidate", "{method: ngram"], "is not valid JSON"),
        (["--candidate", '{"method": "ngram", "depth": 3}'], "unknown key"),
        (["--candidate", "3"], "--candidate '3'"),
        (["--candidate", '{"method": "mtp"}'], "has no MTP layer"),
        (["--candidate", '{"method": "dspark", "model": "./x", "backend": "vllm"}'], "inside vLLM"),
        (["--out", "no/tuned.yaml"], "cannot be saved"),
        (["--out", "tuned"], "name it .yaml"),
        (["--out", "prompts.txt"], "different files"),
        (["--plot", "tuned.doc"], "name it .png"),
        (["--work-dir", "prompts.txt/work"], "work folder"),
        (["--dtpye", "float32"], "did you mean --dtype"),
        (["-tp", "2"], "one device"),
        (["--backend", "vllm"], "only the native backend"),
        (["--max-model-len", "8"], "No prompt leaves room"),
        (["--skip", "3"], "No prompt is left"),
        (["--cpu-cores", "[4000]"], "cpu_cores"),
    ],
)
def test_a_mistake_is_named_before_the_target_is_loaded(tiny, tune, monkeypatch, words, cause):
    monkeypatch.setattr(run, "load_target", None)
    result = tune(tiny(), *words)
    assert (result.exit_code, result.stdout) == (1, "")
    assert cause in result.stderr


def test_the_answers_are_those_of_the_server(tiny):
    engine, prompt = Engine(tiny()), Prompt("chat", "Why?", ({"role": "system", "content": "Be brief."},))
    plan = make_plan(parse_server_config({"model": tiny()}))
    made = traffic.generations(plan, [prompt], {"max_tokens": 16, "temperature": None}, False, 1024)
    (answer,) = [a for _, ended in answers.answer(engine.target.rank, made, (), 8) for a in ended.values()]
    body = {"messages": prompt.messages, "max_tokens": 16, "seed": int(prompt.key[:7], 16)}
    with LocalServer(engine) as server:
        reply = server.http.post("/v1/chat/completions", json=body | {"return_token_ids": True}).json()
    assert list(answer.tokens[len(made[0].prompt) :]) == reply["choices"][0]["token_ids"]


@pytest.mark.parametrize("method", ["draft_model", "ahead", *heads.METHODS])
def test_a_replay_accepts_what_the_real_target_accepts(tiny, family, method):
    target, proposers, bias = family
    if method in heads.METHODS:
        chosen = [each for each in proposers if each["method"] == method]
    else:
        target, chosen = tiny(), [{"model": tiny(noise=0.2), "draft_ahead": method == "ahead"}]
    config = chosen[0] | {"num_speculative_tokens": 3}
    engine = Engine(target, config)
    # A depth that the request sets is kept in every round, also when a plain round is due to be timed.
    asked = [generation(p, 20, 3, temperature=0.8, seed=5, logit_bias=bias) for p in random_prompts(2)]
    real = run_all(engine.router, asked)
    assert speculated(real)

    recorded = {}
    engine.target.rank.reset()
    for _, ended in answers.answer(engine.target.rank, asked, engine.runtime.aux_layers, batch=1):
        recorded |= ended
    (options,) = candidates.Candidate.of(config, {"model": target}).options
    loaded = LoadedProposer(options, engine.proposers[0])
    replay = ServerReplay([loaded], slow_costs(engine.target.info), byte_tokenizer())
    served = replay.serve([(each, recorded[each.id]) for each in asked], "again")
    counts = [output.ending.acceptance for output in real]
    assert [(s.rounds, s.verified, s.accepted) for s in served] == [
        (c.rounds, c.draft_tokens, c.accepted_tokens) for c in counts
    ]


@pytest.fixture(scope="module")
def family(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    return *heads.all_heads(tiny, folder), tuple(heads.few_tokens(folder).items())


def test_time_is_that_of_the_passes_and_trips_from_the_first_token_to_the_last():
    costs = slow_costs(TargetInfo(1024, 512, 8, 64, {}))
    costs, text = TargetTimings(costs.info, 90.0, 10.0, 0), (1, 2, 3, 4) * 7 + (1,)
    request = generation(text[:8], 21), RecordedAnswer(text)
    lookup = NgramOptions.parse({"num_speculative_tokens": 3})
    (plain,) = ServerReplay([], costs, byte_tokenizer()).serve([request])
    (quick,) = ServerReplay([LoadedProposer(lookup, lookup.build())], costs, byte_tokenizer()).serve(
        [request]
    )
    assert (plain.tokens, plain.seconds) == (20, pytest.approx(110 + 19 * 90, abs=2))
    assert (quick.rounds, quick.accepted, quick.seconds) == (5, 15, pytest.approx(5 * 113, abs=2))


def test_drift_and_hiccups_leave_the_pass_times_alone():
    true = {1: 1.0, 2: 1.0, 4: 1.2, 8: 2.0, 16: 4.0}
    sweeps = [{rows: slow * seconds for rows, seconds in true.items()} for slow in (0.8, 0.9, 1, 1.1, 1.5)]
    sweeps[0][2] *= 5
    assert passes.median_seconds(sweeps) == pytest.approx(true)


def test_the_speedup_is_pooled_and_its_error_is_over_prompts():
    plain, own = ([ReplayStats(10, seconds, 1, 0, 0) for seconds in each] for each in ((4, 4), (1, 3)))
    score = CandidateScore(candidates.PLAIN, own, plain)
    assert (score.speedup, score.error) == (2.0, 1.0)


def test_a_work_folder_serves_one_run_and_forgets_what_is_damaged(tmp_path):
    folder = WorkFolder(tmp_path, "run")
    folder.write("answer", RecordedAnswer((1, 2)))
    assert folder.read("answer", RecordedAnswer) == RecordedAnswer((1, 2))
    with pytest.raises(ConfigError, match="another process"):
        WorkFolder(tmp_path, "run")
    whole = (folder.path / "answer").read_bytes()
    for damaged in (b"", whole[:-1], whole.replace(b"\x01", b"\x02", 1)):
        (folder.path / "answer").write_bytes(damaged)
        assert folder.read("answer", RecordedAnswer) is None
    folder.close()


def test_a_work_folder_of_version_1_keeps_its_keys(tmp_path):
    folder = WorkFolder(tmp_path, "run")
    folder.write("answer", {"tokens": (1, 2), "taps": (3,), "dtype": "float32", "states": b"four"})
    assert folder.read("answer", RecordedAnswer) == RecordedAnswer((1, 2), (3,), "float32", b"four")
    folder.close()
