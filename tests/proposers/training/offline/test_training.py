import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load, load_file, save_file

from app.cli.main import main
from engine.errors import ConfigError
from engine.model.spec import FINAL, Runtime
from proposers.mtp import MtpOptions
from proposers.training.cacheless_decoder import tree_span
from proposers.training.model import TrainableModel
from proposers.training.offline.answers import TrainingAnswer
from proposers.training.offline.new_head import frequent_tokens
from proposers.training.offline.trainer import AnswerDataset, HeadTrainer
from tests.support import heads
from tests.support.engine import Engine
from tests.support.files import open_to_others, umask
from tests.support.models import random_prompts, spec_of, stock, stock_greedy


def train(model, prompts, out, minutes=0.15):
    args = [
        "train",
        model,
        "--method",
        "mtp",
        "--prompts",
        prompts,
        "--out",
        out,
        "--minutes",
        minutes,
        "--json",
    ]
    return CliRunner().invoke(main, list(map(str, args)))


def work_of(out):
    return out.with_name(f"{out.name}.training")


def copy_of(out, folder):
    shutil.copytree(work_of(out), work_of(folder / "head"))
    return shutil.copytree(out, folder / "head")


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_text("".join(f"Question {n * 7919}?\r\n\r\n" for n in range(40)), encoding="utf-8-sig")
    return path


@pytest.fixture(scope="module")
def trained(tiny, prompts, tmp_path_factory):
    """A run that is interrupted at its fifth step, and resumed."""
    out, step, steps = tmp_path_factory.mktemp("runs") / "head", HeadTrainer.step, []

    def counted(self, progress):
        steps.append(progress)
        if len(steps) == 5:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, progress)

    with pytest.MonkeyPatch.context() as patch, umask(0):
        patch.setattr(HeadTrainer, "step", counted)
        interrupted = train(tiny(), prompts, out, 0.3)
        before = json.loads((work_of(out) / "progress.json").read_text())
        resumed = train(tiny(), prompts, out, 0.3)
    assert resumed.exit_code == 0, resumed.output
    return out, interrupted, before, json.loads(resumed.stdout), len(steps)


def test_an_interrupted_run_resumes_with_its_answers_and_its_steps(trained):
    out, interrupted, before, report, steps = trained
    assert (interrupted.exit_code, before["steps"]) == (1, 4)
    assert "The same command resumes" in interrupted.stderr
    after = json.loads((work_of(out) / "progress.json").read_text())
    assert (after["answers"], report["steps"]) == (before["answers"], steps - 1)


def test_a_finished_run_says_whether_its_head_is_worth_serving(tiny, prompts, trained):
    args = ["train", tiny(), "--prompts", prompts, "--out", trained[0], "--minutes", 0.3]
    result = CliRunner().invoke(main, list(map(str, args)))
    assert result.exit_code == 0, result.output
    assert "worth serving" in result.stdout and "--speculative-config" in result.stdout


def test_the_folder_that_is_shared_holds_only_the_head_and_the_rest_is_private(trained):
    out = trained[0]
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors"]
    assert (work_of(out) / "answers-0.safetensors").exists() and not open_to_others(work_of(out))


def test_a_run_of_the_first_layout_is_moved_out_of_the_heads_folder_and_resumed(
    tiny, prompts, trained, tmp_path
):
    out = copy_of(trained[0], tmp_path)
    inside = work_of(out).rename(out / "training")
    (inside / ".gitignore").unlink()
    for file in inside.glob("*.safetensors"):
        save_file({k: v for k, v in load(file.read_bytes()).items() if k != "prompt_ids"}, file)
    for path in (inside, *inside.iterdir()):
        path.chmod(0o755)
    result = train(tiny(), prompts, out, 0.3)
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert (
        report["training_tokens"] == trained[3]["training_tokens"] and report["steps"] >= trained[3]["steps"]
    )
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors"] and not open_to_others(
        work_of(out)
    )


def test_the_heads_tokens_show_nothing_that_only_a_few_prompts_led_to():
    def answer(prompt, *tokens):
        return TrainingAnswer(torch.tensor([1, *tokens]), torch.empty(0), 1, prompt)

    common, name = 40_000, 45_000
    usual = [answer(prompt, common, 7) for prompt in range(20)]
    known = frequent_tokens(usual, 50_000)
    telling = [answer(prompt, *[name] * 9) for prompt in range(4) for _ in range(30)]
    assert common in known and frequent_tokens(usual + telling, 50_000).equal(known)


def test_a_head_that_cannot_be_written_is_named_and_scored_and_its_run_is_kept(
    tiny, prompts, trained, tmp_path
):
    out = copy_of(trained[0], tmp_path)
    (out / "model.safetensors").unlink()
    (out / ".model.safetensors.partial").symlink_to("/dev/full")  # The failed write removes the link.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HeadTrainer, "step", None)  # No step is taken again.
        failed, resumed = train(tiny(), prompts, out, 0.25), train(tiny(), prompts, out, 0.25)
    assert f"{out / 'model.safetensors'} cannot be written: No space left on device." in failed.stderr
    assert (failed.exit_code, resumed.exit_code) == (1, 0)
    assert json.loads(failed.stdout)["tokens_per_round"] == json.loads(resumed.stdout)["tokens_per_round"] > 1


