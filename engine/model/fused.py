"""A pass on CPU. Each run of sublayers that the kernels know is one call, and torch runs the rest."""

import ctypes
from array import array
from collections.abc import Sequence
from itertools import groupby

import torch

from engine.kernels import structures
from engine.kernels.library import Kernels
from engine.kernels.operations import KernelPass
from engine.model.batch import Span, wanted_rows
from engine.model.blocks import BLOCK_TOKENS, blocks_for
from engine.model.cache import KVCache
from engine.model.decoder import Decoder, Result, all_packed
from engine.model.layers.attention import AttentionLayer
from engine.model.layers.mlp import MlpLayer
from engine.model.layers.norm import Norm, normed
from engine.model.layers.residual import Residual
from engine.model.linear import Linear, address
from engine.model.operations import frequencies
from engine.model.packed import PackedLinear
from engine.model.parallel import Shard
from engine.model.spec import ModelSpec
from engine.model.weights import Weights


def can_fuse(spec: ModelSpec, weights: Weights, kernels: Kernels) -> bool:
    fits = all_packed(weights) and not spec.norms.centred and spec.width % kernels.panel_width == 0
    return fits and any(_in_kernels(sublayer, kernels) for sublayer in weights.sublayers)


def _in_kernels(sublayer: Residual, kernels: Kernels) -> bool:
    """They have attention and gated MLPs after a norm, but no loops for leftover lanes."""
    inner = sublayer.inner if sublayer.norm else None
    if isinstance(inner, AttentionLayer):
        return inner.spec.head_dim % kernels.panel_width == 0
    if isinstance(inner, MlpLayer) and inner.spec.gated and inner.spec.activation in structures.KINDS:
        return inner.down.inputs % kernels.panel_width == 0
    return False


def _structure(linear: Linear) -> structures.Linear:
    assert isinstance(linear, PackedLinear)
    return linear.structure


def _weights(norm: Norm | None) -> int | None:
    return address(norm.weight) if norm else None


class FusedDecoder(Decoder):
    def __init__(
        self, spec: ModelSpec, weights: Weights, cache: KVCache, shard: Shard, kernels: Kernels
    ) -> None:
        super().__init__(spec, weights, cache, shard)
        self._kernels, self._sublayers = kernels, weights.sublayers
        self._scratch: dict[str, torch.Tensor] = {}
        self._failure: Exception | None = None
        tapped = [weights.layers[tap][0] for tap in self._taps if tap < spec.layer_count]
        self._tap_of = {sublayer: place for place, sublayer in enumerate(tapped)}
        known = [_in_kernels(sublayer, kernels) for sublayer in self._sublayers]
        self.runs = [(fused, list(run)) for fused, run in groupby(range(len(known)), known.__getitem__)]
        self._table = (structures.Sublayer * len(known))(
            *(
                self._describe(s) if k else structures.Sublayer()
                for s, k in zip(self._sublayers, known, strict=True)
            )
        )
        self._widest = max(max(each.up.outputs, each.down.outputs) for each in self._table)
        self._widest_head = max(each.dim for each in self._table)
        # After the last keys and values are stored, only rows whose logits are wanted matter.
        attending = [index for index in self.runs[-1][1] if self._table[index].dim]
        needs_all = not attending or max(self._taps, default=0) >= spec.layer_count
        self._model = structures.Model(
            sublayers=ctypes.addressof(self._table),
            head=_structure(weights.head),
            norm=_weights(weights.norm),
            all_reduce=structures.AllReduce(self._all_reduce) if shard.size > 1 else structures.AllReduce(),
            count=len(known),
            narrowing=-1 if needs_all else attending[-1],
            width=spec.width,
            threads=torch.get_num_threads(),
            epsilon=spec.norms.epsilon,
        )

    def _describe(self, sublayer: Residual) -> structures.Sublayer:
        inner = sublayer.inner
        described = structures.Sublayer(
            *map(_structure, inner.linears()),
            norm=_weights(sublayer.norm),
            post_norm=_weights(sublayer.post_norm),
            stream_scale=sublayer.scale,
            tap=self._tap_of.get(sublayer, -1),
        )
        if isinstance(inner, MlpLayer):
            described.kind = structures.KINDS.index(inner.spec.activation)
            return described
        assert isinstance(inner, AttentionLayer)
        spec, described.kind = inner.spec, structures.KINDS.index("attention")
        described.query_norm, described.key_norm = _weights(inner.query_norm), _weights(inner.key_norm)
        described.keys, described.values = (
            address(x[inner.index]) for x in (self.cache.keys, self.cache.values)
        )
        described.heads, described.kv_heads, described.dim = inner.heads, inner.kv_heads, spec.head_dim
        described.stores, described.value_norm, described.gated = inner.stores, spec.value_norm, spec.gated
        described.window, described.scale, described.sinks = spec.window, spec.scale, address(inner.sinks)
        if spec.rotary:
            described.frequencies = address(frequencies(spec.rotary, self.device))
            described.rotary_pairs, described.rotary_scale = len(spec.rotary.frequencies), spec.rotary.scale
        return described

    def run(
        self,
        x: torch.Tensor,
        spans: Sequence[Span],
        first: torch.Tensor | None = None,
        tokens: torch.Tensor | None = None,
    ) -> Result:
        if first is not None or not all(span.causal for span in spans):
            return super().run(x, spans, first, tokens)
        x, arrays = x.contiguous(), _index_arrays(spans)
        batch = KernelPass(self, spans, x.clone(), tokens, self._kernels) if len(self.runs) > 1 else None
        tapped = torch.empty(len(self._tap_of), *x.shape)
        rows, wanted = len(x), len(arrays["wanted"])
        logits = torch.empty(wanted, self._model.head.outputs)
        # The odd cache line keeps the rows of a tile of scores out of each other's cache sets.
        stride = blocks_for(max(span.end for span in spans)) * BLOCK_TOKENS + 16
        described = structures.Pass(
            **{name: values.buffer_info()[0] for name, values in arrays.items()},
            residual=x.data_ptr(),
            delta=self._reserve("delta", rows * self.spec.width),
            wide=self._reserve("wide", rows * self._widest),
            attended=self._reserve("attended", rows * self._widest),
            rotations=self._reserve("rotations", rows * self._widest_head),
            scores=self._reserve("scores", self._model.threads * self._kernels.tile_rows * stride),
            logits=logits.data_ptr(),
            tapped=tapped.data_ptr(),
            staged=self._reserve("staged", rows * (self._widest + self._kernels.staging_slack)),
            span_count=len(spans),
            rows=rows,
            wanted_count=wanted,
            scores_stride=stride,
        )
        for fused, run in self.runs:
            if fused:
                self._kernels.forward(ctypes.byref(self._model), ctypes.byref(described), run[0], run[-1] + 1)
                if self._failure:
                    raise self._failure
                continue
            assert batch
            for sublayer in self._sublayers[run[0] : run[-1] + 1]:
                if sublayer in self._tap_of:
                    tapped[self._tap_of[sublayer]] = x
                x.add_(sublayer(normed(x, sublayer.norm), batch)).mul_(sublayer.scale)
        logits = logits[:, : self.weights.head.outputs] if self.runs[-1][0] else self._head(x, spans)
        return Result(logits, x, tapped.unbind())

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
