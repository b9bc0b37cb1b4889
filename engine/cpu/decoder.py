"""The decoder on a CPU. Consecutive sublayers that the C kernels support run in one call."""

from array import array
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch

from engine.cache.batch import Span, UniformRows, wanted_rows
from engine.cache.block_table import BLOCK_TOKENS, blocks_for
from engine.cache.kv_cache import KVCache
from engine.cpu.forward_pass import CpuPass
from engine.cpu.library import CpuKernels, address
from engine.cpu.lora import lora_fields
from engine.cpu.packed_linear import PackedLinear
from engine.cpu.tree_walk import CpuTreeWalk
from engine.device.parallel import Shard
from engine.model.spec import ModelSpec
from engine.nn.decoder import Decoder, DecoderOutput, UniformPass
from engine.nn.forward_pass import frequencies
from engine.nn.layers.attention import AttentionLayer
from engine.nn.layers.mlp import MlpLayer
from engine.nn.layers.residual import ResidualBlock
from engine.nn.linear import LinearLayer
from engine.nn.norm import normed
from engine.nn.weights import Weights
from engine.tree_shape import TreeShape


def can_fuse(spec: ModelSpec, weights: Weights, kernels: CpuKernels) -> bool:
    linears = [part for linear in (*weights.layer_linears(), weights.head) for part in linear.parts]
    packed = all(isinstance(linear, PackedLinear) for linear in linears)
    fits = packed and not spec.norms.centred and spec.width % kernels.panel_width == 0
    return fits and any(_in_kernels(sublayer, kernels) for sublayer in weights.sublayers)


def _in_kernels(sublayer: ResidualBlock, kernels: CpuKernels) -> bool:
    """The kernels run pre-norm attention and gated MLPs whose widths are a whole number of panels."""
    is_whole = all(len(linear.parts) == 1 for linear in sublayer.inner.linears())
    inner = sublayer.inner if sublayer.norm and is_whole and not sublayer.convolution else None
    if isinstance(inner, AttentionLayer):
        return inner.spec.head_dim % kernels.panel_width == 0
    if isinstance(inner, MlpLayer) and inner.spec.gated and inner.spec.activation in ("silu", "gelu_tanh"):
        return inner.down.inputs % kernels.panel_width == 0
    return False


def _structure(linear: LinearLayer) -> Any:
    assert isinstance(linear, PackedLinear)
    if linear.lora:
        linear.structure.lora = lora_fields(linear.lora)
    return linear.structure[0]


