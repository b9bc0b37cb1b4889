"""The values of the target's `quantization` key, and the backend that each value needs."""

from typing import TYPE_CHECKING

from engine.errors import ConfigError

if TYPE_CHECKING:
    from app.config import ServerConfig

NATIVE = ("int8", "int4")
# The methods of the pinned vLLM. A plugin's method goes in `engine_args`.
VLLM = (
    *("auto_awq", "auto_gptq", "awq", "awq_marlin", "compressed-tensors", "deepseek_v4_fp8", "experts_int8"),
    *("fbgemm_fp8", "fp8", "fp8_per_block", "fp8_per_channel", "fp8_per_tensor", "gpt_oss_mxfp4", "gptq"),
    *("gptq_marlin", "humming", "inc", "inkling2", "int8_per_channel_weight_only", "lut_b_moe", "modelopt"),
    *("modelopt_fp4", "modelopt_int8", "modelopt_mixed", "modelopt_mxfp8", "moe_wna16", "mxfp4"),
    *("mxfp4_hadamard32", "mxfp8", "nvfp4_per_token", "nvfp4_weight_only", "online", "quark", "torchao"),
    "w4afp8",
)


def parse_quantization(value: object) -> str | None:
    if value is None or value in ("none", "None"):
        return None
    if value not in (*NATIVE, *VLLM):
        raise ValueError("must be int8, int4, none, or one of vLLM's methods, such as fp8 or awq")
    return str(value)


def check_native(config: "ServerConfig") -> None:
    if config.quantization in VLLM:
        raise ConfigError(f"quantization: {config.quantization} is for vLLM.")


def check_unquantised(model: str, quantization: str | None) -> None:
    if quantization in NATIVE and is_stored_quantised(model):
        raise ConfigError(
            f"Model {model!r} is already quantised. Remove quantization: {quantization}, "
            "or name the 16-bit model."
        )


def check_chosen(config: "ServerConfig", reason: str | None) -> None:
    """`reason` says why the config's backend is vLLM, if it is."""
    if config.quantization in NATIVE and config.backend == "vllm":
        raise ConfigError(
            f"quantization: {config.quantization} needs the native backend. "
            f"{reason or 'The backend is vllm.'} vLLM has methods of its own, such as fp8."
        )


def is_stored_quantised(model: str) -> bool:
    from engine.model.config import is_quantised, read_config
    from engine.model.quantised.checkpoint import is_quantised_gguf

    return is_quantised_gguf(model) or is_quantised(read_config(model))
