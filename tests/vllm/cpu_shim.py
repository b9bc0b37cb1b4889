"""Lets vLLM's CUDA wheel run on a CPU: torch stands in for the compiled operators that it lacks there.

vLLM's scheduler, model code, sampler and rejection test are its own, with Triton's interpreter
running their kernels. Name `Worker` as `worker_cls`.
"""

import torch
import torch.nn.functional as F
import triton.language as tl
import vllm._cpu_ops as cpu_operators
import vllm._custom_ops as operators
from triton.language.extra import libdevice
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from vllm.model_executor.layers import utils as layers
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.vllm import cpu_layers


def _write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    (rows,) = torch.where(slot_mapping >= 0)
    block, offset = slot_mapping[rows] // key_cache.shape[2], slot_mapping[rows] % key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[block, :, offset] = new[rows]


def _attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, causal, **more):
    assert not more["softcap"] and more["s_aux"] is None
    window, bounds = more["sliding_window"], query_start_loc.tolist()
    for first, end, length, table in zip(
        bounds, bounds[1:], seq_lens.tolist(), more["block_table"], strict=False
    ):
        if end > first:
            slots = torch.arange(length)
            block, offset = table[slots // key_cache.shape[2]].long(), slots % key_cache.shape[2]
            keys, values = (cache[block, :, offset].transpose(0, 1) for cache in (key_cache, value_cache))
            back = slots[first - end :, None] - slots
            seen = ((back >= 0) | (not causal)) & ((back.abs() < window) | (window == -1))
            attended = F.scaled_dot_product_attention(
                query[first:end].transpose(0, 1), keys, values, seen, scale=scale, enable_gqa=True
            )
            output[first:end] = attended.transpose(0, 1)


def _rms_norm(out, x, weight, epsilon):
    weight = weight if weight.dim() == 1 else weight.view(len(weight), *[1] * (x.dim() - 2), -1)
    out.copy_(F.rms_norm(x, x.shape[-1:], None, epsilon) * weight)


def _rotate(positions, query, key, head_size, cos_sin_cache, is_neox):
    assert key is None and is_neox
    cos, sin = cos_sin_cache[positions][:, None].chunk(2, dim=-1)
    a, b = query.unflatten(1, (-1, head_size)).chunk(2, dim=-1)
    query.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(1))


def _store(builder, pointers, value, mask, *more, original=InterpreterBuilder.create_masked_store):
    """The interpreter turns a scalar condition into integers when it broadcasts it."""
    return original(builder, pointers, value, TensorHandle(mask.data.astype(bool), tl.int1), *more)


def _load(builder, pointers, mask, *more, original=InterpreterBuilder.create_masked_load):
    return original(builder, pointers, TensorHandle(mask.data.astype(bool), tl.int1), *more)


InterpreterBuilder.create_masked_store, InterpreterBuilder.create_masked_load = _store, _load
topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run that kernel, and vLLM has it in torch too
cpu_operators.cpu_attn_reshape_and_cache = _write_cache
cpu_operators.cpu_attention_with_kv_cache = _attend
cpu_operators.cpu_attn_get_scheduler_metadata = lambda **_: None
operators.rms_norm, operators.rotary_embedding = _rms_norm, _rotate
layers.check_cpu_sgl_kernel = lambda *_, **__: False
libdevice.log1p = lambda x: tl.log(x + 1.0)
torch.ops._C.init_cpu_memory_env = lambda nodes: None
cpu_layers.install()


class Worker(CPUWorker):
    pass
