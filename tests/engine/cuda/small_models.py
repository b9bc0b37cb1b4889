"""Models on the Triton kernels with random weights: at real widths on a GPU, and tiny in the interpreter."""

from dataclasses import replace

import torch

from engine.cache.kv_cache import KVCache
from engine.cuda.weight_format import TritonFormat
from engine.device.parallel import Shard
from engine.model import parts
from engine.model.kinds import Experts, LatentAttention, LinearAttention, Rotary
from engine.native.benchmark import RandomTensors, dense_shape
from engine.nn.weights import WeightLoader

ON_A_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_A_GPU else "cpu")
# The interpreter has no arithmetic in bfloat16, and float32 hides no change of order by rounding.
DTYPE = torch.bfloat16 if ON_A_GPU else torch.float32
DENSE = dense_shape(2, 4096, 14336, 32, 8, 32000) if ON_A_GPU else dense_shape(1, 32, 288, 2, 1, 48)
_ATTENTION, _MLP = DENSE.kinds[:2]
_EXPERT = replace(_MLP, width=DENSE.width // 2)
MIXTURE = replace(
    DENSE,
    layers=(
        parts.layer(
            replace(_ATTENTION, window=40, sinks=True, query_key_norm=True),
            Experts(4, 3, _EXPERT, shared=_EXPERT, shared_gate=True),
        ),
    )
    * DENSE.layer_count,
)
_RANK, _ROTATED, _HEADS = (512, 64, 20) if ON_A_GPU else (24, 8, 2)
_LATENT = LatentAttention(
    _HEADS,
    _RANK,
    _RANK,
    2 * _ROTATED,
    _ROTATED,
    2 * _ROTATED,
    True,
    Rotary(_ATTENTION.rotary.frequencies[: _ROTATED // 2]),
    0.1,
)
LATENT = replace(DENSE, layers=(parts.layer(_LATENT, _MLP),) * DENSE.layer_count)
_LINEAR = parts.layer(LinearAttention(16, 32, 128, 128, 4), _MLP, "linear_attn")  # of Qwen3.5-9B
HYBRID = replace(DENSE, layers=(_LINEAR, DENSE.layers[0]), layer_count=2)


def model_parts(spec, blocks, quantization=None, dtype=DTYPE):
    """The first four arguments of a decoder."""
    torch.manual_seed(0)
    tensors = RandomTensors(spec.vocab_size, dtype, DEVICE, quantization)
    weights = WeightLoader(spec, tensors, Shard(), TritonFormat(DEVICE, dtype)).load()
    return spec, weights, KVCache(spec, Shard(), blocks, dtype, DEVICE), Shard()
