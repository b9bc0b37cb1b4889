import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.cache.batch import Span, moves_into_place
from engine.cpu.decoder import FusedDecoder
from engine.errors import ConfigError
from engine.model.spec import Runtime
from engine.native.loading import load_decoder
from engine.nn.decoder import Decoder
from engine.tree import ROOT, Tree
from tests.support.models import ARCHITECTURES, SMALL_GEMMA4, random_prompts, spec_of, stock, stock_logits

(PROMPT,) = random_prompts(1, 61, 61)
BLOCKS = [5, 2, 7, 0]
# Deeper than the sliding window, with siblings between the nodes of its longest path.
TREE = Tree(tuple(range(10, 30)), (ROOT, ROOT, 1, 0, 2, 2, 5, *range(6, 18), 3))


def path_to(node):
    return [] if node == ROOT else [*path_to(TREE.parents[node]), node]


def verify_tree(decoder):
    """Reads the prompt in two chunks, then verifies the tree. Returns the logits of root and nodes."""
    length = len(PROMPT)
    first, other = Span(PROMPT[:35], BLOCKS, 0, length), Span(PROMPT[:9], [1], 0, 9, num_logits=1)
    if decoder.cache.recurrent:
        decoder.cache.recurrent.assign([first, other])
    decoder.forward([first])
    decoder.forward([other, Span(PROMPT[35:-1], BLOCKS, 35, length)])
    rows = (PROMPT[-1], *TREE.tokens)
    return decoder.forward([Span(rows, BLOCKS, length - 1, length, TREE.parents, len(rows))])


def assert_matches_stock(name, runtime, tolerance=2e-4, max_model_len=None):
    decoder = load_decoder(spec_of(name, max_model_len), runtime)
    logits = verify_tree(decoder).cpu()
    for node in range(ROOT, len(TREE)):
        expected = stock_logits(name, [*PROMPT, *(TREE.tokens[i] for i in path_to(node))])[-1]
        torch.testing.assert_close(logits[node + 1], expected, atol=tolerance, rtol=0)

    path = path_to(18)
    decoder.cache.move(moves_into_place(BLOCKS, len(PROMPT), path))
    tokens = [*PROMPT, *(TREE.tokens[i] for i in path), 99]
    after = decoder.forward([Span([99], BLOCKS, len(tokens) - 1, len(tokens), num_logits=1)])
    torch.testing.assert_close(after[0].cpu(), stock_logits(name, tokens)[-1], atol=tolerance, rtol=0)
    return decoder


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_node_of_a_tree_has_the_stock_logits_of_its_path(tiny, architecture, kernels):
    decoder = assert_matches_stock(tiny(architecture), Runtime(cpu_kernels=kernels))
    assert type(decoder) is (FusedDecoder if kernels and architecture != "gpt2" else Decoder)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_same_on_cuda(tiny, architecture):
    assert_matches_stock(tiny(architecture), Runtime(device="cuda", kv_cache_tokens=512), 2e-3)


_SCALED = {"rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 128}
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_LONG = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"head_dim": 10, "hidden_size": 40, "intermediate_size": 50}),
        (
            "llama",
            {
                "rope_parameters": _SCALED
                | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            },
        ),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
        ("qwen2", {"rope_parameters": _SCALED | {"rope_type": "yarn"}}),
        ("phi3", {"rope_parameters": _LONG, "original_max_position_embeddings": 128}),
        ("glm4_moe", {"use_qk_norm": False, "n_group": 1, "topk_group": 1, "n_shared_experts": 2}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}),
        (
            "deepseek_v3",
            {"rope_parameters": _SCALED | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}},
        ),
        ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 3}),
        ("gemma4_text", SMALL_GEMMA4),
        ("gemma4_text", {"enable_moe_block": False}),
        ("gemma3_text", {"rope_parameters": _GEMMA_ROPE, "tie_word_embeddings": True}),
        ("qwen3_5_text", {"linear_key_head_dim": 10, "linear_num_key_heads": 4, "linear_conv_kernel_dim": 2}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": True}),
    ],
)
def test_variants_of_an_architecture(tiny, architecture, config):
    assert_matches_stock(tiny(architecture, **config), Runtime())


_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}}


@pytest.mark.parametrize(
    ("wrapper", "architecture", "vision", "config"),
    [
        ("gemma3", "gemma3_text", _TOWER, {"final_logit_softcapping": None}),
        ("gemma4", "gemma4_text", _TOWER | {"num_key_value_heads": 2, "position_embedding_size": 16}, {}),
        ("llava", "llama", _TOWER, {}),
        ("mistral3", "mistral", _TOWER, {}),
        ("qwen2_5_vl", "qwen2_5_vl_text", _QWEN_TOWER, _SECTIONS | {"hidden_size": 128}),
        ("qwen3_vl", "qwen3_vl_text", _QWEN_TOWER | {"deepstack_visual_indexes": []}, _SECTIONS),
        ("qwen3_5", "qwen3_5_text", _QWEN_TOWER, {}),
        ("qwen3_5_moe", "qwen3_5_moe_text", _QWEN_TOWER, {}),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint(tiny, wrapper, architecture, vision, config):
    assert_matches_stock(tiny.multimodal(wrapper, architecture, vision, **config), Runtime())


def test_experts_stored_as_one_tensor(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_moe"), tmp_path / "fused")
    save_file(dict(stock(tiny("qwen3_moe")).state_dict()), folder / "model.safetensors")
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(folder / "model.safetensors")
    assert_matches_stock(str(folder), Runtime())


def test_weights_in_several_files(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    stock(tiny()).save_pretrained(folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_matches_stock(str(folder), Runtime())


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.08), ("float16", 0.01)])
def test_sixteen_bits_are_close(tiny, dtype, tolerance, kernels):
    assert_matches_stock(tiny(), Runtime(dtype=dtype, cpu_kernels=kernels), tolerance)


def test_an_int8_draft_is_close(tiny):
    assert_matches_stock(tiny(), Runtime(quantization="int8"), 0.12)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "smollm3", "gemma3_text", "qwen3_5_text"])
def test_the_kernels_give_a_tree_the_very_bits_of_plain_decoding(tiny, architecture):
    decoder = load_decoder(spec_of(tiny(architecture)), Runtime(dtype="bfloat16"))
    together = verify_tree(decoder)
    tokens = [*PROMPT, *(TREE.tokens[i] for i in path_to(18))]
    alone = [decoder.forward([Span([t], [9, 8, 4], i, i + 1, num_logits=1)])[0] for i, t in enumerate(tokens)]
    assert torch.equal(torch.stack(alone[len(PROMPT) :]), together[[i + 1 for i in path_to(18)]])


def test_damaged_weights_are_named(tiny, tmp_path):
    folder = Path(shutil.copytree(tiny(), tmp_path / "damaged"))
    spec, weights = spec_of(str(folder)), load_file(Path(tiny(), "model.safetensors"))
    key = "model.layers.1.mlp.up_proj.weight"
    for stored, message in [
        ({k: v for k, v in weights.items() if k != key}, f"lack {key}"),
        (weights | {key: torch.zeros(3, 3)}, r"up_proj.weight has the shape \(3, 3\)"),
    ]:
        save_file(stored, folder / "model.safetensors")
        with pytest.raises(ConfigError, match=message):
            load_decoder(spec, Runtime())
    (folder / "model.safetensors").write_text(json.dumps("cut short"))
    with pytest.raises(ConfigError, match="cannot be read"):
        load_decoder(spec, Runtime())
