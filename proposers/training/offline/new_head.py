"""What a new MTP head consists of: its layer's config, its initial weights and its reduced vocabulary."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from engine.model.spec import ModelSpec
from proposers.training.offline.answers import TrainingAnswer

# The sliding window equals the length of a training sequence, so a long context is nothing new to the head.
WINDOW = 128
_HEAD_DIM = 64
_MIN_VOCABULARY, _MAX_VOCABULARY = 4096, 32768
_MIN_PROMPTS = 5  # A token counts as frequent only if it is in the answers to this many prompts.


def layer_config(target: ModelSpec) -> dict[str, Any]:
    """Returns the transformers config of the head's one layer, which is dense whatever the target is."""
    heads = max(1, target.width // _HEAD_DIM)
    return {
        "model_type": "mistral",
        "num_hidden_layers": 1,
        "hidden_size": target.width,
        "intermediate_size": 2 * target.width,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // next(group for group in (4, 3, 2, 1) if heads % group == 0),
        "head_dim": _HEAD_DIM,
        "sliding_window": WINDOW,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
    }


def initial_weights(config: dict[str, Any], states: torch.Tensor) -> dict[str, torch.Tensor]:
    """Returns random weights, under the names of an MTP layer in DeepSeek-V3's checkpoint.

    They start as a pass-through for hidden states like `states`, since training would take long to find one.
    """
    width, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[f"num_{kind}_heads"] * _HEAD_DIM for kind in ("attention", "key_value"))
    shapes = {
        "eh_proj": (width, 2 * width),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    weights = {name: torch.empty(shape).uniform_(-1, 1) / shape[1] ** 0.5 for name, shape in shapes.items()}
    weights["eh_proj"].mul_(0.3)[:, width:] += 0.5 * torch.eye(width)
    weights |= {name: torch.ones(width) for name in ("enorm", "input_layernorm", "post_attention_layernorm")}
    scale = states[torch.randint(len(states), (4096,))].float().square().mean(0).sqrt().clamp_min(1e-3)
    weights |= {"hnorm": scale.square().mean().sqrt() / scale, "shared_head.norm": scale}
    return {f"{name}.weight": weight for name, weight in weights.items()}


def frequent_tokens(answers: Sequence[TrainingAnswer], vocab_size: int) -> torch.Tensor:
    """Returns the head's reduced vocabulary. A full LM head would cost more than the head's layer.

    The list is published with the head, so a name or a number from only a few prompts must not get into it.
    """
    by_prompt = defaultdict(list)
    for answer in answers:
        by_prompt[answer.prompt_id].append(answer.tokens[answer.prompt_length :])
    texts = [torch.cat(own) for own in by_prompt.values()]
    prompts = torch.cat([text.unique() for text in texts]).bincount(minlength=vocab_size)
    counts = torch.cat(texts).bincount(minlength=vocab_size) * (prompts >= _MIN_PROMPTS)
    size = min(vocab_size, max(_MIN_VOCABULARY, min(_MAX_VOCABULARY, int((counts > 5).sum()))))
    # Low token ids get a prior, because they were frequent in the far larger corpus of the tokenizer.
    expected = counts + sum(map(len, texts)) / 12 / (torch.arange(vocab_size) + 200)
    return expected.topk(size).indices.sort().values