def test_the_head_learns_from_the_states_and_serves_unchanged_text(tiny, trained):
    out, report = trained[0], trained[3]
    assert report["prompts_set_aside"] == 4
    assert report["tokens_per_round"] > max(1.05, report["tokens_per_round_without_states"])
    assert report["predicted_speedup"] > 0 < report["lookup_speedup"] and "worth serving" in report["verdict"]
    unseen = random_prompts(4)
    outputs = Engine(tiny(), {"method": "mtp", "model": str(out)}).run(unseen, 100, depth=2)
    assert [output.tokens for output in outputs] == stock_greedy(tiny(), unseen, 100)
    assert sum(output.ending.acceptance.accepted_tokens for output in outputs) > 10


def head_spec(target, out):
    return MtpOptions.parse({"model": str(out)}).describe(spec_of(target), None)


def test_the_served_head_computes_what_the_trained_one_does(tiny, trained, monkeypatch):
    out = trained[0]
    model = TrainableModel(head_spec(tiny(), out), Runtime())
    known = load_file(out / "model.safetensors")["mtp.vocabulary"]
    engine = Engine(tiny(), {"method": "mtp", "model": str(out)})
    ((text, _, logits),) = heads.rounds_of(engine, random_prompts(1)[0], monkeypatch, depth=30, count=1)
    texts = [text[::-1], text]  # The first sequence of a batch must not affect the second.
    with torch.inference_mode():
        spans = [tree_span(each[1:], range(-1, len(each) - 2)) for each in texts]
        states = torch.cat([heads.stock_states(tiny(), each[:-1], [FINAL]) for each in texts])
        state = model.forward(spans, states)[-1]
        torch.testing.assert_close(logits[0, known], stock(tiny()).lm_head(state)[known], atol=3e-4, rtol=0)


def test_a_stored_optimiser_state_returns_to_its_own_weights(tiny, trained):
    """The file holds torch's own state dict, for a group of the matrices and a group of the norms."""
    stored = torch.load(work_of(trained[0]) / "fitting.pt")["student"]
    weights = {name: stored[name].requires_grad_() for name in sorted(stored)}
    adamw = torch.optim.AdamW([{"params": [w for w in weights.values() if w.dim() == n]} for n in (2, 1)])
    for weight in weights.values():
        weight.grad = torch.randn_like(weight)
    adamw.step()
    data = AnswerDataset([TrainingAnswer(torch.arange(9), torch.randn(8, heads.WIDTH), 1, 0)])
    trainer = HeadTrainer(head_spec(tiny(), trained[0]), Runtime(), data)
    trainer.restore_optimiser({"student": weights, "optimiser": adamw.state_dict()})
    again = trainer.state_dict()
    names = [name for n in (2, 1) for name, weight in again["student"].items() if weight.dim() == n]
    for name, state in zip(names, again["optimiser"]["state"].values(), strict=True):
        torch.testing.assert_close(state, adamw.state[weights[name]])


def test_a_head_caps_its_logits_only_if_its_config_says_so(tiny, trained, tmp_path, monkeypatch):
    """The first heads of format version 1 do not state the target's cap."""
    path = Path(shutil.copytree(trained[0], tmp_path / "head"), "config.json")
    config, head = json.loads(path.read_text()), {"method": "mtp", "model": str(path.parent)}
    assert config["target"].pop("logit_cap") == 0
    logits = []
    for stated in ({}, {"logit_cap": 0.5}):
        path.write_text(json.dumps(config | {"target": config["target"] | stated}))
        logits.append(heads.rounds_beside_stock(tiny(), head, random_prompts(1)[0], monkeypatch, 1)[0][2])
    assert logits[0].max() > 0.5
    torch.testing.assert_close(logits[1], 0.5 * (logits[0] / 0.5).tanh())


def test_another_target_or_format_version_is_refused(tiny, trained, tmp_path):
    with pytest.raises(ConfigError, match="made for 2 layers, and the target has 3"):
        Engine(tiny("qwen3_moe"), {"method": "mtp", "model": str(trained[0])})
    config = Path(shutil.copytree(trained[0], tmp_path / "head"), "config.json")
    assert json.loads(config.read_text())["version"] == 1
    config.write_text(json.dumps(json.loads(config.read_text()) | {"version": 2}))
    with pytest.raises(ConfigError, match="format version 2"):
        Engine(tiny(), {"method": "mtp", "model": str(config.parent)})


def test_a_folder_or_prompts_that_will_not_do_are_refused(tiny, trained, prompts, tmp_path):
    (tmp_path / "one.txt").write_text("Only this.\nOnly this.\n")
    for result, message in [
        (train(tiny(), prompts, tmp_path), "is not empty"),
        (train(tiny("qwen2"), prompts, trained[0]), "differs in its target"),
        (train(tiny(), tmp_path / "one.txt", tmp_path / "new"), "at least two different prompts"),
        (train(tiny(), prompts, prompts / "head"), "cannot be used"),
        (train("/no/such/model", prompts, tmp_path / "new"), "no such folder"),
    ]:
        assert (result.exit_code, result.stdout) == (1, "")
        assert message in result.stderr
