"""Reads a config's `quantization_config`, and says whether the native backend runs that method."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from engine.loader.config import stated_quantization

Settings = dict[str, Any]


@dataclass(frozen=True, slots=True)
class QuantMethod:
    """What the tensors of a checkpoint do not tell by their names and shapes."""

    name: str = ""  # the `quant_method`, which is empty for a plain checkpoint
    block: tuple[int, int] = (1, 1)  # the outputs and inputs that share an FP8 scale
    group_sizes: tuple[int, ...] = ()  # the numbers of inputs that may share a 4-bit scale
    zero_offset: int = 0  # what to add to a stored zero point
    is_fp8: bool = False  # If False, the weights have four bits.
    activations: str = ""  # "token" or "group", if FP8 layers scale their inputs by those
    unsupported: str | None = None  # the first feature that the native backend lacks


def quant_method(config: Settings) -> QuantMethod:
    if not (stated := stated_quantization(config)):
        return QuantMethod()
    if not isinstance(stated, dict):
        return QuantMethod("unknown", unsupported="a quantization_config that is not an object")
    is_modelopt = "quantization" in stated and "quant_method" not in stated  # from hf_quant_config.json
    name = "modelopt" if is_modelopt else str(stated.get("quant_method", "unknown")).lower()
    if name not in _LACKS:
        return QuantMethod(name, unsupported=f"the method {name}")
    try:
        schemes = [stated, *[group["weights"] for group in _groups(stated)]]
        blocks = [each.get("weight_block_size") or each.get("block_structure") for each in schemes]
        rows, columns = next((each for each in blocks if isinstance(each, list)), (1, 1))
        sizes = tuple([size for each in schemes if (size := each.get("group_size") or 0) > 0])
        is_first_gptq = name == "gptq" and _gptq_format(stated) == "gptq"
        activations = _activations(name, stated, columns)
        lacking = next(_LACKS[name](stated), None)
        if odd := [size for size in sizes if size % 32]:
            lacking = lacking or f"groups of {odd[0]} weights"
    except (AttributeError, KeyError, TypeError, ValueError):
        return QuantMethod(name, unsupported="settings that cannot be read")
    is_fp8 = name in ("fp8", "modelopt") or any(each.get("num_bits") == 8 for each in schemes)
    return QuantMethod(name, (rows, columns), sizes, int(is_first_gptq), is_fp8, activations, lacking)


def _groups(stated: Settings) -> list[Settings]:
    return [group for group in (stated.get("config_groups") or {}).values() if group.get("weights")]


def _activations(name: str, stated: Settings, block_inputs: int) -> str:
    """A scale for a whole tensor would span rows, so each token gets its own in its place."""
    if name in ("fp8", "modelopt"):
        return "group" if block_inputs > 1 else "token"
    inputs = [group.get("input_activations") or {} for group in _groups(stated)]
    if not inputs or any((each.get("type"), each.get("num_bits", 8)) != ("float", 8) for each in inputs):
        return ""
    return "group" if any(each.get("strategy") == "group" for each in inputs) else "token"


def _gptq_format(stated: Settings) -> str:
    return str(stated.get("checkpoint_format") or stated.get("format") or "gptq").lower()


def _fp8_lacks(stated: Settings) -> Iterator[str]:
    if "e4m3" not in (form := str(stated.get("fmt", "e4m3"))):
        yield f"FP8 in {form}"


def _modelopt_lacks(stated: Settings) -> Iterator[str]:
    if (algorithm := stated.get("quantization", stated).get("quant_algo")) != "FP8":
        yield f"ModelOpt's {algorithm}"


def _awq_lacks(stated: Settings) -> Iterator[str]:
    if (bits := stated.get("bits", stated.get("w_bit", 4))) != 4:
        yield f"AWQ in {bits} bits"
    if (version := str(stated.get("version") or stated.get("format") or "gemm").lower()) != "gemm":
        yield f"AWQ's {version} layout"
    if not stated.get("zero_point", True):
        yield "AWQ without zero points"


def _gptq_lacks(stated: Settings) -> Iterator[str]:
    if (form := _gptq_format(stated)) not in ("gptq", "gptq_v2"):
        yield f"GPTQ's {form} layout"
    for own in [stated, *[stated | each for each in (stated.get("dynamic") or {}).values()]]:
        if own.get("bits") != 4:
            yield f"GPTQ in {own.get('bits')} bits"
        if own.get("desc_act") and own.get("group_size", 128) != -1 and not own.get("static_groups"):
            yield "groups in the order of the activations (desc_act)"
        if own.get("group_size") != stated.get("group_size"):
            yield "GPTQ with several group sizes"


def _compressed_tensors_lacks(stated: Settings) -> Iterator[str]:
    if stated.get("transform_config"):
        yield "transforms of the activations"
    if (stated.get("sparsity_config") or {}).get("format", "dense") != "dense":
        yield "sparse weights"
    if stated.get("quantization_status", "compressed") not in ("compressed", "frozen"):
        yield "weights that are not compressed"
    for group in _groups(stated):
        weights, form = group["weights"], group.get("format") or stated.get("format")
        kind, strategy = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}", weights.get("strategy")
        if kind == "float8" and strategy in ("tensor", "channel", "block") and form != "dense":
            continue
        if kind != "int4" or strategy not in ("group", "channel") or form != "pack-quantized":
            yield f"{kind} weights by {strategy} in the format {form}"
        if weights.get("actorder") in ("group", "dynamic", True):
            yield "groups in the order of the activations (actorder)"
        if group.get("input_activations"):
            yield "4-bit weights with quantised activations"


_LACKS: dict[str, Callable[[Settings], Iterator[str]]] = {
    "fp8": _fp8_lacks,
    "modelopt": _modelopt_lacks,
    "mxfp4": lambda _: iter(()),
    "awq": _awq_lacks,
    "gptq": _gptq_lacks,
    "compressed-tensors": _compressed_tensors_lacks,
}
