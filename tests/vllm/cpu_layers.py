"""torch in place of vLLM's compiled operators for experts and for linear attention.

vLLM's own code still routes the tokens, and says which state each row starts from and is kept in.
"""

import torch
import torch.nn.functional as F
import vllm._cpu_ops as operators
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name


def _experts(out, x, gate_up, down, gate_up_bias, down_bias, weights, chosen, activation, *_):
    assert activation == "silu" and gate_up_bias is None and down_bias is None
    gate, up = torch.einsum("rw,rkiw->rki", x, gate_up[chosen.long()]).chunk(2, dim=-1)
    out.copy_(torch.einsum("rki,rkwi,rk->rw", F.silu(gate) * up, down[chosen.long()], weights))


def _gates(A_log, a, b, dt_bias):
    return -A_log.exp() * F.softplus(a + dt_bias), b.sigmoid()


def _delta_rule(q, k, v, decay, beta, bounds, states, start, kept):
    """Sequence i begins with `states[start[i]]`, and its state after token t goes to `kept(i, t)`."""
    q, k, v = (each.reshape(-1, *each.shape[-2:]) for each in (q, k, v))  # [rows, heads, width]
    q, k = (F.normalize(each, dim=-1).repeat_interleave(v.shape[1] // k.shape[1], 1) for each in (q, k))
    out, bounds = torch.zeros_like(v), bounds.tolist()
    for i, slot in enumerate(start.tolist()):
        state = states[slot]  # [heads, key width, value width]
        for t, row in enumerate(range(bounds[i], bounds[i + 1])):
            state = state * decay[row, :, None, None].exp()
            surprise = beta[row, :, None] * (v[row] - torch.einsum("hk,hkv->hv", k[row], state))
            states[kept(i, t)] = state = state + k[row, :, :, None] * surprise[:, None]
            out[row] = torch.einsum("hk,hkv->hv", q[row], state) / q.shape[-1] ** 0.5
    return out


def _prefill(*, query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **_):
    slots = initial_state_indices
    out = _delta_rule(query, key, value, g, beta, cu_seqlens, initial_state, slots, lambda i, _: slots[i])
    return out[None], None


def _decode(*, A_log, dt_bias, q, k, v, a, b, initial_state_source, cu_seqlens, **more):
    slots, gates = more["initial_state_indices"], _gates(A_log, a, b, dt_bias)
    return _delta_rule(q, k, v, *gates, cu_seqlens, initial_state_source, slots, lambda i, _: slots[i])[
        :, None
    ]


def _verify(*, A_log, dt_bias, q, k, v, a, b, initial_state_source, cu_seqlens, **more):
    slots, gates = more["spec_state_indices"], _gates(A_log, a, b, dt_bias)
    start = slots[torch.arange(len(slots)), more["num_accepted_tokens"].long() - 1]
    return _delta_rule(q, k, v, *gates, cu_seqlens, initial_state_source, start, lambda i, t: slots[i, t])


def _linear_attention(qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, name: LayerNameType) -> None:
    """vLLM's own path for speculation, without its demand for 16 bits."""
    context = get_forward_context()
    layer = context.no_compile_layers[_resolve_layer_name(name)]
    if context.attn_metadata and (batch := context.attn_metadata[layer.prefix]).num_actual_tokens:
        sizes = layer.conv1d.weight.shape[-1], gdn_attention._conv_buffer_view(layer).shape[-1]
        gdn_attention._cpu_gdn_attention_spec_aware(layer, batch, qkv, b, a, core_attn_out, *sizes)


def install():
    torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False
    cpu_moe.cpu_prepack_moe_weight, cpu_moe.cpu_fused_moe = lambda weight, isa: weight, _experts
    operators.fused_gdn_gating_cpu, operators.chunk_gated_delta_rule_cpu = _gates, _prefill
    operators.fused_sigmoid_gating_delta_rule_update_cpu = _decode
    operators.fused_sigmoid_gating_delta_rule_update_spec_cpu = _verify
    gdn_attention.cpu_gdn_attention_core = _linear_attention
