"""`backend: auto`, `--dry-run`, and starts that are refused before Ray."""

import json
import multiprocessing
import sys

import pytest
import yaml
from click.testing import CliRunner

from app.cli.main import main
from app.config.server import ServerConfig
from app.plan.plan import make_plan
from tests.support.folders import LLAMA, dry_run, folder_of, refusal
from tests.support.server import BIN, ROOT, Process, free_port, wait_for

UNKNOWN = {"model_type": "unheard_of", "architectures": ["NewForCausalLM"]}
UNKNOWN |= {"hidden_size": 48, "num_hidden_layers": 3, "vocab_size": 300, "max_position_embeddings": 500}
OWN_CODE = UNKNOWN | {"auto_map": {"AutoConfig": "new.NewConfig", "AutoModelForCausalLM": "new.New"}}
OPT = {"model_type": "opt", "architectures": ["OPTForCausalLM"]}
HYBRID = {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"], "linear_num_key_heads": 2}


def test_the_plan_of_a_model_that_the_native_runner_runs(tmp_path, tiny):
    name, drafts = folder_of(tmp_path, LLAMA), [{"model": tiny(), "name": "small"}, {"method": "ngram"}]
    assert dry_run(name, tensor_parallel_size=2, num_replicas=3, speculative_config=drafts) == {
        "model": name,
        "backend": "native",
        "reason": None,
        "dtype": "bfloat16",
        "quantization": None,
        "max_model_len": 2048,
        "tensor_parallel_size": 2,
        "num_replicas": 3,
        "gpus": 7,
        "proposers": [
            {"method": "draft_model", "model": tiny(), "name": "small", "num_speculative_tokens": "auto"},
            {"method": "ngram", "name": "ngram", "num_speculative_tokens": "auto"},
        ],
    }
    plan = dry_run(name, backend="vllm", dtype="float16", kv_cache_tokens=512)
    assert [plan[key] for key in ("backend", "dtype", "max_model_len")] == ["vllm", "float16", 512]


@pytest.mark.parametrize(
    ("target", "draft", "gpus"),
    [
        ({}, {"device": "cpu"}, 1),
        ({"device": "cpu"}, {"device": "cpu"}, 0),
        ({"gpu_fraction": 0.7}, {"gpu_fraction": 0.1, "num_workers": 3}, 1),
        ({"autoscaling_config": {"min_replicas": 2, "max_replicas": 4}}, {}, 3),
    ],
)
def test_the_gpus_of_a_plan(tiny, target, draft, gpus):
    assert dry_run(tiny(), speculative_config={"model": tiny()} | draft, **target)["gpus"] == gpus


@pytest.mark.parametrize(
    ("config", "flags", "reason"),
    [
        (OPT, {}, "OPTForCausalLM"),
        (LLAMA | {"quantization_config": {"quant_method": "awq", "bits": 8}}, {}, "AWQ in 8 bits"),
        (LLAMA, {"engine_args": {"enforce_eager": True}}, "engine_args"),
        (OWN_CODE, {"trust_remote_code": True}, "trust_remote_code"),
    ],
)
def test_what_the_native_backend_refuses_goes_to_vllm_with_the_reason(tmp_path, config, flags, reason):
    plan = dry_run(name := folder_of(tmp_path, config), **flags)
    assert plan["backend"] == "vllm"
    assert reason in plan["reason"]
    assert reason in refusal(name, backend="native", **flags)


@pytest.mark.parametrize(
    ("files", "weights", "reason"),
    [
        ({"config": LLAMA}, "pytorch_model.bin", "pytorch_model.bin"),
        ({"config": LLAMA, "params": {}}, "consolidated.safetensors", "consolidated.safetensors"),
        ({"config": None, "params": {"dim": 8, "n_layers": 1, "vocab_size": 300}}, "notes", "own format"),
    ],
)
def test_weights_that_only_vllm_reads(tmp_path, files, weights, reason):
    (tmp_path / weights).touch()
    assert reason in dry_run(folder_of(tmp_path, **files))["reason"]


@pytest.mark.parametrize("backend", ["auto", "vllm"])
@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (UNKNOWN, {}, "NewForCausalLM, which neither"),
        (UNKNOWN, {"trust_remote_code": True}, "NewForCausalLM, which neither"),
        (OWN_CODE, {}, "Set trust_remote_code"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, {}, "does not generate text"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, {}, "does not generate text"),
        (LLAMA | {"architectures": ["LlamaForCausalLMEagle3"]}, {}, "a head for the method eagle3"),
        (
            {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True},
            {},
            "has an encoder",
        ),
        (OPT, {"max_model_len": 2049}, "only 2048 positions"),
        (OPT, {"tensor_parallel_size": 5}, "5 does not divide the 12 attention heads"),
        (HYBRID, {"tensor_parallel_size": 4}, "4 does not divide the 2 linear key heads"),
        (OPT, {"engine_args": {"dtype": "half"}}, "dtype belongs in args"),
        (LLAMA, {"speculative_config": {"method": "mtp"}}, "no MTP layer"),
        (LLAMA, {"autoscaling_config": {"max_replica": 2}}, "unknown key max_replica"),
    ],
)
def test_what_would_not_start_is_refused_with_the_cause(tmp_path, backend, config, flags, cause):
    assert cause in refusal(folder_of(tmp_path, config), backend=backend, **flags)


