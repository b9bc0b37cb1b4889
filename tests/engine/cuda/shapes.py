"""Models of real shapes with one layer of each kind, whose weights take no memory."""

from dataclasses import replace

import torch

from engine.cache.kv_cache import KVCache
from engine.cuda.decoder import GraphDecoder
from engine.cuda.weight_format import TritonFormat
from engine.device.parallel import Shard
from engine.model import parts
from engine.model.kinds import Experts, LatentAttention, LinearAttention, Mlp, Rotary
from engine.model.spec import FINAL
from engine.native.benchmark import RandomTensors, dense_shape
from engine.nn.weights import WeightLoader
from engine.quant.matrix import QuantMatrix


def _with(spec, attention, mlp, **fields):
    return replace(spec, layers=(parts.layer(replace(spec.kinds[0], **attention), mlp),), **fields)


LLAMA = dense_shape(1, 4096, 14336, 32, 8, 128256)  # Llama-3.1-8B
DRAFT = dense_shape(1, 2048, 8192, 32, 8, 128256)  # Llama-3.2-1B
WIDE_HEADS = _with(  # Gemma 3 12B
    dense_shape(1, 3840, 15360, 16, 8, 262144),
    {"head_dim": 256, "query_key_norm": True, "window": 1024},
    Mlp(15360, "gelu_tanh"),
    embedding_scale=62.0,
    logit_cap=30.0,
)
WIDEST_HEADS = _with(  # the full attention of Gemma 4
    dense_shape(1, 2560, 10240, 8, 2, 262144), {"head_dim": 512, "value_norm": True}, Mlp(10240, "gelu_tanh")
)
MIXTURE = _with(  # gpt-oss-20b
    dense_shape(1, 2880, 2880, 64, 8, 201088),
    {"head_dim": 64, "sinks": True, "window": 128},
    Experts(32, 4, Mlp(2880, "clamped", limit=7.0)),
)
QUANTISED_MIXTURE = _with(LLAMA, {}, Experts(8, 2, Mlp(14336)))  # Mixtral 8x7B
GROUPED_MIXTURE = _with(  # GLM-4.5-Air, with fewer experts and in groups
    dense_shape(1, 4096, 1408, 96, 8, 151552),
    {"head_dim": 128, "gated": True},
    Experts(16, 8, Mlp(1408), groups=4, kept_groups=2, shared=Mlp(1408), shared_gate=True),
)
_LATENT = LatentAttention(20, 768, 512, 192, 64, 256, True, Rotary((1.0,) * 32), 256**-0.5)
LATENT = replace(DRAFT, layers=(parts.layer(_LATENT, Mlp(10240)),))  # the first layer of GLM-4.7-Flash
_LINEAR = parts.layer(LinearAttention(16, 48, 128, 128, 4), DRAFT.kinds[1], "linear_attn")  # of Qwen3.5-27B
HYBRID = replace(DRAFT, layers=(_LINEAR, *DRAFT.layers), layer_count=2)


class _EmptyTensors(RandomTensors):
    def read(self, key, shape, *index, dtype=None):
        sizes = [size or self._vocab_size for size in shape]
        return torch.empty(sizes, dtype=dtype or self._dtype, device=self._device)[index or slice(None)]

    def matrix(self, key, shape, *index):
        plain = self.read(key, shape, *index)
        if (type := self._block_type(plain.shape[1], by_token=shape[0] is None)) is None:
            return plain
        blocks = plain.new_empty(len(plain), -(-plain.shape[1] // type.size), type.nbytes, dtype=torch.uint8)
        return QuantMatrix(type, blocks, plain.shape[1])


def empty_decoder(spec, device, quantization=None, dtype=torch.bfloat16, aux_layers=(0, FINAL)):
    """For the meta device, or for fake tensors."""
    tensors = _EmptyTensors(spec.vocab_size, dtype, device, quantization)
    weights = WeightLoader(spec, tensors, Shard(), TritonFormat(device, dtype)).load()
    cache = KVCache(spec, Shard(), 64, dtype, device, aux_layers, window_pages=48)
    return GraphDecoder(spec, weights, cache, Shard(), 512)


def empty_inputs(decoder, rows):
    """The arguments of `forward_on_device`."""
    layout = decoder.layout(rows)
    sizes = rows, layout.fixed_size + 64, rows
    tokens, packed, wanted = (torch.empty(size, dtype=torch.int32, device=decoder.device) for size in sizes)
    return layout, tokens, layout.view(packed), wanted