class FusedDecoder(Decoder):
    """Describes the model to the C kernels once and runs passes there. Torch runs any other sublayers."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, cache: KVCache, shard: Shard, kernels: CpuKernels
    ) -> None:
        super().__init__(spec, weights, cache, shard)
        self._kernels, self._sublayers = kernels, weights.sublayers
        self._scratch: dict[str, torch.Tensor] = {}
        self._scratch_changes = 0  # A described pass has the addresses of the scratch buffers.
        self._failure: Exception | None = None
        aux_states = [
            weights.layers[aux_layer][0] for aux_layer in self._aux_layers if aux_layer < spec.layer_count
        ]
        self._aux_index = {sublayer: place for place, sublayer in enumerate(aux_states)}
        known = [_in_kernels(sublayer, kernels) for sublayer in self._sublayers]
        self.runs = [(fused, list(run)) for fused, run in groupby(range(len(known)), known.__getitem__)]
        described = [self._describe(s) if k else {} for s, k in zip(self._sublayers, known, strict=True)]
        self._table = kernels.ffi.new("Sublayer[]", described)
        self._widest = max(max(each.up.outputs, each.down.outputs) for each in self._table)
        loras = [linear.lora for each in self._table for linear in (each.up, each.down)]
        self._lora_inputs = max(each.inputs for each in loras)
        self._lora_hidden = max(each.matrices * each.max_rank for each in loras)
        self._widest_head = max(each.dim for each in self._table)
        # After the last keys and values are stored, only the rows that need logits matter.
        attending = [index for index in self.runs[-1][1] if self._table[index].dim]
        needs_all = not attending or max(self._aux_layers, default=0) >= spec.layer_count
        ffi = kernels.ffi
        self._callback = ffi.callback("void(int)", self._all_reduce) if shard.size > 1 else ffi.NULL
        model = {
            "sublayers": self._table,
            "head": _structure(weights.head),
            "norm": address(weights.norm.weight),
            "all_reduce": self._callback,
            "lora_slots": address(cache.lora_slots.on_device if cache.lora_slots else None),
            "count": len(known),
            "last_attention": -1 if needs_all else attending[-1],
            "width": spec.width,
            "threads": torch.get_num_threads(),
            "epsilon": spec.norms.epsilon,
        }
        self._model = ffi.new("Model *", model)
        self.has_uniform_passes = all(known) and weights.positions is None and not self._aux_layers

    def _describe(self, sublayer: ResidualBlock) -> dict[str, Any]:
        """Returns the fields of the sublayer's C structure."""
        inner, lib = sublayer.inner, self._kernels.lib
        up, down = map(_structure, inner.linears())
        fields = {"up": up, "down": down, "residual_scale": sublayer.scale}
        fields["aux_index"] = self._aux_index.get(sublayer, -1)
        norms = {"norm": sublayer.norm, "post_norm": sublayer.post_norm}
        if isinstance(inner, MlpLayer):
            fields["kind"] = getattr(lib, inner.spec.activation.upper())
        else:
            assert isinstance(inner, AttentionLayer)
            spec, keys, values = inner.spec, self.cache.keys[inner.index], self.cache.values[inner.index]
            norms |= {"query_norm": inner.query_norm, "key_norm": inner.key_norm}
            fields |= {"kind": lib.ATTENTION, "keys": keys.data_ptr(), "values": values.data_ptr()}
            fields["pages"] = address(self.cache.pages[inner.index])
            fields |= {"heads": inner.heads, "kv_heads": inner.kv_heads, "dim": spec.head_dim}
            fields |= {"stores": inner.stores, "value_norm": spec.value_norm, "gated": spec.gated}
            fields |= {"window": spec.window, "scale": spec.scale, "sinks": address(inner.sinks)}
            if rotary := spec.rotary:
                fields["frequencies"] = address(frequencies(rotary, self.device))
                fields |= {"rotary_pairs": len(rotary.frequencies), "rotary_scale": rotary.scale}
        return fields | {name: address(norm.weight) for name, norm in norms.items() if norm}

    def run(
        self,
        x: torch.Tensor,
        spans: Sequence[Span],
        first: torch.Tensor | None = None,
        tokens: torch.Tensor | None = None,
    ) -> DecoderOutput:
        if first is not None or not all(span.causal for span in spans):
            return super().run(x, spans, first, tokens)
        x, arrays = x.contiguous(), _index_arrays(spans)
        kernels, mixed = self._kernels, len(self.runs) > 1
        batch = CpuPass(spans, self.cache, self.shard, x.clone(), tokens, kernels) if mixed else None
        aux_states = torch.empty(len(self._aux_index), *x.shape)
        logits = torch.empty(len(arrays["logit_rows"]), self._model.head.outputs)
        addresses = {name: values.buffer_info()[0] for name, values in arrays.items()}
        described = self._describe_pass(addresses, x, logits, len(spans), max(span.end for span in spans))
        described.aux_states = aux_states.data_ptr()
        for fused, run in self.runs:
            if fused:
                kernels.lib.forward(self._model, described, run[0], run[-1] + 1)
                if self._failure:
                    raise self._failure
                continue
            assert batch
            for sublayer in self._sublayers[run[0] : run[-1] + 1]:
                if sublayer in self._aux_index:
                    aux_states[self._aux_index[sublayer]] = x
                x.add_(sublayer(normed(x, sublayer.norm), batch)).mul_(sublayer.scale)
        logits = logits[:, : self.weights.head.outputs] if self.runs[-1][0] else self._head(x, spans)
        return DecoderOutput(logits, x, aux_states.unbind())

    def uniform_pass(self, rows: UniformRows, requests: int, table_width: int) -> UniformPass:
        """The index arrays are built once, and each pass adds the lengths to them."""
        if not self.has_uniform_passes:
            return super().uniform_pass(rows, requests, table_width)
        height, owners = len(rows), np.arange(requests, dtype=np.int32)
        spans = np.zeros((requests, 6), np.int32)  # These are the fields of the kernels' `Span`.
        spans[:, 0], spans[:, 1], spans[:, 4] = owners * height, height, owners * table_width
        spans[:, 5], offsets = requests * table_width, np.array(rows.positions(), np.int32)
        arrays = {
            "spans": spans,
            "tables": np.append(np.zeros(requests * table_width), rows.parents).astype(np.int32),
            "positions": np.zeros((requests, height), np.int32),
            "span_of": owners.repeat(height),
            "logit_rows": np.array(rows.logit_rows(requests), np.int32),
        }
        own_tables = arrays["tables"][: requests * table_width].reshape(requests, table_width)

        starts, ends = spans[:, 2], spans[:, 3]
        before, outputs = rows.first_node - rows.committed, self.weights.head.outputs
        described, described_for = None, (0, -1)

        def forward(tokens: torch.Tensor, lengths: torch.Tensor, tables: torch.Tensor) -> torch.Tensor:
            nonlocal described, described_for
            ends[:] = lengths.numpy()
            np.add(ends, before, out=starts)
            np.add(ends[:, None], offsets, out=arrays["positions"])
            used = blocks_for(max(ends.tolist()) + len(rows.parents))
            own_tables[:, :used] = tables.numpy()[:, :used]
            x = self._embed(tokens.reshape(-1), None)
            logits = torch.empty(requests * rows.num_logits, self._model.head.outputs)
            if described is None or described_for != (used, self._scratch_changes):
                addresses = {name: values.ctypes.data for name, values in arrays.items()}
                described = self._describe_pass(addresses, x, logits, requests, used * BLOCK_TOKENS)
                described_for = used, self._scratch_changes
            described.residual, described.logits = x.data_ptr(), logits.data_ptr()
            self._kernels.lib.forward(self._model, described, 0, len(self._sublayers))
            if self._failure:
                raise self._failure
            return self._whole_logits(logits[:, :outputs], gathers=False)

        return forward

    def tree_walk(self, shape: TreeShape) -> CpuTreeWalk:
        return CpuTreeWalk(shape, self._kernels)

    def _describe_pass(
        self, addresses: dict[str, int], x: torch.Tensor, logits: torch.Tensor, spans: int, end: int
    ) -> Any:
        """Returns the kernels' `Pass`. `addresses` are its index arrays', and `end` is its longest span's."""
        kernels, rows = self._kernels, x.shape[0]
        # One extra cache line per row keeps the rows of attention scores in different CPU cache sets.
        stride = blocks_for(end) * BLOCK_TOKENS + 16
        fields = addresses | {
            "residual": x.data_ptr(),
            "delta": self._reserve("delta", rows * self.spec.width),
            "wide": self._reserve("wide", rows * self._widest),
            "attended": self._reserve("attended", rows * self._widest),
            "rotations": self._reserve("rotations", rows * self._widest_head),
            "scores": self._reserve("scores", self._model.threads * kernels.tile_rows * stride),
            "logits": logits.data_ptr(),
            "staged": self._reserve("staged", rows * (self._widest + kernels.staging_slack)),
            "lora_inputs": self._reserve("lora_inputs", rows * self._lora_inputs),
            "lora_hidden": self._reserve("lora_hidden", rows * self._lora_hidden),
            "span_count": spans,
            "rows": rows,
            "logit_count": logits.shape[0],
            "scores_stride": stride,
        }
        return kernels.ffi.new("Pass *", fields)

    def _reserve(self, name: str, floats: int) -> int:
        if name not in self._scratch or self._scratch[name].numel() < floats:
            self._scratch[name] = torch.empty(floats)
            self._scratch_changes += 1
        return self._scratch[name].data_ptr()

    def _all_reduce(self, rows: int) -> None:
        # An exception cannot cross the C frames, so `run` raises it after the kernel has returned.
        try:
            if not self._failure:
                self.shard.all_reduce(self._scratch["delta"][: rows * self.spec.width])
        except Exception as error:
            self._failure = error


def _index_arrays(spans: Sequence[Span]) -> dict[str, "array[int]"]:
    described, tables, positions, span_of = (array("i") for _ in range(4))
    for index, span in enumerate(spans):
        offsets = len(tables), len(tables) + len(span.blocks)
        described.extend((len(positions), len(span.tokens), span.start, span.committed_len, *offsets))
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
        "logit_rows": wanted,
    }
