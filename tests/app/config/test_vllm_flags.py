"""vLLM's command lines, and the same names as config keys."""

import json
import os
import shlex
from dataclasses import replace

import click
import pytest
import yaml
from click.testing import CliRunner

from app.cli.main import main
from app.config.flags import SHORT, read_flags
from app.config.server import ServerConfig
from app.config.vllm_argument_tables import FORWARDED_TO_ENGINE, NO_OP_VALUES, ON_UNLESS_GIVEN, REFUSED
from app.config.vllm_arguments import KNOWN, flag_of, parse_server_config, translate
from app.launch.serve_config import serve_config
from app.plan.plan import make_plan
from engine.errors import ConfigError
from engine.vllm.arguments import check_arguments, engine_arguments
from tests.support.folders import LLAMA, folder_of

NGRAM = {"method": "ngram", "num_speculative_tokens": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    defaults = {"temperature": 0.6, "top_k": 20}
    config = LLAMA | {"max_position_embeddings": 40960}
    return folder_of(tmp_path_factory.mktemp("model"), config, generation_config=defaults)


def run(line, **environment):
    unset = {"RAY_ADDRESS": None, "OUTRIDER_API_KEY": None, "VLLM_API_KEY": None}
    return CliRunner(env=unset | environment).invoke(
        main, ["serve", *shlex.split(line)], catch_exceptions=False
    )


def args_of(line):
    flags = read_flags(shlex.split(line))
    return serve_config(flags.pop("model"), flags, None, None)["applications"][0]["args"]


def plan_of(line):
    return make_plan(parse_server_config(args_of(line)))


def error_of(line):
    result = run(line + " --dry-run")
    assert result.exit_code
    assert not result.stdout
    return result.stderr


@pytest.fixture
def started(monkeypatch):
    """What a start is given: its config, and the keys in the environment that its cluster would inherit."""
    starts = []

    def start(config, address):
        starts.append((config, os.environ.get("OUTRIDER_API_KEY")))

    monkeypatch.setattr("app.cli.serve.start", start)
    return starts


@pytest.mark.parametrize(
    ("line", "args"),
    [
        ("m -tp 4 -pp 1 -dp=2", {"tensor_parallel_size": 4, "num_replicas": 2}),
        ("--model m --tensor_parallel_size=2", {"tensor_parallel_size": 2}),
        ("--enforce-eager m --dtype half", {"cuda_graphs": False, "dtype": "float16"}),
        ("--no-enforce-eager --dtype float m", {"cuda_graphs": True, "dtype": "float32"}),
        ("m --no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("m --no-cpu-kernels --cpu-kernels -qint8", {"cpu_kernels": True, "quantization": "int8"}),
        ("m --max-model-len 32k", {"max_model_len": 32000}),
        ("m --max-model-len 32K", {"max_model_len": 32768}),
        ("m --max-model-len 25.6k", {"max_model_len": 25600}),
        ("m --max-model-len 1M", {"max_model_len": 2**20}),
        ("m --max-num-batched-tokens 1m", {"max_num_batched_tokens": 10**6}),
        ("m --max-model-len -1", {"max_model_len": None, "fit_model_len": True}),
        ("m --max-model-len auto", {"max_model_len": None, "fit_model_len": True}),
        ("m --revision 0123456", {"revision": "0123456"}),
        ("m --generation-config vllm", {"generation_config": "none"}),
        (f"m -sc '{json.dumps(NGRAM)}'", {"speculative_config": NGRAM}),
        ("m --speculative_config.method ngram -sc.num_speculative_tokens=4", {"speculative_config": NGRAM}),
        ("m --spec-method ngram --spec-tokens 4", {"speculative_config": NGRAM}),
        ("--served-model-name 7 m", {"served_model_name": "7"}),
        ("m --served-model-name a b c", {"served_model_name": "a", "served_model_aliases": ["b", "c"]}),
        ("m --seed 42", {"seed": 42}),
        (
            "m --default-chat-template-kwargs.enable_thinking false",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        ("m --allowed-origins * --allow-credentials", {"allowed_origins": "*", "allow_credentials": True}),
        ("m --disable-uvicorn-access-log", {"access_log": False}),
        ("m --uvicorn-log-level warning", {"access_log": False}),
        ("m --enable-auto-tool-choice --tool-call-parser hermes", {"tool_call_parser": "hermes"}),
        (
            "m --kv-cache-dtype auto --load-format auto --enable-chunked-prefill --disable-log-requests "
            "--no-enable-log-requests --uvicorn-log-level info --distributed-executor-backend ray "
            "--limit-mm-per-prompt.image 0 --language-model-only --no-async-scheduling --runner generate "
            "--hf-token",
            {},
        ),
        (
            "m -ep --kv-cache-dtype fp8 --engine-args '{\"block_size\": 64}' -O3 --kv-cache-memory-bytes 2G",
            {
                "engine_args": {"block_size": 64, "enable_expert_parallel": True, "kv_cache_dtype": "fp8"}
                | {"optimization_level": 3, "kv_cache_memory_bytes": 2**31}
            },
        ),
        (
            "m -cc.pass_config.fuse_norm_quant true -cc.custom_ops+ +a,+b --cudagraph-capture-sizes 1 2",
            {
                "engine_args": {
                    "compilation_config": {
                        "pass_config": {"fuse_norm_quant": True},
                        "custom_ops": ["+a", "+b"],
                    },
                    "cudagraph_capture_sizes": [1, 2],
                }
            },
        ),
        ("m --no-enable-chunked-prefill", {"engine_args": {"enable_chunked_prefill": False}}),
        ("m --no-enable-flashinfer-autotune", {"engine_args": {"enable_flashinfer_autotune": False}}),
    ],
)
def test_a_command_line_becomes_our_args(line, args):
    ours = args_of(line)
    assert ours == {"model": "m"} | args
    assert translate(ours) == ours


def test_a_recipe_is_planned_on_the_native_backend(model):
    line = (
        f"{model} --host 127.0.0.1 --port 8001 --api-key token-abc123 --dtype half -tp 2 -dp 2 "
        "--max-model-len 32k --gpu-memory-utilization 0.85 --enforce-eager --enable-auto-tool-choice "
        "--tool-call-parser hermes --reasoning-parser qwen3 --speculative-config.method ngram --dry-run"
    )
    result = run(line)
    plan = json.loads(result.stdout)
    assert [plan[key] for key in ("backend", "dtype", "max_model_len", "gpus")] == [
        "native",
        "float16",
        32000,
        4,
    ]
    assert plan["proposers"][0]["method"] == "ngram"
    assert "abc123" not in result.output


def test_a_flag_of_vllms_engine_chooses_it_or_is_refused(model):
    plan = json.loads(run(f"{model} --kv-cache-dtype fp8 --dry-run").stdout)
    assert (plan["backend"], plan["engine_args"]) == ("vllm", {"kv_cache_dtype": "fp8"})
    assert "kv_cache_dtype" in plan["reason"]
    assert "--kv-cache-dtype cannot be honoured: only vLLM's engine has it" in error_of(
        f"{model} --kv-cache-dtype fp8 --backend native"
    )


def test_memory_graphs_and_length_reach_both_backends(model):
    line = f"{model} --gpu-memory-utilization 0.5 --enforce-eager --max-model-len auto"
    native = plan_of(f"{line} -sc.model {model} -sc.gpu_fraction 0.2").resolved
    assert (native.runtime.cuda_graphs, native.runtime.share_for(0.8)) == (False, 0.4)
    assert native.drafts[0][0].runtime(native.runtime).gpu_memory_share == 0.1
    vllm = plan_of(f"{line} --backend vllm --engine-args.gpu_memory_utilization 0.7").resolved
    runtime = replace(vllm.runtime, gpu_memory_share=vllm.runtime.share_for(1))
    given = engine_arguments(vllm.spec, runtime, 1, 0, 4, vllm.vllm.arguments)
    assert [given[key] for key in ("gpu_memory_utilization", "enforce_eager", "max_model_len")] == [
        0.5,
        True,
        -1,
    ]


def test_sampling_defaults(model, tmp_path):
    def defaults(flags):
        return plan_of(f"{model} {flags}").chat_format.sampling_defaults

    override = "--override-generation-config '{\"temperature\": 0.5}'"
    assert defaults(override) == {"temperature": 0.5, "top_k": 20}
    assert defaults(f"{override} --generation-config vllm") == {"temperature": 0.5}
    assert "or a folder with a generation_config.json" in error_of(f"{model} --generation-config {tmp_path}")
    folder_of(tmp_path, None, tokenizer=False, generation_config={"top_p": 0.8})
    assert defaults(f"--generation-config {tmp_path}") == {"top_p": 0.8}


def test_all_that_is_wrong_is_named_in_one_error():
    lines = error_of(
        "m -pp 2 --fully-sharded-loras --lora-target-modules a b --async-scheduling "
        "--limit-mm-per-prompt.image 4 --ssl-keyfile k.pem --hf-token SECRET --api-kye SECRET "
        "--max-num-seqs many"
    ).splitlines()[1:]
    assert [line.split()[0] for line in lines[:7]] == [
        *("--pipeline-parallel-size", "--fully-sharded-loras", "--lora-target-modules", "--async-scheduling"),
        *("--limit-mm-per-prompt", "--ssl-keyfile", "--hf-token"),
    ]
    assert lines[0].endswith("a model is split only by --tensor-parallel-size")
    assert lines[7].strip() == "unknown flag --api-kye (did you mean --api-key?)"
    assert "max_num_seqs" in lines[8]
    assert "SECRET" not in str(lines)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "Missing argument 'MODEL'"),
        ("--enforce-eagre m", "unknown flag --enforce-eagre (did you mean --enforce-eager?)"),
        ("m --dry-rum", "did you mean --dry-run?"),
        ("m n", "more than one MODEL: 'm', 'n'"),
        ("m -tp", "--tensor-parallel-size needs a value"),
        ("m -dp", "--data-parallel-size needs a value"),
        ("m --kv-cache-dtype", "--kv-cache-dtype needs a value"),
        ("m --no-max-num-seqs", "unknown flag --no-max-num-seqs"),
        ("m --port x", "--port"),
        ("m --max-model-len 1.5K", "max_model_len"),
        ("m --gpu-memory-utilization 90", "gpu_memory_utilization"),
        ("m -sc 3 -sc.method ngram", "speculative_config is not a mapping"),
        ("m --enforce-eager --cuda-graphs=true -dp 2 --num-replicas 3", "it contradicts --num-replicas"),
        ("m -dp 8 -ep", "each replica holds all experts"),
        ("m --override-generation-config.max_new_tokens 5", "max_new_tokens"),
        ("m --override-generation-config.top_p 2", "top_p"),
        ("m --config missing.yaml", "missing.yaml cannot be read"),
    ],
)
def test_a_bad_command_line_gets_its_cause(line, cause):
    assert cause in error_of(line)


