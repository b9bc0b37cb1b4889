"""The models and the amount of work, at full size and tiny."""

from dataclasses import dataclass, replace

import torch

from engine.model import parts
from engine.model.kinds import Experts, LinearAttention
from engine.model.spec import ModelSpec
from engine.native.benchmark import dense_shape

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Scale:
    target: ModelSpec
    draft: ModelSpec
    hybrid: ModelSpec
    mixture: ModelSpec
    context: int  # and the length of a prompt in the rounds
    long_context: int
    longest_contexts: tuple[int, ...]
    prompt: int
    long_prompt: int
    many_requests: int
    seconds_each: float  # for which a pass is repeated
    new_tokens: int
    turns: int  # of the rounds' cases, after one to warm up
    temperature: float = 0.7


def hybrid(dense, linear):
    """Three of every four layers have linear attention."""
    own = parts.layer(linear, dense.kinds[1], "linear_attn")
    return replace(dense, layers=(own, own, own, dense.layers[0]) * (dense.layer_count // 4))


def mixture(dense, head_dim, count, per_token):
    attention, mlp = dense.kinds[:2]
    layer = parts.layer(replace(attention, head_dim=head_dim), Experts(count, per_token, mlp))
    return replace(dense, layers=(layer,) * dense.layer_count)


SCALES = {
    "full": Scale(
        target=dense_shape(32, 4096, 14336, 32, 8, 128256),  # Llama-3.1-8B
        draft=dense_shape(16, 2048, 8192, 32, 8, 128256),  # Llama-3.2-1B
        hybrid=hybrid(dense_shape(32, 4096, 12288, 16, 4, 248320), LinearAttention(16, 32, 128, 128, 4)),
        mixture=mixture(dense_shape(48, 2048, 768, 32, 4, 151936), 128, 128, 8),  # Qwen3-30B-A3B
        context=512,
        long_context=4096,
        longest_contexts=(32_000, 128_000),
        prompt=2048,
        long_prompt=8192,
        many_requests=256,
        seconds_each=0.5,
        new_tokens=256,
        turns=3,
    ),
    "tiny": Scale(
        target=dense_shape(2, 128, 256, 4, 2, 512),
        draft=dense_shape(1, 64, 128, 2, 1, 512),
        hybrid=hybrid(dense_shape(4, 64, 128, 2, 1, 512), LinearAttention(1, 2, 16, 16, 4)),
        mixture=mixture(dense_shape(1, 64, 32, 2, 1, 512), 32, 4, 2),
        context=16,
        long_context=128,
        longest_contexts=(1000,),
        prompt=48,
        long_prompt=96,
        many_requests=8,
        seconds_each=0.0,
        new_tokens=192,
        turns=1,
    ),
}
