"""Refuses, from its config.json alone, a model with which no backend could generate text."""

from importlib.util import find_spec
from typing import Any

import transformers

from engine.errors import ConfigError
from engine.loader import hub
from engine.loader.config import has_class, in_mistral_format, read_config
from proposers.infer_method import head_method

_GENERATIVE = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "ChatModel")  # vLLM's rule


def check_generates_text(name: str) -> None:
    raw = read_config(name)
    if method := head_method(raw):
        raise ConfigError(
            f"Model {name!r} is a head for the method {method}. "
            "Serve its target, and give the head as the model of speculative_config."
        )
    if not (architecture := _architecture(raw)) or not _in_transformers(raw, architecture):
        return
    found = f"Model {name!r} has the architecture {architecture}"
    if not architecture.endswith(_GENERATIVE):
        raise ConfigError(f"{found}, which does not generate text.")
    if raw.get("is_encoder_decoder"):
        raise ConfigError(f"{found}, which has an encoder. Outrider serves decoder-only models.")


def check_vllm_knows(name: str, trust_remote_code: bool) -> None:
    """vLLM runs any architecture of transformers, with its own code or with that of transformers."""
    raw = read_config(name)
    if not (architecture := _architecture(raw)):
        raise ConfigError(f"The config of {name!r} names no architecture.")
    if in_mistral_format(name) or _in_transformers(raw, architecture):
        return
    if (trust_remote_code and raw.get("auto_map")) or _vllm_has(name, architecture):
        return
    found = f"Model {name!r} has the architecture {architecture}"
    if raw.get("auto_map"):
        raise ConfigError(f"{found}, which is defined by the model's own code. Set trust_remote_code.")
    if find_spec("vllm"):
        raise ConfigError(f"{found}, which neither backend knows.")
    raise ConfigError(
        f"{found}, which neither the native backend nor transformers knows. "
        "If vLLM does, install Outrider's `vllm` extra."
    )


def _architecture(raw: dict[str, Any]) -> str | None:
    stated = raw.get("architectures")
    return str(stated[0]) if isinstance(stated, list) and stated else None


def _in_transformers(raw: dict[str, Any], architecture: str) -> bool:
    """Ignores case and underscores, since transformers respells some published architecture names."""
    known = {name.replace("_", "").lower() for name in transformers.__all__}
    return has_class(raw) and architecture.replace("_", "").lower() in known


def _vllm_has(name: str, architecture: str) -> bool:
    """vLLM has some models that transformers lacks. Importing vLLM is slow, so this check comes last."""
    if not find_spec("vllm"):
        return False
    from vllm import ModelRegistry
    from vllm.transformers_utils.config import get_config

    if architecture not in ModelRegistry.get_supported_archs():
        return False
    try:
        get_config(hub.locate(name, hub.DESCRIPTION), trust_remote_code=False)
    except (RuntimeError, ValueError):  # vLLM has the layers, but only remote code can read the config.
        return False
    return True
