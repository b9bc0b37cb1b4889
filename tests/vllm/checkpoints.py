"""Tiny checkpoints of the kinds that only vLLM is asked to run here, and of vLLM's own speculators."""

import functools
import json
import shutil
from pathlib import Path

import torch
import transformers

from app.config.server import ServerConfig
from app.plan.vllm_settings import vllm_settings
from engine.device.parallel import Shard
from engine.loader.config import outline
from engine.loader.tokenizer import load_tokenizer
from engine.vllm.target import VllmTarget
from tests.support import heads
from tests.support.engine import Engine
from tests.support.folders import MISTRAL_DATA
from tests.support.models import VOCAB, byte_tokenizer
from tests.vllm.settings import ENGINE_ARGS

DEPTH = 3
_TEXT = {"vocab_size": VOCAB, "hidden_size": heads.WIDTH, "intermediate_size": 128, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 1024}
_TEXT |= {"initializer_range": 0.08, "tie_word_embeddings": False, "bos_token_id": 256, "eos_token_id": 257}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_GEMMA = _TEXT | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
_GEMMA |= {"global_head_dim": 64, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}


def _save(folder, kind, config, few_tokens=False):
    torch.manual_seed(0)
    model = getattr(transformers, kind)(config)
    for parameter in model.parameters():  # norms and biases start out trivial
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.dim() == 1)
    if few_tokens:
        favour_few_tokens(model.lm_head.weight.data)
    model.save_pretrained(folder)
    transformers.TokenizersBackend(tokenizer_object=byte_tokenizer(), eos_token="</s>").save_pretrained(
        folder
    )
    return str(folder)


def favour_few_tokens(head):
    """One of four tokens always wins, so a random speculator is often right, and often wrong."""
    head[4:] *= 0.01
    head[2:4] = -head[:2]


def multimodal(folder):
    """Qwen3-VL, with no processor files: its text model is under `model.language_model.`."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    vision = _VISION | {"deepstack_visual_indexes": [0]}
    text = _TEXT | {"rope_parameters": rope, "num_hidden_layers": heads.LAYERS}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision)
    return _save(folder, "Qwen3VLForConditionalGeneration", config)


def hybrid(folder):
    """Qwen3.5, with linear attention in most layers, and with an MTP layer."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    text = _TEXT | {"rope_parameters": rope | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}}
    text |= {"layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": heads.LAYERS}
    text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "mtp_num_hidden_layers": 1}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=_VISION)
    bare = _save(folder.with_suffix(".bare"), "Qwen3_5ForConditionalGeneration", config)
    return heads.with_qwen_mtp(bare, bare, folder)


def mixture(folder):
    """Mixtral, whose only tokenizer file is a real `tekken.json`."""
    config = transformers.MixtralConfig(**_TEXT, num_local_experts=4)
    _save(folder, "MixtralForCausalLM", config)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    shutil.copy(MISTRAL_DATA / "tekken_240911.json", folder / "tekken.json")
    return str(folder)


def qwen3(folder):
    config = transformers.Qwen3Config(**_TEXT | heads.TARGET)
    return _save(folder, "Qwen3ForCausalLM", config, few_tokens=True)


def gemma4(folder):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 16}
    config = transformers.Gemma4Config(text_config=_GEMMA, vision_config=vision, tie_word_embeddings=False)
    return _save(folder, "Gemma4ForConditionalGeneration", config, few_tokens=True)


def served(model, proposers):
    """The engine on vLLM, from the settings that a deployment would have."""
    settings = vllm_settings(
        ServerConfig(model=model, backend="vllm", engine_args=ENGINE_ARGS, speculative_config=proposers)
    )

    def load(spec, runtime):
        return VllmTarget(spec, runtime, Shard(), min(DEPTH, settings.depth), settings.arguments)

    spec = outline(model, load_tokenizer(model), 256)
    limits = {"max_num_batched_tokens": 64, "max_num_seqs": 4, "kv_cache_tokens": 1024}
    return Engine(model, proposers, load=load, spec=spec, **limits)


@functools.cache
def _stock(model):
    (kind,) = json.loads(Path(model, "config.json").read_text())["architectures"]
    return getattr(transformers, kind).from_pretrained(model, dtype=torch.float32).eval()


@torch.inference_mode()
def reference(model, tokens):
    """transformers' logits and hidden states for that text."""
    output = _stock(model)(torch.tensor([list(tokens)]), output_hidden_states=True, use_cache=False)
    return output.logits[0], [each[0] for each in output.hidden_states]


def assert_greedy(model, prompt, output):
    """Each token is transformers' choice after those before it, and has its log-probability."""
    logits, _ = reference(model, [*prompt, *output.tokens[:-1]])
    best = logits[len(prompt) - 1 :].log_softmax(1).max(1)
    assert list(output.tokens) == best.indices.tolist()
    torch.testing.assert_close(
        torch.tensor([e.chosen for e in output.logprobs]), best.values, atol=2e-3, rtol=0
    )
