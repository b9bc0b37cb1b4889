"""Routes a forward pass's attention, experts, norms and activations to the Triton kernels."""

import functools
from dataclasses import dataclass, field, replace

import torch

from engine.cuda import cache_writes, pointwise, routing
from engine.cuda.attention import attend, attend_latent
from engine.cuda.batch_layout import AttentionMetadata, BatchLayout
from engine.cuda.choices import Kernel, KernelChoices
from engine.cuda.linear_attention import attend_linear
from engine.cuda.matmul.linear import TritonLinear
from engine.cuda.matmul.lora import add_lora
from engine.cuda.recurrent_inputs import RecurrentInputs, plan_recurrence
from engine.model.kinds import Mlp, Rotary
from engine.nn.forward_pass import ForwardPass, rotate
from engine.nn.layers.attention import AttentionLayer
from engine.nn.layers.block_convolution import BlockConvolutionLayer
from engine.nn.layers.experts import ExpertRouter, ExpertsLayer
from engine.nn.layers.latent_attention import LatentLayer
from engine.nn.layers.linear_attention import LinearAttentionLayer
from engine.nn.layers.mlp import MlpLayer
from engine.nn.linear import LinearLayer
from engine.nn.lora import LoraTable
from engine.nn.norm import Norm


def fused_gate(layer: MlpLayer) -> Mlp | None:
    """Returns the MLP's spec if the kernel of its up projection also applies its activation."""
    up = layer.up
    fusing = (
        layer.spec.gated and isinstance(up, TritonLinear) and up.can_gate and up.choices.allows(up.kernel)
    )
    return layer.spec if fusing and not up.lora else None  # An adapter's term comes before the activation.