def test_overrides_of_the_config_are_left_for_vllm_to_judge(tmp_path):
    overrides = {"hf_overrides": {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 900}}
    plan = dry_run(folder_of(tmp_path, UNKNOWN), engine_args=overrides, max_model_len=900)
    assert (plan["backend"], plan["max_model_len"]) == ("vllm", 900)


def test_vllm_is_told_of_the_positions_that_yarn_adds_to_a_text_model(tmp_path):
    text = LLAMA | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
    llava = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"]}
    name = folder_of(tmp_path, llava | {"text_config": text})
    plan = make_plan(ServerConfig(model=name, backend="vllm", max_model_len=8192))
    overrides = plan.resolved.vllm.arguments["hf_overrides"]["text_config"]
    assert overrides["max_position_embeddings"] == 8192
    assert overrides["rope_parameters"]["original_max_position_embeddings"] == 2048


def test_a_config_file_with_flags_over_it(tiny, tmp_path):
    config, path = yaml.safe_load((ROOT / "config.yaml").read_text()), tmp_path / "config.yaml"
    config["applications"][0]["args"] = {"model": tiny(), "speculative_config": {"method": "suffix"}}
    path.write_text(yaml.safe_dump(config), "utf-8-sig", newline="\r\n")
    plan = dry_run(str(path), max_model_len=100)
    assert (plan["max_model_len"], [each["method"] for each in plan["proposers"]]) == (100, ["suffix"])
    path.write_text(yaml.safe_dump(config | {"http_options": {"port": "any"}}))
    assert "http_options.port" in refusal(str(path))
    path.write_text(yaml.safe_dump({"applications": [{"import_path": "other:app"}]}))
    assert "no application with import_path: app.main:build" in refusal(str(path))


@pytest.mark.parametrize(
    ("config", "causes"),
    [
        (UNKNOWN, ["NewForCausalLM"]),
        (OPT, ["OPTForCausalLM", "Install Outrider's `vllm` extra"]),
        (LLAMA, ["(model.safetensors) cannot be read"]),
    ],
)
def test_a_start_is_refused_before_serve(tmp_path, monkeypatch, config, causes):
    monkeypatch.setattr("os.environ", {"RAY_ADDRESS": "local"})  # the command adds Ray's settings to it
    # The plan is made while Ray starts, which here takes just as long.
    monkeypatch.setattr("app.launch.launch._connect", lambda *_: wait_for(lambda: not planning()))
    monkeypatch.setattr("deployments.serve_internals.serve_is_running", lambda: pytest.fail("It went on."))
    for name in ("app.launch.launch.on_interrupt", "app.launch.interrupts.on_interrupt", "gc.freeze"):
        monkeypatch.setattr(name, lambda *_: None)
    others = set(multiprocessing.active_children())

    def planning():
        return set(multiprocessing.active_children()) - others

    result = CliRunner().invoke(main, ["serve", folder_of(tmp_path, config), "--port", str(free_port())])
    assert (result.exit_code, type(result.exception)) == (1, SystemExit)
    assert all(cause in result.stderr for cause in causes)


def test_a_dry_run_prints_only_json_and_imports_neither_ray_nor_vllm(tmp_path):
    with Process(PYTHONPROFILEIMPORTTIME="1").start(
        sys.executable, BIN / "outrider", "serve", folder_of(tmp_path, OPT), "--dry-run"
    ) as run:
        assert run.process.wait(120) == 0
        lines = run.console.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")}
    assert imported & {"ray", "vllm", "transformers"} == {"transformers"}
    assert json.loads("".join(x for x in lines if not x.startswith("import time:")))["backend"] == "vllm"
