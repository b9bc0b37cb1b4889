"""Writes a tiny checkpoint as a GGUF file, with the names and changes of llama.cpp's converter."""

import json
import re
import shutil
from collections import defaultdict
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from engine.quant.matrix import BLOCK_TYPES
from engine.quant.random_blocks import random_blocks
from tests.support.models import byte_tokenizer

NAMES = {"llama": "llama", "mixtral": "llama", "smollm3": "smollm3", "qwen2": "qwen2", "qwen3": "qwen3"}
NAMES |= {"qwen3_moe": "qwen3moe", "phi3": "phi3", "gemma3_text": "gemma3", "gemma4_text": "gemma4"}
NAMES |= {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "gpt_oss": "gpt-oss"}
NAMES |= {"glm4_moe": "glm4moe"}
_SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.rope_pattern": "no_rope_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_RESPELLED = (
    (r"block_sparse_moe\.experts\.w1", "mlp.experts.gate_proj"),
    (r"block_sparse_moe\.experts\.w2", "mlp.experts.down_proj"),
    (r"block_sparse_moe\.experts\.w3", "mlp.experts.up_proj"),
    (r"(_proj|correction)_bias$", r"\1.bias"),
    (r"dt_bias$", "dt_proj.bias"),
    (r"(_proj|sinks|layer_scalar)$", r"\1.weight"),
    (r"model\.layers\.(\d+)\.router\.scale", r"blk.\1.ffn_gate_inp.scale"),
    (r"model\.layers\.(\d+)\.router\.per_expert_scale", r"blk.\1.ffn_down_exps.scale"),
)


def byte_vocabulary():
    ids = byte_tokenizer().get_vocab()
    stated = {"model": "gpt2", "pre": "gpt-2", "tokens": sorted(ids, key=ids.get)}
    stated |= {"token_type": [1] * 256 + [3, 3], "bos_token_id": 256, "eos_token_id": 257}
    return vocabulary(**stated)


def vocabulary(**stated):
    return {f"tokenizer.ggml.{key}": value for key, value in stated.items()}


def write_gguf(path, folder, types=None, metadata=None, tensors=None, **options):
    """`types` maps patterns in the original's names to types. The weights that the file stands for are
    saved in `original_of(path)`. `metadata` and `tensors` replace the file's, and None removes one.
    """
    config = json.loads(Path(folder, "config.json").read_text())
    architecture, weights, blocks = NAMES[config["model_type"]], load_file(f"{folder}/model.safetensors"), {}
    for seed, (key, weight) in enumerate(weights.items()):
        kind = next((kind for pattern, kind in (types or {}).items() if re.search(pattern, key)), None)
        if kind and weight.dim() == 2:
            kind = gguf.GGMLQuantizationType[kind]
            blocks[key] = _quantised(weight, kind, seed), kind
            weights[key] = torch.from_numpy(gguf.dequantize(*blocks[key]).copy())
    if types:
        shutil.copytree(folder, original_of(path))
        save_file(weights, f"{original_of(path)}/model.safetensors", {"format": "pt"})
    stored = {key: blocks.get(key, (weight.numpy(), None)) for key, weight in weights.items()}
    settings, extra = _settings(transformers.AutoConfig.from_pretrained(folder), config)
    stated = {f"{architecture}.{key}": value for key, value in settings.items()} | byte_vocabulary()
    stored = _converted(architecture, config, stored) | {
        key: (np.float32(v), None) for key, v in extra.items()
    }
    stored |= {key: value if value is None else (value, None) for key, value in (tensors or {}).items()}
    return write_raw(path, architecture, stated | (metadata or {}), stored, **options)


def original_of(path):
    return f"{path}-original"


