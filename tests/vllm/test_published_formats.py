"""Our readers of quantised checkpoints against compressed-tensors itself, and against vLLM's packing."""

import json

import pytest
import torch
from compressed_tensors.compressors.naive_quantized.base import FloatQuantizationCompressor
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import save_file
from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack, pack_cols

from engine.loader.tensor_files import open_tensors

OUTPUTS, INPUTS = 256, 384


def ours(folder, settings, tensors):
    save_file({f"w.{name}": own.contiguous() for name, own in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return (
        open_tensors(str(folder), torch.bfloat16).matrix("w.weight", (OUTPUTS, INPUTS)).expand(torch.bfloat16)
    )


@pytest.mark.parametrize(
    ("preset", "scales"),
    [
        ("W4A16", (OUTPUTS, 3)),
        ("W4A16_ASYM", (OUTPUTS, 3)),
        ("FP8_DYNAMIC", (OUTPUTS, 1)),
        ("FP8_BLOCK", (2, 3)),
        ("FP8", (1,)),
    ],
)
def test_compressed_tensors(tmp_path, preset, scales):
    torch.manual_seed(0)
    scheme, is_packed = preset_name_to_scheme(preset, ["Linear"]), preset.startswith("W4")
    state = {
        "weight": torch.randn(OUTPUTS, INPUTS),
        "weight_scale": (1 + torch.rand(scales)) / (4 if is_packed else 100),
    }
    state = {name: own.bfloat16() for name, own in state.items()}
    if not scheme.weights.symmetric:
        state["weight_zero_point"] = torch.randint(-8, 8, scales, dtype=torch.int8)
    compressor = PackedQuantizationCompressor if is_packed else FloatQuantizationCompressor
    stored = compressor.compress(state, scheme)
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if is_packed else "float-quantized",
    }
    settings["config_groups"] = {"group_0": json.loads(scheme.model_dump_json())}
    assert torch.equal(ours(tmp_path, settings, stored), compressor.decompress(stored, scheme)["weight"])


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_awq_and_gptq(tmp_path, method):
    torch.manual_seed(0)
    levels, zeros = torch.randint(16, (INPUTS, OUTPUTS)).int(), torch.randint(1, 16, (3, OUTPUTS)).int()
    stored = {"scales": (scales := torch.rand(3, OUTPUTS).bfloat16())}
    if method == "awq":
        stored |= {"qweight": awq_pack(levels, 4, *levels.shape), "qzeros": awq_pack(zeros, 4, *zeros.shape)}
    else:
        stored |= {
            "qweight": gptq_pack(levels, 4, *levels.shape),
            "qzeros": pack_cols(zeros - 1, 4, *zeros.shape),
        }
    expected = (levels - zeros.repeat_interleave(128, 0)) * scales.repeat_interleave(128, 0)
    assert torch.equal(
        ours(tmp_path, {"quant_method": method, "bits": 4, "group_size": 128}, stored), expected.T
    )