def test_a_file_of_vllms_flags_under_the_command_line(tmp_path, started):
    (path := tmp_path / "flags.yaml").write_text(
        "model: m\nport: 6379\napi-key: [one, two]\ntensor-parallel-size: 4\nenforce-eager: true\n"
        f"uvicorn-log-level: info\nmax_model_len: 8K\nspeculative-config: '{json.dumps(NGRAM)}'\n"
    )
    assert run(f"--config {path} -tp 2 --cuda-graphs").exit_code == run(f"n --config {path}").exit_code == 0
    (config, keys), (other, _) = started
    assert (config["http_options"]["port"], keys) == (6379, "one\ntwo")
    assert config["applications"][0]["args"] == {
        **{"model": "m", "tensor_parallel_size": 2, "cuda_graphs": True},
        **{"max_model_len": 8192, "speculative_config": NGRAM},
    }
    assert other["applications"][0]["args"]["model"] == "n"
    assert "follows --config" in error_of(str(path))


def serve_file(folder, args, **more):
    application = {"import_path": "app.main:build", "args": args} | more
    (folder / "serve.yaml").write_text(yaml.safe_dump({"applications": [application]}))
    return folder / "serve.yaml"


def test_the_same_names_are_config_keys(tmp_path):
    stated = {"model": "m", "enforce_eager": True, "dtype": "half", "kv-cache-dtype": "fp8"}
    ours = {"model": "m", "cuda_graphs": False, "dtype": "float16", "engine_args": {"kv_cache_dtype": "fp8"}}
    assert parse_server_config(stated) == ServerConfig(**ours)
    assert args_of(str(serve_file(tmp_path, stated))) == ours
    assert args_of(f"{serve_file(tmp_path, ours)} --no-enforce-eager --kv-cache-dtype auto") == ours | {
        "cuda_graphs": True,
        "engine_args": {"kv_cache_dtype": "auto"},
    }
    assert translate({"swap_space": 0, "hf_overrides": None, "skip_tokenizer_init": False}) == {}
    with pytest.raises(ConfigError, match=r"api_key cannot be .*; max_cpu_loras cannot be") as refusal:
        translate({"api_key": "SECRET", "max_cpu_loras": 8})
    assert "SECRET" not in str(refusal.value)