def write_raw(path, architecture, metadata, tensors=None, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, stored in (tensors or {}).items():
        if stored is not None:
            writer.add_tensor(key, np.ascontiguousarray(stored[0]), raw_dtype=stored[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def _quantised(weight, kind, seed):
    if kind.name.endswith("_K"):  # which the package cannot round to
        blocks = random_blocks(BLOCK_TYPES[kind.name], *weight.shape, seed, float(weight.std()))
        return blocks.data.flatten(1).numpy()
    return gguf.quantize(weight.numpy(), kind).view(np.uint8)


def _settings(loaded, config):
    """The metadata, and the tensors that hold more of the config."""
    found = {key: [config[n] for n in names.split() if config.get(n)] for key, names in _SETTINGS.items()}
    own, extra, dim = {key: values[0] for key, values in found.items() if values}, {}, config["head_dim"]
    sliding = [kind == "sliding_attention" for kind in config.get("layer_types") or ()]
    own["attention.sliding_window_pattern"] = sliding or None
    own["ssm.inner_size"] = config.get("linear_num_value_heads", 0) * config.get("linear_value_head_dim", 0)
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    turned, kind = int(dim * rope.get("partial_rotary_factor", 1)), rope["rope_type"]
    own |= {"rope.freq_base": rope["rope_theta"], "rope.dimension_count": turned}
    own["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if kind in ("linear", "yarn"):
        own |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
        own["rope.scaling.yarn_attn_factor"] = rope.get("attention_factor", rope.get("attn_factor"))
    elif kind == "llama3":
        scaled, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS[kind](loaded)
        extra["rope_freqs.weight"] = rope["rope_theta"] ** -(np.arange(0, dim, 2) / dim) / scaled.numpy()
    elif kind == "longrope":
        extra = {f"rope_factors_{each}.weight": rope[f"{each}_factor"] for each in ("short", "long")}
        own["rope.scaling.attn_factor"] = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS[kind](loaded)[
            1
        ]
    elif kind == "proportional":  # Gemma 4, whose last layer is a full one
        layers = [loaded.per_layer_config[index] for index in range(len(sliding))]
        pairs, rotated = layers[-1].head_dim // 2, rope["partial_rotary_factor"]
        extra["rope_freqs.weight"] = [1.0 if pair < pairs * rotated else 1e30 for pair in range(pairs)]
        own |= {"attention.key_length": 2 * pairs, "attention.key_length_swa": dim}
        own["attention.head_count_kv"] = [each.num_key_value_heads for each in layers]
        if config["use_double_wide_mlp"]:
            shared, width = config["num_kv_shared_layers"], config["intermediate_size"]
            own["feed_forward_length"] = [width] * (len(layers) - shared) + [2 * width] * shared
    return own, extra


def _converted(architecture, config, stored):
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, stacks, result = (
        gguf.get_tensor_name_map(number, config["num_hidden_layers"]),
        defaultdict(list),
        {},
    )
    for key in sorted(stored):
        stacks[re.sub(r"experts\.\d+\.", "experts.", key)].append(key)
    for key, members in stacks.items():
        data, kind = stored[members[0]]
        data = data if members == [key] else np.stack([stored[each][0] for each in members])
        for pattern, replacement in _RESPELLED:
            key = re.sub(pattern, replacement, key)
        for own, changed in _changed(architecture, config, key.replace("language_model.", ""), data):
            result[names.get_name(own, (".weight", ".bias")) or own] = changed, kind
    return result


def _changed(architecture, config, key, data):
    if architecture in ("llama", "smollm3") and re.search("[qk]_proj", key):
        data = (
            data.reshape(-1, 2, config["head_dim"] // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        )
    if architecture.startswith(("gemma3", "qwen35")) and re.search(r"(?<!linear_attn\.)norm\.weight", key):
        data = data + 1
    if architecture == "gpt-oss" and ".experts." in key:
        data = data.swapaxes(1, 2) if data.ndim == 3 else data
        if "gate_up" in key:
            return [(key.replace("gate_up", name), data[:, at::2]) for at, name in enumerate(("gate", "up"))]
    if re.search(r"linear_attn\.(?!norm)", key):
        data = -np.exp(data) if "A_log" in key else data.squeeze()
        data = _tiled(config, data.T).T if "out_proj" in key else _tiled(config, data)
    return [(key, data[0] if "shared_expert_gate" in key else data)]


def _tiled(config, data):
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    size = heads if len(data) == heads else heads * config["linear_value_head_dim"]
    values = data[-size:].reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1)
    return np.concatenate([data[:-size], values.reshape(data[-size:].shape)])
