"""Reads a LoRA adapter in PEFT's format."""

import hashlib
import math
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load

from engine.errors import ConfigError
from engine.loader import hub
from engine.loader.checkpoint import engine_name

_CONFIG, _SAFETENSORS, _PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# No encoder is loaded, so what an adapter changes in one has no effect on a text's answer.
_ENCODERS = re.compile(
    r"\.(vision_tower|vision_model|visual|audio_tower|multi_modal_projector|embed_vision)\."
)
# Of the settings that are named like a variant of LoRA, these change only its scale or how it was trained.
_HARMLESS = {"use_rslora", "eva_config", "megatron_config", "runtime_config"}
_UNSUPPORTED = {
    *("alora_invocation_tokens", "layer_replication", "lora_bias", "modules_to_save"),
    *("target_parameters", "trainable_token_indices"),
}
# Other initialisations, such as PiSSA's, change the base model too, and the adapter's files lack that change.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
_UNREADABLE = (
    OSError,
    SafetensorError,
    pickle.UnpicklingError,
    RuntimeError,
    ValueError,
    EOFError,
    TypeError,
)

Factors = tuple[NDArray[np.float32], NDArray[np.float32]]  # A: [rank, inputs], and B: [outputs, rank]


@dataclass(frozen=True, slots=True)
class LoraWeights:
    """An adapter adds `B @ A` to each of its matrices. B has been multiplied by the adapter's scale."""

    path: str
    id: str  # a digest of the factors
    factors: Mapping[str, Factors]  # by the engine's name of the matrix


def read_adapter(path: str, renames: Sequence[tuple[str, str]] = ()) -> LoraWeights:
    """`path` is a folder or a hub name, and `renames` are the target's. Raises ConfigError with the cause."""
    folder = hub.locate(path, [_CONFIG, _SAFETENSORS, _PICKLE])
    if not (folder / _CONFIG).exists():
        raise ConfigError(f"{path!r} is not a PEFT adapter: it has no {_CONFIG}.")
    config = hub.read_json(path, folder / _CONFIG)
    if lacking := next(_unsupported_settings(config), None):
        raise ConfigError(f"The adapter {path!r} uses {lacking}, which is not supported.")
    factors, digest = {}, hashlib.sha256()
    for module, (a, b) in sorted(_pairs(path, _tensors(path, folder)).items()):
        key = engine_name(f"{module}.weight", renames)
        factors[key] = own = a.numpy(), (b * _scale(path, config, module, len(a))).numpy()
        if not all(np.isfinite(each).all() for each in own):
            raise ConfigError(f"In the adapter {path!r}, {module} has weights that are not finite.")
        for part in (key.encode(), own[0].data, own[1].data):
            digest.update(part)
    return LoraWeights(path, digest.hexdigest()[:16], factors)


def _unsupported_settings(config: Mapping[str, Any]) -> Iterator[str]:
    if str(kind := config.get("peft_type") or "LORA").upper() != "LORA":
        yield f"peft_type {kind}"
    if (bias := config.get("bias") or "none") != "none":
        yield f"bias {bias}"
    if (initialisation := config.get("init_lora_weights", True)) not in _PLAIN_INITIALISATIONS:
        yield f"init_lora_weights {initialisation}"
    for key in sorted(config.keys() - _HARMLESS):
        if config[key] and (key in _UNSUPPORTED or key.startswith("use_") or key.endswith("_config")):
            yield "target_parameters (as for routed experts)" if key == "target_parameters" else key


def _tensors(path: str, folder: Path) -> dict[str, torch.Tensor]:
    try:
        if not (folder / _SAFETENSORS).exists() and (folder / _PICKLE).exists():
            return dict(torch.load(folder / _PICKLE, "cpu", weights_only=True))
        return load((folder / _SAFETENSORS).read_bytes())  # A mapped file could change afterwards.
    except _UNREADABLE as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"The weights of the adapter {path!r} cannot be read: {cause}") from None


def _pairs(path: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Returns each module's A and B in float32."""
    found: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in tensors.items():
        if _ENCODERS.search(key):
            continue
        if not ((match := _FACTOR.fullmatch(key)) and tensor.dim() == 2):
            raise ConfigError(
                f"The adapter {path!r} has {key}, which is not supported: only the matrices of attention and "
                "MLP layers can be adapted."
            )
        found.setdefault(match[1], {})[match[2]] = tensor.detach().float().contiguous()
    for module, own in found.items():
        if len(own) < 2 or not 0 < len(own["A"]) == own["B"].shape[1]:
            raise ConfigError(f"In the adapter {path!r}, {module} lacks a lora_A and a lora_B of one rank.")
    if not found:
        raise ConfigError(f"The adapter {path!r} has no weights for a text model.")
    return {module: (own["A"], own["B"]) for module, own in found.items()}


def _scale(path: str, config: Mapping[str, Any], module: str, rank: int) -> float:
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = float(next(own, config["lora_alpha"]))
    except (AttributeError, KeyError, TypeError, ValueError, re.error):
        raise ConfigError(f"The adapter {path!r} has no usable lora_alpha or alpha_pattern.") from None
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