@dataclass(eq=False)
class TritonPass(ForwardPass):
    """The operations of one pass on a GPU. No operation mixes padding rows into real rows.

    A kernel that `choices` does not allow gives way to the torch definition.
    """

    epsilon: float  # of the query and key norms
    layout: BatchLayout
    metadata: AttentionMetadata
    choices: KernelChoices
    _turns: dict[Rotary, torch.Tensor] = field(default_factory=dict, init=False)
    _recurrent_inputs: RecurrentInputs | None = field(default=None, init=False)

    def norm(self, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        return self.add_and_norm(x, None, norm)[1]

    def add_and_norm(
        self, residual: torch.Tensor, delta: torch.Tensor | None, norm: Norm | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if norm is None or not self.choices.allows(Kernel.NORM):
            return super().add_and_norm(residual, delta, norm)
        return pointwise.add_and_norm(residual, delta, norm)

    def project_in_float32(self, linear: LinearLayer, x: torch.Tensor) -> torch.Tensor:
        if not (isinstance(linear, TritonLinear) and self.choices.allows(linear.kernel)):
            return super().project_in_float32(linear, x)
        return linear.multiply(x, torch.float32)  # The kernel widens the inputs, which saves a launch.

    def add_lora(self, table: LoraTable, x: torch.Tensor, y: torch.Tensor) -> None:
        if not self.choices.allows(Kernel.LORA):
            return super().add_lora(table, x, y)
        assert self.cache.lora_slots
        add_lora(table, x, y, self.metadata.slots, self.cache.lora_slots.on_device)

    def times_sigmoid(self, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        if not self.choices.allows(Kernel.ACTIVATION):
            return super().times_sigmoid(x, gate)
        return pointwise.times_sigmoid(x, gate)

    def up_and_activate(self, layer: MlpLayer, x: torch.Tensor) -> torch.Tensor:
        if isinstance(layer.up, TritonLinear) and (gate := fused_gate(layer)):
            return layer.up.multiply(x, gate=gate)
        return self.activate(layer, self.project(layer.up, x))

    def activate(self, layer: MlpLayer, projected: torch.Tensor) -> torch.Tensor:
        if layer.spec.gated and self.choices.allows(Kernel.ACTIVATION):
            return pointwise.gate(projected, layer.spec)
        return layer.activate(projected)

    def attend(self, layer: AttentionLayer, projected: torch.Tensor) -> torch.Tensor:
        if not self.choices.allows(Kernel.ATTENTION):
            return super().attend(layer, projected)
        metadata = self._causal_metadata if layer.spec.always_causal else self.metadata
        return attend(self._rotate_and_store(layer, projected), layer, self.cache, self.layout, metadata)

    def store_kv(self, layer: AttentionLayer, projected: torch.Tensor) -> None:
        if not self.choices.allows(Kernel.ATTENTION):
            return super().store_kv(layer, projected)
        self._rotate_and_store(layer, projected)

    def convolve(
        self, layer: BlockConvolutionLayer, x: torch.Tensor, changes: torch.Tensor, side: int
    ) -> torch.Tensor:
        if not self.choices.allows(Kernel.ACTIVATION):
            return super().convolve(layer, x, changes, side)
        return pointwise.convolve_blocks(x, changes.chunk(2, 1)[side], layer.kernels[side], layer.spec)

    def attend_latent(
        self, layer: LatentLayer, queries: torch.Tensor, rotated: torch.Tensor, keys: torch.Tensor
    ) -> torch.Tensor:
        if not self.choices.allows(Kernel.ATTENTION):
            return super().attend_latent(layer, queries, rotated, keys)
        cached = self.cache.keys[layer.index]
        cache_writes.store_rows(keys[:, 0], cached.view(-1, keys.shape[2]), self.metadata.slots)
        return attend_latent(queries, rotated, cached, layer.spec.scale, self.layout, self.metadata)

    def attend_linear(self, layer: LinearAttentionLayer, projected: torch.Tensor) -> torch.Tensor:
        if not self.choices.allows(Kernel.LINEAR_ATTENTION):
            return super().attend_linear(layer, projected)
        cache, metadata = self.cache.recurrent, self.metadata
        assert cache
        if not self._recurrent_inputs:
            self._recurrent_inputs = plan_recurrence(cache, self.layout, metadata, len(projected))
        return attend_linear(projected, layer, cache, metadata, self._recurrent_inputs)

    def rotate(self, x: torch.Tensor, rotary: Rotary | None) -> torch.Tensor:
        if rotary is None or not self.choices.allows(Kernel.ATTENTION):
            return super().rotate(x, rotary)
        cos, sin = self._turns_of(rotary, len(x))[:, None].unbind(2)
        return rotate(x, (cos, sin)).to(x.dtype)

    def route(self, router: ExpertRouter, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.choices.allows(Kernel.EXPERTS):
            return super().route(router, logits)
        return routing.route(router, logits, self.metadata.slots, self.embedded.dtype)

    def fused_moe(
        self, layer: ExpertsLayer, x: torch.Tensor, shares: torch.Tensor, chosen: torch.Tensor
    ) -> torch.Tensor:
        if not self.choices.allows(Kernel.EXPERTS):
            return super().fused_moe(layer, x, shares, chosen)
        pairs, (up, down), mlp = (
            routing.ExpertPairs.of(chosen, len(layer.experts)),
            layer.stacks,
            layer.experts[0],
        )
        if mlp.spec.gated and up.can_gate:
            inner = up.multiply(x, pairs, mlp.spec)
        else:
            inner = self.activate(mlp, up.multiply(x, pairs))
        return routing.combine(down.multiply(inner, pairs), shares)

    def sum_ranks(self, partial: torch.Tensor) -> torch.Tensor:
        if not self.choices.allows(Kernel.MATMUL):
            return super().sum_ranks(partial)
        return self.shard.all_reduce(partial.contiguous(), pointwise.sum_parts)

    def store_states(self, states: list[torch.Tensor]) -> None:
        """Writes each aux layer's hidden states to their cache."""
        assert self.cache.states
        if not self.choices.allows(Kernel.ATTENTION):
            return self.cache.states.write(self.metadata.slots, states)
        for rows, cached in zip(states, self.cache.states.rows.unbind(1), strict=True):
            cache_writes.store_rows(rows, cached, self.metadata.slots)

    @functools.cached_property
    def _causal_metadata(self) -> AttentionMetadata:
        return replace(self.metadata, limits=self.metadata.positions + 1)

    def _rotate_and_store(self, layer: AttentionLayer, projected: torch.Tensor) -> torch.Tensor:
        rotary, slots = layer.spec.rotary, self.metadata.slots
        turns = self._turns_of(rotary, len(projected)) if rotary else None
        return cache_writes.rotate_and_store(projected, layer, self.cache, self.epsilon, slots, turns)

    def _turns_of(self, rotary: Rotary, rows: int) -> torch.Tensor:
        if rotary not in self._turns:
            self._turns[rotary] = cache_writes.rotations(self.metadata.positions[:rows], rotary)
        return self._turns[rotary]