def test_keys_reach_the_cluster_by_its_environment_alone(started):
    run("m --api-key one 007")
    run("m", VLLM_API_KEY="theirs")
    run("m", VLLM_API_KEY="theirs", OUTRIDER_API_KEY="ours")
    assert [keys for _, keys in started] == ["one\n007", "theirs", "ours"]
    assert started[0][0] == started[1][0]


def test_a_key_is_never_lost_or_shown(tmp_path):
    overridden = serve_file(tmp_path, {"model": "m"}, runtime_env={"env_vars": {"OUTRIDER_API_KEY": "x"}})
    (broken := tmp_path / "flags.yaml").write_text("api-key: SECRET: 1")
    for line, cause in {
        "m --api-key SECRET --address auto": "Set OUTRIDER_API_KEY where Ray starts",
        f"{overridden} --api-key SECRET": "runtime_env",
        "m --api-key SECRET ''": "not empty",
        "m --api-key -SECRET": "--api-key=VALUE",
        "--api-key SECRET SECRET": "Missing argument 'MODEL'",
        f"m --config {broken}": "line 1",
    }.items():
        assert cause in (error := error_of(line))
        assert "SECRET" not in error


def test_each_of_vllms_names_has_one_fate():
    ours = ServerConfig.model_fields.keys()
    assert not (FORWARDED_TO_ENGINE & REFUSED.keys() or ours & (FORWARDED_TO_ENGINE | REFUSED.keys()))
    assert NO_OP_VALUES.keys() | ON_UNLESS_GIVEN <= FORWARDED_TO_ENGINE | REFUSED.keys()
    assert set(SHORT.values()) - KNOWN == {"help"}
    check_arguments(dict.fromkeys(FORWARDED_TO_ENGINE))


@pytest.mark.parametrize("name", main.list_commands(None))
def test_help_describes_every_flag(name):
    shown = CliRunner().invoke(main, [name, "--help"]).output
    options = [each for each in main.get_command(None, name).params if isinstance(each, click.Option)]
    described = {each.opts[0]: each.help for each in options}
    if name == "serve":
        described |= {flag_of(key): field.description for key, field in ServerConfig.model_fields.items()}
    assert described
    assert [flag for flag, text in described.items() if flag not in shown or (text or "[")[0] == "["] == []
