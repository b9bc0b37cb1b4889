"""FP8 weights with a scale for the whole matrix, for each output, or for each block of the config's size."""

import torch

from engine.loader.published.stored import StoredMatrix
from engine.quant.encodings import fp8_blocks
from engine.quant.matrix import FP8, Matrix, QuantMatrix

# These multiply the weight. DeepSeek and Qwen use the first, compressed-tensors and ModelOpt the second.
SCALES = ("_scale_inv", "_scale")


def read(stored: StoredMatrix) -> Matrix:
    """Weights whose scale changes within one of our blocks are expanded to float32."""
    numbers, scales = stored[""], next(own for own in map(stored.find, SCALES) if own is not None)
    if numbers.dtype != torch.float8_e4m3fn or not scales.is_floating_point() or scales.dim() > 2:
        raise stored.fault(f"is in {numbers.dtype} with scales in {scales.dtype}, which is not supported")
    if numbers.shape[1:] != (stored.inputs,):
        raise stored.fault(
            f"has the shape {tuple(numbers.shape)}, but the config implies {stored.inputs} inputs"
        )
    scales = scales.float().reshape(*scales.shape, *[1] * (2 - scales.dim()))
    height, width = (
        size if count == 1 else 1 if count == size else block
        for size, count, block in zip(numbers.shape, scales.shape, stored.method.block, strict=True)
    )
    outputs, inputs = numbers.shape
    if scales.shape != (-(-outputs // height), -(-inputs // width)):
        raise stored.fault(
            f"has the shape {(outputs, inputs)} and scales of the shape {tuple(scales.shape)}, "
            "which does not fit the block size in its config"
        )
    scales = scales[torch.arange(outputs) // height]
    if width % FP8.size and width < inputs:
        return numbers.float() * scales[:, torch.arange(inputs) // width]
    return QuantMatrix(
        FP8, fp8_blocks(numbers, scales[:, torch.arange(0, inputs, FP8.size) // width]), inputs
    )
