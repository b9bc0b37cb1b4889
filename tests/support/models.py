"""Models for tests, and stock transformers as the reference."""

import copy
import functools
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from engine.loader import hub
from engine.loader.config import read_config
from engine.loader.tokenizer import load_tokenizer
from engine.native import describe

transformers.logging.disable_progress_bar()

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 258
WINDOW = 12

_SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 257,
}
_SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW}
_GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 4}
_GROUPED |= {"topk_group": 2, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 32}
ARCHITECTURES = {
    "gemma3_text": _ALTERNATING | {"query_pre_attn_scalar": 24, "final_logit_softcapping": 3.0},
    "gemma4_text": _ALTERNATING
    | {"global_head_dim": 64, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gemma4_unified_text": _ALTERNATING
    | {"global_head_dim": 64, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt2": {"n_inner": 128},
    "gpt_oss": _ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 0.7},
    "mixtral": {"sliding_window": WINDOW, "num_local_experts": 4},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _SHARED_EXPERT,
    "qwen3_next": _HYBRID | _SHARED_EXPERT | {"mlp_only_layers": [1]},
    "smollm3": _SLIDING | {"no_rope_layer_interval": 2},
    "deepseek_v3": _GROUPED
    | {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "head_dim": 8}
    | {"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 16},
    "glm4_moe_lite": _GROUPED
    | {"n_group": 1, "topk_group": 1, "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16}
    | {"head_dim": 8, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 32},
    "glm4_moe": _GROUPED | {"use_qk_norm": True, "attention_bias": True},
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "phi3": {"sliding_window": WINDOW, "hidden_size": 128, "partial_rotary_factor": 0.5},
    "qwen2": _SLIDING | {"max_window_layers": 1},
    "qwen3": _SLIDING | {"max_window_layers": 1},
    "qwen3_moe": _SLIDING
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "norm_topk_prob": True}
    | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
}

# As the small Gemma 4 models are: the later layers share keys and values, and each layer has an embedding.
SMALL_GEMMA4 = {"enable_moe_block": False, "attention_k_eq_v": False, "use_double_wide_mlp": True}
SMALL_GEMMA4 |= {
    "num_hidden_layers": 4,
    "layer_types": _ALTERNATING["layer_types"] * 2,
    "num_kv_shared_layers": 2,
}
SMALL_GEMMA4 |= {
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": VOCAB,
    "num_key_value_heads": 1,
}


def byte_tokenizer():
    tokenizer = Tokenizer(BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


class TinyModels:
    def __init__(self, folder):
        self._folder, self._made = folder, {}

    def __call__(self, architecture="llama", noise=0.0, seed=0, **overrides):
        """With `noise`, the same model a little changed: a draft that is often right."""
        key = repr((architecture, noise, seed, overrides))
        if key not in self._made:
            torch.manual_seed(seed)
            config = transformers.AutoConfig.for_model(architecture, **tiny_config(architecture) | overrides)
            self._save(key, transformers.AutoModelForCausalLM.from_config(config), noise)
        return self._made[key]

    def multimodal(self, wrapper, architecture, vision, **overrides):
        """A checkpoint of the model_type `wrapper`, around a text model and a vision tower."""
        key = repr((wrapper, architecture, vision, overrides))
        if key not in self._made:
            torch.manual_seed(0)
            text = tiny_config(architecture) | {"model_type": architecture} | overrides
            config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=dict(vision))
            self._save(key, transformers.AutoModelForImageTextToText.from_config(config), 0.0)
        return self._made[key]

    def _save(self, key, model, noise):
        self._made[key] = str(self._folder / f"{model.config.model_type}-{len(self._made)}")
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # as it starts out, linear attention forgets a token at once
                parameter.data = torch.linspace(-6, -1, len(parameter))
            trivial = parameter.dim() == 1 or name.endswith("bias")  # as norms and biases start out
            parameter.data += (0.1 if trivial else 0) * torch.randn_like(parameter)
            parameter.data *= 1 + noise * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith(("correction_bias", "layer_scalar")):
                buffer += 0.1 * (torch.arange(len(buffer)) - int(name.endswith("scalar"))).sin()
        model.save_pretrained(self._made[key])
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=byte_tokenizer(),
            bos_token="<s>",
            eos_token="</s>",
            pad_token="</s>",
            unk_token="</s>",
            chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:",
        ).save_pretrained(self._made[key])


def tiny_config(architecture):
    return copy.deepcopy(_SHAPE | ARCHITECTURES.get(architecture, {}))


@functools.cache
def spec_of(name, max_model_len=None):
    return describe.describe(name, load_tokenizer(name), max_model_len)


@functools.cache
def downloaded(name):
    return str(hub.locate(name, hub.DESCRIPTION + hub.WEIGHTS))


@functools.cache
def stock(name):
    multimodal = "vision_config" in read_config(name)
    kind = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    return kind.from_pretrained(name, dtype=torch.float32).eval()


@torch.inference_mode()
def stock_logits(name, tokens):
    return stock(name)(torch.tensor([list(tokens)])).logits[0]


@functools.cache
def stock_greedy(name, prompts, count):
    """transformers' own continuation of each prompt, not ended by any token."""
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(p)) + list(p) for p in prompts])
    mask = torch.tensor([[0] * (longest - len(p)) + [1] * len(p) for p in prompts])
    stock(name).generation_config.eos_token_id = None
    output = stock(name).generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return [tuple(row) for row in output[:, longest:].tolist()]


def random_prompts(count, shortest=14, longest=40, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(shortest, longest + 1, (count,), generator=generator).tolist()
    return tuple(tuple(torch.randint(256, (n,), generator=generator).tolist()) for n in lengths)


def cycle(count):
    return "Colours:" + " red green blue gold pink gray" * count


def shared_data(name):
    path = Path(__file__).parents[3] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is outside data, and is not beside this checkout")
    return path
