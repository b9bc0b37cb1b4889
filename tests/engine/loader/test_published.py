"""Published quantised checkpoints mean what their plain copies do, and stay packed."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.errors import ConfigError
from engine.loader.published.methods import quant_method
from engine.loader.tensor_files import open_tensors
from engine.nn.linear import JoinedLinear
from tests.support import published
from tests.support.engine import Engine, speculated
from tests.support.models import random_prompts, stock_greedy

SHAPE = {"hidden_size": 128, "intermediate_size": 384}  # Two ranks split a group of 128 inputs.
GPT_OSS = {"hidden_size": 128, "intermediate_size": 96}
METHODS = {
    "AWQ": published.awq(128),
    "AWQ by 64": published.awq(64),
    "GPTQ": published.gptq(32),
    "GPTQ 2 by channel": published.gptq(-1, "gptq_v2"),
    "symmetric": published.pack_quantized(128, symmetric=True),
    "with zero points": published.pack_quantized(32, symmetric=False),
    "FP8 blocks": published.fp8((128, 128)),
    "FP8 channels": published.fp8("channel"),
    "FP8 tensors": published.fp8("tensor"),
}
PROMPTS, DOWN = tuple(random_prompts(2, 20, 40)), "model.layers.0.mlp.down_proj."


@pytest.fixture(scope="module")
def copies(tiny, tmp_path_factory):
    made = {}

    def write(name):
        if name not in made and name == "MXFP4":
            source, pattern = tiny("gpt_oss", **GPT_OSS), r"experts\.\w+_proj$"
            made[name] = published.write_published(
                source, tmp_path_factory.mktemp("q"), published.mxfp4(), pattern
            )
        elif name not in made:
            made[name] = published.write_published(tiny(**SHAPE), tmp_path_factory.mktemp("q"), METHODS[name])
        return made[name]

    return write


def first_logprobs(engine):
    outputs = engine.run(PROMPTS, 1, depth=0, prompt_logprobs=0)
    return torch.tensor([each.chosen for output in outputs for each in output.prompt_logprobs])


@pytest.mark.parametrize("name", METHODS)
def test_every_tensor_has_exactly_the_numbers_that_it_stands_for(copies, name):
    stored, meant = copies(name)
    tensors = open_tensors(stored, torch.float32)
    for key, expected in load_file(Path(meant, "model.safetensors")).items():
        assert torch.equal(tensors.read(key, tuple(expected.shape)), expected), key
    part = tensors.matrix(f"{DOWN}weight", (128, 384), slice(3, 50), slice(192, 384))
    assert torch.equal(part.expand(torch.float32), tensors.read(f"{DOWN}weight", (128, 384))[3:50, 192:])


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["AWQ", "GPTQ", "symmetric", "FP8 blocks", "MXFP4"])
def test_it_serves_packed_and_drafts_change_nothing(tiny, copies, request, name, ranks):
    (stored, meant), second = copies(name), request.getfixturevalue("second_rank") if ranks == 2 else None
    in_torch = Engine(stored, None, second, cpu_kernels=False)
    assert in_torch.tokens(PROMPTS, 12) == stock_greedy(meant, PROMPTS, 12)
    exact, plain_bytes = first_logprobs(in_torch), in_torch.target.rank.decoder.weights.layer_bytes

    draft = tiny("gpt_oss", **GPT_OSS) if name == "MXFP4" else copies("FP8 channels")[0]
    engine = Engine(stored, {"model": draft}, second)
    assert engine.target.rank.decoder.weights.layer_bytes < (0.6 if name == "MXFP4" else 0.42) * plain_bytes
    # The kernels round the inputs of integer weights to eight bits.
    assert (first_logprobs(engine) - exact).abs().mean() < (1e-3 if "FP8" in name else 0.1)
    options = {"temperature": 0.8, "seed": 1}
    outputs = engine.run(PROMPTS, 40, depth=3, **options)
    assert [output.tokens for output in outputs] == engine.tokens(PROMPTS, 40, depth=0, **options)
    assert speculated(outputs)


@pytest.mark.parametrize(
    ("architecture", "pattern"),
    [
        ("qwen3_5_text", r"_proj(_qkv|_z)?\.weight$"),
        ("llama", r"[qk]_proj\.weight$"),
        ("qwen3_moe", r"_proj\.weight$"),
    ],
)
def test_what_the_maker_left_in_plain_floats_stays_so(tiny, tmp_path, architecture, pattern):
    stored, meant = published.write_published(tiny(architecture), tmp_path, published.fp8("channel"), pattern)
    engine = Engine(stored)
    linears = list(engine.target.rank.decoder.weights.layer_linears())
    assert any(isinstance(each, JoinedLinear) for each in linears) == (architecture != "qwen3_moe")
    torch.testing.assert_close(first_logprobs(engine), first_logprobs(Engine(meant)), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "key", "change", "cause"),
    [
        ("AWQ", "scales", lambda own: own[:2], "scales of the shape"),
        ("AWQ", "qzeros", lambda own: None, "lacks its qzeros"),
        ("AWQ", "qweight", lambda own: own[:256], "256 inputs"),
        ("GPTQ", "g_idx", lambda own: own.flip(0), "order of the activations"),
        ("GPTQ", "qweight", lambda own: own.long(), "not a matrix of int32"),
        ("FP8 blocks", "weight_scale_inv", lambda own: own[:, :2], "does not fit the block size"),
        ("FP8 channels", "weight", lambda own: own.view(torch.int8), "int8"),
    ],
)
def test_a_damaged_matrix_is_refused_by_name(tiny, tmp_path, name, key, change, cause):
    stored, _ = published.write_published(tiny(**SHAPE), tmp_path, METHODS[name])
    file = Path(stored, "model.safetensors")
    tensors = {each: own.clone() for each, own in load_file(file).items()}
    if (changed := change(tensors.pop(DOWN + key))) is not None:
        tensors[DOWN + key] = changed.contiguous()
    save_file(tensors, file)
    with pytest.raises(ConfigError, match=f"down_proj.*{cause}"):
        open_tensors(stored, torch.float32).matrix(f"{DOWN}weight", (128, 384))


def with_weights(**weights):
    settings = json.loads(json.dumps(METHODS["symmetric"][0]))
    settings["config_groups"]["group_0"]["weights"] |= weights
    return settings


@pytest.mark.parametrize(
    ("settings", "lacking"),
    [
        ({"quant_method": "bitsandbytes"}, "the method bitsandbytes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "cannot be read"),
        ({"quantization": {"quant_algo": "NVFP4"}}, "NVFP4"),
        ({"quantization": {"quant_algo": "FP8"}}, None),
        (METHODS["AWQ"][0] | {"version": "GEMV"}, "gemv"),
        (METHODS["AWQ"][0] | {"quant_method": "AWQ", "version": "GEMM"}, None),
        (METHODS["GPTQ"][0] | {"bits": 8}, "8 bits"),
        (METHODS["GPTQ"][0] | {"desc_act": True}, "desc_act"),
        (METHODS["GPTQ"][0] | {"desc_act": True, "static_groups": True}, None),
        (METHODS["GPTQ"][0] | {"dynamic": {"-:.*attn.*": {}}}, None),
        (METHODS["GPTQ"][0] | {"dynamic": {"+:.*attn.*": {"bits": 8}}}, "8 bits"),
        (with_weights(actorder="group"), "actorder"),
        (with_weights(actorder="weight"), None),
        (with_weights(group_size=16), "groups of 16"),
        (with_weights(type="float"), "float4"),
        (with_weights() | {"transform_config": {"config_groups": {"u": {}}}}, "transforms"),
        ("fp8", "not an object"),
    ],
)
def test_a_config_says_what_the_native_backend_lacks(settings, lacking):
    found = quant_method({"text_config": {"quantization_config": settings}}).unsupported
    assert found is None if lacking is None else lacking in found
