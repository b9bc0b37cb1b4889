"""Models of real shapes with one layer of each kind, whose weights take no memory."""

import json
from dataclasses import replace
from pathlib import Path

import torch

from engine.cache.kv_cache import KVCache
from engine.cuda.decoder import GraphDecoder
from engine.cuda.matmul.lora import PANEL_WIDTH
from engine.cuda.weight_format import TritonFormat
from engine.device.parallel import Shard
from engine.loader.config import config_from
from engine.loader.published.methods import QuantMethod, quant_method
from engine.model import parts
from engine.model.families import find
from engine.model.kinds import BlockConvolution, Experts, LatentAttention, LinearAttention, Mlp, Rotary
from engine.model.spec import FINAL
from engine.native.benchmark import RandomTensors, dense_shape
from engine.nn.adapters import add_lora_tables
from engine.nn.weights import WeightLoader
from engine.quant.matrix import QuantMatrix
from tests.support.models import ARCHITECTURES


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
_CONVOLVED = replace(DRAFT.layers[0][1], convolution=BlockConvolution("mlp_conv", 2, 16, 16))  # DFlash 2
BLOCK_HEAD = replace(DRAFT, layers=((DRAFT.layers[0][0], _CONVOLVED),))
_PUBLISHED = Path(__file__).parents[4] / "shared" / "data" / "model_configs"


def families(fp8_activations):
    """Each family's distinct layers, for its published configs or else for transformers' default config."""
    found = {}
    for file in sorted(_PUBLISHED.glob("*.json")):
        raw = json.loads(file.read_text())
        if (text := raw.get("text_config", raw)).get("model_type") in ARCHITECTURES:
            found[file.stem] = text, quant_method(raw)
    published = {text["model_type"] for text, _ in found.values()}
    found |= {name: ({"model_type": name}, QuantMethod()) for name in ARCHITECTURES if name not in published}
    for name, (text, method) in found.items():
        config = config_from(name, text)
        sizes = {"width": config.hidden_size, "layer_count": config.num_hidden_layers}
        outline = replace(LLAMA.outline, vocab_size=config.vocab_size, **sizes)
        spec = find(config.model_type).build(config, outline)
        # The kernels do not depend on how a family's files are laid out.
        spec = replace(spec, layers=tuple(dict.fromkeys(spec.layers)), transposed=False)
        spec = replace(spec, fp8_activations=method.activations * fp8_activations)
        yield name, spec, {"fp8": "FP8", "mxfp4": "MXFP4"}.get(method.name)


class _EmptyTensors(RandomTensors):
    def read(self, key, shape, *index, dtype=None):
        if key.endswith("layer_scalar"):  # The loader reads this number.
            return torch.tensor([0.5])
        sizes = [size or self._vocab_size for size in shape]
        return torch.empty(sizes, dtype=dtype or self._dtype, device=self._device)[index or slice(None)]

    def matrix(self, key, shape, *index):
        plain = self.read(key, shape, *index)
        if (type := self._block_type(plain.shape[1], by_token=shape[0] is None)) is None:
            return plain
        blocks = plain.new_empty(len(plain), -(-plain.shape[1] // type.size), type.nbytes, dtype=torch.uint8)
        return QuantMatrix(type, blocks, plain.shape[1])


def empty_decoder(
    spec, device, quantization=None, dtype=torch.bfloat16, aux_layers=(0, FINAL), max_lora_rank=0
):
    """For the meta device, or for fake tensors."""
    tensors = _EmptyTensors(spec.vocab_size, dtype, device, quantization)
    weights = WeightLoader(
        spec, tensors, Shard(), TritonFormat(device, dtype, None, spec.fp8_activations)
    ).load()
    if max_lora_rank:
        add_lora_tables(weights, 2, max_lora_rank, PANEL_WIDTH, dtype)
    cache = KVCache(
        spec, Shard(), 64, dtype, device, aux_layers, window_pages=48, has_adapters=max_lora_rank > 0
    )
    return GraphDecoder(spec, weights, cache, Shard(), 512)


def empty_inputs(decoder, rows):
    """The arguments of `forward_on_device`."""
    layout = decoder.layout(rows)
    sizes = rows, layout.fixed_size + 64, rows
    tokens, packed, wanted = (torch.empty(size, dtype=torch.int32, device=decoder.device) for size in sizes)
    return layout, tokens, layout.view(packed), wanted
