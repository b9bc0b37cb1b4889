"""Runs the gated delta rule of linear attention, and LoRA adapters, in the CPU kernels."""

from dataclasses import dataclass

import torch

from engine.cache.recurrent_plan import Chunk
from engine.cpu.library import CpuKernels, address
from engine.cpu.lora import add_lora
from engine.nn.forward_pass import DeltaRuleOutput, ForwardPass
from engine.nn.layers.linear_attention import DeltaRuleInput, LinearAttentionLayer
from engine.nn.lora import LoraTable


@dataclass(eq=False)
class CpuPass(ForwardPass):
    """The operations for the sublayers that `FusedDecoder` leaves to torch."""

    kernels: CpuKernels

    def add_lora(self, table: LoraTable, x: torch.Tensor, y: torch.Tensor) -> None:
        add_lora(self.kernels, table, x, y, self._lora_slots)

    def gated_delta_rule(
        self, layer: LinearAttentionLayer, given: DeltaRuleInput, chunk: Chunk
    ) -> DeltaRuleOutput:
        spec, kernels, lanes = layer.spec, self.kernels, self.kernels.panel_width // 2
        if spec.key_dim % lanes or spec.value_dim % lanes or spec.conv_width < 2:
            return super().gated_delta_rule(layer, given, chunk)
        mixed, gates, state = (each.contiguous() for each in given)
        (sequences, slots, _), heads = gates.shape, state.shape[1]
        out = torch.empty(sequences, heads, slots, spec.value_dim)
        closing = torch.empty_like(state) if chunk.folds else None
        tensors = mixed, gates, chunk.earlier, layer.conv, layer.rates, layer.decay_bias, state, out
        key_heads = heads * spec.key_heads // spec.value_heads
        sizes = sequences, slots, spec.conv_width - 1, key_heads, heads, spec.key_dim, spec.value_dim
        fields = [*map(address, (*tensors, closing)), *sizes]
        kernels.lib.delta_rule(kernels.ffi.new("DeltaChunk *", fields), torch.get_num_threads())
        return out, closing
