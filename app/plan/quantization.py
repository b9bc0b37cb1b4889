"""Checks that the target's `quantization` fits its checkpoint and its backend."""

from app.config.quantization import NATIVE, VLLM
from app.config.server import ServerConfig
from engine.errors import ConfigError


def check_native(config: ServerConfig) -> None:
    if config.quantization in VLLM:
        raise ConfigError(f"quantization: {config.quantization} is for vLLM.")


def check_unquantised(model: str, quantization: str | None) -> None:
    if quantization in NATIVE and is_stored_quantised(model):
        raise ConfigError(
            f"Model {model!r} is already quantised. Remove quantization: {quantization}, "
            "or name the 16-bit model."
        )


def check_chosen(config: ServerConfig, reason: str | None) -> None:
    """`reason` says why the config's backend is vLLM, if it is."""
    if config.quantization in NATIVE and config.backend == "vllm":
        raise ConfigError(
            f"quantization: {config.quantization} needs the native backend. "
            f"{reason or 'The backend is vllm.'} vLLM has methods of its own, such as fp8."
        )


def is_stored_quantised(model: str) -> bool:
    from engine.loader.config import is_quantised, read_config
    from engine.loader.gguf.model import is_quantised_gguf

    return is_quantised_gguf(model) or is_quantised(read_config(model))
