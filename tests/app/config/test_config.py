import pytest
import yaml
from click.testing import CliRunner
from ray.serve.schema import ServeDeploySchema

from app.cli.main import main
from app.config.vllm_arguments import parse_server_config
from app.launch.serve_config import serve_config
from app.main import build
from engine.errors import ConfigError
from tests.support.server import ROOT


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"max_model_length": 5}, r"unknown key max_model_length \(did you mean max_model_len\?\)"),
        ({"dtype": "int3"}, "dtype: .*'bfloat16'.*got 'int3'"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size: .*greater than or equal to 1"),
        ({"max_num_seqs": True}, "max_num_seqs"),
        ({"kv_cache_tokens": 64, "max_model_len": 128}, "cannot hold one request"),
        ({"max_model_len": 2048}, "only 1024 positions"),
        ({"tensor_parallel_size": 3}, r"3 does not divide .* 2 KV heads.*\[1, 2, 4\]"),
        ({"backend": "native", "trust_remote_code": True}, "for backend: vllm"),
        ({"model": "/no/such/model"}, "'/no/such/model' was not found"),
        ({"model": "not a hub name!"}, "'not a hub name!' was not found"),
        ({"chat_template": "missing.jinja"}, "chat_template is neither"),
        ({"autoscaling_config": {"max_replica": 2}}, "unknown key max_replica"),
        ({"autoscaling_config": {"min_replicas": 3, "max_replicas": 2}}, "max_replicas"),
        ({"speculative_config": {"method": "guess"}}, "'guess'.*'ngram'"),
        ({"speculative_config": {"method": "draft_model"}}, "model: Field required"),
        ({"speculative_config": {"model": "./missing"}}, "'./missing' was not found"),
        ({"speculative_config": {"method": "ngram", "depth": 3}}, "unknown key .*depth"),
        (
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": "many"}},
            '"auto" or a whole number',
        ),
        (
            {"speculative_config": {"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 2}},
            "must not exceed",
        ),
        ({"speculative_config": [{"method": "ngram"}] * 2}, "give each a name"),
    ],
)
def test_a_bad_config_gets_one_line_that_names_the_cause(tiny, args, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        build({"model": tiny()} | args)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "path", [ROOT / "config.yaml", *sorted(ROOT.glob("configs/*.yaml"))], ids=lambda p: p.name
)
def test_the_ready_configs_are_valid_and_bind_loopback(path):
    config = ServeDeploySchema.model_validate(yaml.safe_load(path.read_text()))
    assert config.http_options.host == "127.0.0.1"
    assert parse_server_config(config.applications[0].args).speculative_config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_saved_on_windows_and_flags_over_it(tmp_path, encoding):
    (tmp_path / "c.yaml").write_text((ROOT / "config.yaml").read_text(), encoding, newline="\r\n")
    config = serve_config(str(tmp_path / "c.yaml"), {"dtype": "float32"}, None, 9)
    expected = yaml.safe_load((ROOT / "config.yaml").read_text())
    assert config["applications"][0]["args"] == expected["applications"][0]["args"] | {"dtype": "float32"}
    assert config["http_options"] == {"host": "127.0.0.1", "port": 9}


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["missing.yaml"], "missing.yaml cannot be read"),
        (["m", "--speculative-config", "{"], "--speculative-config is not valid JSON"),
        (["m", "--max-num-seqs", "many"], "max_num_seqs"),
    ],
)
def test_bad_flags_fail_before_anything_starts(args, cause):
    result = CliRunner(env={"RAY_ADDRESS": None}).invoke(main, ["serve", *args])
    assert (result.exit_code, type(result.exception)) == (1, SystemExit)
    assert cause in result.stderr


def test_a_proposers_folders_are_whole_paths_for_workers_that_start_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "draft").mkdir()
    proposers = [{"method": "draft_model", "model": "draft", "learn": {"folder": "learned"}}]
    args = serve_config("a/b", {"speculative_config": proposers}, None, None)["applications"][0]["args"]
    monkeypatch.chdir("/")
    (draft,) = parse_server_config(args).speculative_config
    assert (draft.model, draft.learn.folder) == (str(tmp_path / "draft"), str(tmp_path / "learned"))
