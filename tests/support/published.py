"""Writes tiny checkpoints in the published quantised formats, each beside a plain copy of what it means."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the output in each nibble of a word


def _words(levels, order=range(8)):
    """Packs each eight numbers of a row into an int32."""
    eights = levels.numpy().astype(np.uint32).reshape(len(levels), -1, 8)
    packed = sum(eights[..., number] << np.uint32(4 * place) for place, number in enumerate(order))
    return torch.from_numpy(packed.view(np.int32))


def _int4(weight, group, symmetric=False):
    """Returns levels, and float16 scales and zero points by group, and the weights that they stand for."""
    own = torch.arange(weight.shape[1]) // (group if group > 0 else weight.shape[1])
    peaks = torch.stack([weight[:, own == index].abs().amax(1) for index in own.unique()], 1)
    scales = (peaks / 7).half()
    zeros = torch.full(peaks.shape, 8) if symmetric else 6 + torch.arange(peaks.numel()).view_as(peaks) % 5
    levels = (weight / scales[:, own] + zeros[:, own]).round().clamp(0, 15).long()
    return levels, scales, zeros, (levels - zeros[:, own]) * scales[:, own].float()


def awq(group):
    def write(stem, weight):
        levels, scales, zeros, meant = _int4(weight, group)
        stored = {"qweight": _words(levels.T, _AWQ_ORDER), "qzeros": _words(zeros.T, _AWQ_ORDER)}
        return {stem + name: own for name, own in (stored | {"scales": scales.T}).items()}, meant

    return {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group,
        "version": "gemm",
        "zero_point": True,
    }, write


def gptq(group, form="gptq"):
    def write(stem, weight):
        levels, scales, zeros, meant = _int4(weight, group)
        stored = {
            "qweight": _words(levels).T,
            "qzeros": _words(zeros.T - int(form == "gptq")),
            "scales": scales.T,
        }
        stored["g_idx"] = (torch.arange(weight.shape[1]) // (group if group > 0 else 1 << 30)).int()
        return {stem + name: own for name, own in stored.items()}, meant

    return {"quant_method": "gptq", "bits": 4, "group_size": group, "checkpoint_format": form}, write


def pack_quantized(group, symmetric):
    def write(stem, weight):
        levels, scales, zeros, meant = _int4(weight, group, symmetric)
        stored = {"packed": _words(levels), "scale": scales, "shape": torch.tensor(weight.shape)}
        stored |= {} if symmetric else {"zero_point": _words(zeros.T).T}
        return {f"{stem}weight_{name}": own for name, own in stored.items()}, meant

    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": group, "symmetric": symmetric}
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}, write


def fp8(block):
    """`block` is the outputs and inputs that share a scale, as DeepSeek and Qwen have it, or a strategy."""

    def write(stem, weight):
        sizes = {"channel": (1, weight.shape[1]), "tensor": weight.shape}.get(block, block)
        rows, columns = (
            torch.arange(length) // size for length, size in zip(weight.shape, sizes, strict=True)
        )
        scales = weight.abs().max() / 448 * (1 + (rows.unique()[:, None] + 2 * columns.unique()) % 3)
        numbers, suffix = (weight / scales[rows][:, columns]).to(torch.float8_e4m3fn), "_scale"
        suffix += "" if isinstance(block, str) else "_inv"
        stored = {
            f"{stem}weight": numbers,
            f"{stem}weight{suffix}": scales.squeeze() if block == "tensor" else scales,
        }
        return stored, numbers.float() * scales[rows][:, columns]

    if not isinstance(block, str):
        return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(block)}, write
    groups = {"group_0": {"weights": {"type": "float", "num_bits": 8, "strategy": block}}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}, write


def mxfp4():
    """The experts of gpt-oss get random codes, whose meaning is what transformers makes of them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def write(key, weight):
        (experts, inputs, outputs), random = weight.shape, torch.Generator().manual_seed(len(key))
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=random).byte()
        scales = (
            127 + (weight.std() / 3).log2() + 1.5 * torch.rand(blocks.shape[:3], generator=random)
        ).byte()
        meant = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}, meant

    return {"quant_method": "mxfp4"}, write


def write_published(source, folder, method, quantised=r"_proj(_qkv|_z)?\.weight$"):
    """Returns the names of the quantised copy of `source`, and of a plain copy with the same numbers."""
    (settings, write), stored = method, {}
    meant, config = (
        load_file(Path(source, "model.safetensors")),
        json.loads(Path(source, "config.json").read_text()),
    )
    for key, weight in list(meant.items()):
        own = {key: weight}
        if re.search(quantised, key):
            own, meant[key] = write(key.removesuffix("weight"), weight.float())
        stored |= own
    for name, tensors, more in (("stored", stored, {"quantization_config": settings}), ("meant", meant, {})):
        shutil.copytree(source, folder / name)
        save_file(
            {key: own.contiguous() for key, own in tensors.items()}, folder / name / "model.safetensors"
        )
        (folder / name / "config.json").write_text(json.dumps(config | more))
    return str(folder / "stored"), str(folder / "meant")
