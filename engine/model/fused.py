"""The forward pass of a dense model on CPU, as one call into the kernels."""

import ctypes
from array import array
from collections.abc import Sequence

import torch

from engine.kernels import structures
from engine.kernels.library import Kernels
from engine.model.batch import Span, wanted_rows
from engine.model.blocks import BLOCK_TOKENS, blocks_for
from engine.model.cache import KVCache
from engine.model.decoder import Decoder, Result
from engine.model.linear import Linear, PackedLinear, address
from engine.model.parallel import Shard
from engine.model.spec import ModelSpec
from engine.model.weights import Weights


def can_fuse(spec: ModelSpec, shard: Shard, kernels: Kernels) -> bool:
    """The kernels have no experts or latent attention, and no loops for leftover lanes."""
    sizes = (spec.width, spec.head_dim, spec.mlp_width / shard.size)
    return (
        spec.experts is None
        and spec.latent is None
        and all(size % kernels.panel_width == 0 for size in sizes)
    )


def _structure(linear: Linear) -> structures.Linear:
    assert isinstance(linear, PackedLinear)
    return linear.structure


class FusedDecoder(Decoder):
    def __init__(
        self, spec: ModelSpec, weights: Weights, cache: KVCache, shard: Shard, kernels: Kernels
    ) -> None:
        super().__init__(spec, weights, cache, shard)
        self._kernels = kernels
        self._scratch: dict[str, torch.Tensor] = {}
        self._failure: Exception | None = None
        self._widest = max(x.outputs for x in weights.layers[0].linears())
        self._layers = (structures.Layer * spec.layer_count)(
            *map(self._describe_layer, range(spec.layer_count))
        )
        self._model = structures.Model(
            layers=ctypes.addressof(self._layers),
            head=_structure(weights.head),
            norm=weights.norm.data_ptr(),
            frequencies=self._frequencies.data_ptr(),
            all_reduce=structures.AllReduce(self._all_reduce) if shard.size > 1 else structures.AllReduce(),
            layer_count=spec.layer_count,
            width=spec.width,
            heads=self._heads,
            kv_heads=self._kv_heads,
            dim=spec.head_dim,
            rotary_pairs=len(spec.frequencies),
            threads=torch.get_num_threads(),
            epsilon=spec.epsilon,
            rotary_scale=spec.rotary_scale,
        )

    def _describe_layer(self, index: int) -> structures.Layer:
        layer = self.weights.layers[index]
        norms = (layer.attention_norm, layer.mlp_norm, layer.query_norm, layer.key_norm)
        return structures.Layer(
            *map(_structure, layer.linears()),
            *map(address, (*norms, self.cache.keys[index], self.cache.values[index])),
            self.spec.windows[index],
            self._taps.index(index) if index in self._taps else -1,
        )

    def run(self, x: torch.Tensor, spans: Sequence[Span], first: torch.Tensor | None = None) -> Result:
        if first is not None or not all(span.causal for span in spans):
            return super().run(x, spans, first)
        x, arrays = x.contiguous(), _index_arrays(spans)
        tapped = torch.empty(sum(tap < self.spec.layer_count for tap in self._taps), *x.shape)
        rows, wanted = len(x), len(arrays["wanted"])
        logits = torch.empty(wanted, self._model.head.outputs)
        # The odd cache line keeps the rows of a tile of scores out of each other's cache sets.
        stride = blocks_for(max(span.end for span in spans)) * BLOCK_TOKENS + 16
        described = structures.Pass(
            **{name: values.buffer_info()[0] for name, values in arrays.items()},
            residual=x.data_ptr(),
            delta=self._reserve("delta", rows * self.spec.width),
            wide=self._reserve("wide", rows * self._widest),
            attended=self._reserve("attended", rows * self._heads * self.spec.head_dim),
            rotations=self._reserve("rotations", rows * self.spec.head_dim),
            scores=self._reserve("scores", self._model.threads * self._kernels.tile_rows * stride),
            logits=logits.data_ptr(),
            tapped=tapped.data_ptr(),
            staged=structures.Staged(
                self._reserve("staged", rows * (self._widest + self._kernels.chunk_steps)),
                self._reserve("scales", rows),
            ),
            span_count=len(spans),
            rows=rows,
            wanted_count=wanted,
            scores_stride=stride,
            whole=max(self._taps, default=0) >= self.spec.layer_count,
        )
        self._kernels.forward(ctypes.byref(self._model), ctypes.byref(described))
        if self._failure:
            raise self._failure
        return Result(logits[:, : self.weights.head.outputs], x, tapped.unbind())

    def _reserve(self, name: str, floats: int) -> int:
        if name not in self._scratch or self._scratch[name].numel() < floats:
            self._scratch[name] = torch.empty(floats)
        return self._scratch[name].data_ptr()

    def _all_reduce(self, rows: int) -> None:
        # An exception cannot cross the C frames, so it waits until the pass has returned.
        try:
            if not self._failure:
                self.shard.all_reduce(self._scratch["delta"][: rows * self.spec.width])
        except Exception as error:
            self._failure = error


def _index_arrays(spans: Sequence[Span]) -> dict[str, "array[int]"]:
    described, tables, positions, span_of = (array("i") for _ in range(4))
    for index, span in enumerate(spans):
        offsets = len(tables), len(tables) + len(span.blocks)
        described.extend((len(positions), len(span.tokens), span.start, span.trunk, *offsets))
        tables.extend(span.blocks)
        tables.extend(span.parents)
        positions.extend(span.positions())
        span_of.extend([index] * len(span.tokens))
    wanted = array("i", wanted_rows(spans))
    return {
        "spans": described,
        "tables": tables,
        "positions": positions,
        "span_of": span_of,
        "wanted": wanted,
    }
