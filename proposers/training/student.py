"""The head as it is trained. Its parameters have the names of an MTP layer in a checkpoint."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from engine.model.operations import rotate
from engine.model.spec import ModelSpec

WINDOW = 128  # of its attention, and of a training example: a long context is then nothing new to it
_HEAD_DIM, _THETA, _EPSILON = 64, 10_000.0, 1e-6
_DROPOUT = 0.1


def layer_config(target: ModelSpec) -> dict[str, Any]:
    """A dense layer whatever the target is, as transformers would describe it."""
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
        "rms_norm_eps": _EPSILON,
        "rope_parameters": {"rope_type": "default", "rope_theta": _THETA},
    }


def _linears(**sizes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})


class Student(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        queries, keys = (config[f"num_{kind}_heads"] * _HEAD_DIM for kind in ("attention", "key_value"))
        self.enorm, self.hnorm, self.input_layernorm, self.post_attention_layernorm, norm = (
            nn.RMSNorm(width, _EPSILON) for _ in range(5)
        )
        self.shared_head = nn.ModuleDict({"norm": norm})
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        self.self_attn = _linears(
            q_proj=(width, queries), k_proj=(width, keys), v_proj=(width, keys), o_proj=(queries, width)
        )
        self.mlp = _linears(gate_proj=(width, inner), up_proj=(width, inner), down_proj=(inner, width))

    @torch.no_grad()
    def start_from(self, states: torch.Tensor) -> None:
        """Begins by passing a state on at its own scale, which it would take many steps to learn."""
        width = states.shape[1]
        scale = states.float().square().mean(0).sqrt().clamp_min(1e-3)
        self.hnorm.weight.copy_(scale.square().mean().sqrt() / scale)
        self.shared_head["norm"].get_parameter("weight").copy_(scale)
        self.eh_proj.weight.mul_(0.3)[:, width:] += 0.5 * torch.eye(width, device=states.device)

    def forward(self, embedded: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """Takes and returns [examples, at most WINDOW, width]."""
        both = torch.cat(
            [self.enorm(embedded), F.dropout(self.hnorm(states), _DROPOUT, self.training)], dim=2
        )
        x = self.eh_proj(both)
        frequencies = _THETA ** (-torch.arange(0, _HEAD_DIM, 2, device=x.device) / _HEAD_DIM)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * frequencies
        rotation, normed = (angles.cos(), angles.sin()), self.input_layernorm(x)
        q, k, v = (
            self.self_attn[f"{n}_proj"](normed).unflatten(2, (-1, _HEAD_DIM)).transpose(1, 2) for n in "qkv"
        )
        attended = F.scaled_dot_product_attention(
            rotate(q, rotation), rotate(k, rotation), v, is_causal=True, enable_gqa=True
        )
        x = x + self.self_attn["o_proj"](attended.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(x)
        x = x + self.mlp["down_proj"](F.silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed))
        result: torch.Tensor = self.shared_head["norm"](x)
        return result
