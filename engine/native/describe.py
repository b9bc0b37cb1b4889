"""Builds a model's `ModelSpec` with its layers, or says why the native backend cannot run the model."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from engine.errors import ConfigError
from engine.loader import hub
from engine.loader.config import (
    check_length,
    config_from,
    load_config,
    outline_of,
    read_config,
    text_config,
)
from engine.loader.gguf.model import find_gguf
from engine.loader.published.methods import quant_method
from engine.model import families, parts
from engine.model.families import deepseek_v3, gemma4
from engine.model.kinds import Attention
from engine.model.mtp import Mtp
from engine.model.spec import ModelSpec

_MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_ARCHITECTURE = {
    "width": "its width",
    "layer_count": "its number of layers",
    "layers": "the shapes, windows or rotary embeddings of its layers",
    "norms": "its norms",
    "embedding_scale": "the scale of its embedding",
    "logit_cap": "the cap of its logits",
}


def describe(name: str, tokenizer: Any, max_model_len: int | None = None) -> ModelSpec:
    """The spec of a model for the native backend. For a multimodal model, that is its text model."""
    raw = read_config(name)
    architecture, kind = (raw.get("architectures") or [None])[0], raw.get("model_type")
    unsupported = ConfigError(
        f"Model {name!r} has the architecture {architecture or kind} (model_type {kind}), "
        "which the native backend does not run."
    )
    if not (architecture in families.architectures() if architecture else families.find(kind)):
        raise unsupported
    config = load_config(name)
    text = text_config(config)
    family = families.find(text.model_type)
    if not family or architecture not in (None, *family.ARCHITECTURES, *families.WRAPPERS):
        raise unsupported
    check_length(name, config, max_model_len)
    spec = family.build(text, outline_of(name, config, tokenizer, max_model_len))
    method = quant_method(raw)
    if lacking := method.unsupported or (method.name and spec.transposed and "transposed matrices"):
        raise ConfigError(
            f"Model {name!r} is quantised with {lacking}, which the native backend does not run."
        )
    if gguf := find_gguf(name):
        from engine.native.gguf_check import check_tensors  # imports torch

        check_tensors(gguf, spec)
    return replace(spec, fp8_activations=method.activations)


def describe_mtp(name: str, tokenizer: Any, max_model_len: int) -> tuple[ModelSpec, Mtp]:
    """The spec of a model and its first MTP layer. Unlike `describe`, it accepts any quantisation."""
    if find_gguf(name):
        raise ConfigError(
            f"Model {name!r} is a GGUF file, from which no MTP layer is read. "
            "As the proposer's `model`, name the original checkpoint, or a head from `outrider train`."
        )
    raw, config = read_config(name), load_config(name)
    stated, text = raw | (raw.get("text_config") or {}), text_config(config)
    count = next((stated[key] for key in _MTP_COUNTS if stated.get(key) is not None), None)
    family = families.find(text.model_type)
    if family and (count or (count is None and hasattr(family, "mtp"))):
        spec = family.build(text, outline_of(name, config, tokenizer, max_model_len))
        mtp: Mtp = getattr(family, "mtp", deepseek_v3.mtp)(text, spec)
        if count or mtp.implied:
            return spec, mtp
    if count:
        raise ConfigError(
            f"The MTP layer of {name!r} cannot be run: heads run on the native runner, "
            f"which lacks the layers of model_type {stated.get('model_type')}. "
            "With `backend: vllm` in the speculative_config, vLLM runs it instead, if it knows this layer."
        )
    raise ConfigError(f"Model {name!r} has no MTP layer. `outrider train` makes one, to name as `model`.")


def describe_assistant(name: str, target: ModelSpec) -> tuple[ModelSpec, ModelSpec, list[int]]:
    """The specs of Gemma 4's assistant and of its target on any backend, and the layers that it reads."""
    own, text = (text_config(load_config(each)) for each in (name, target.name))
    if text.model_type not in gemma4.MODEL_TYPES:
        raise ConfigError(f"The assistant {name!r} drafts only for Gemma 4, and {target.name!r} is not.")
    whole, sizes = (
        gemma4.build(text, target.outline),
        {"width": own.hidden_size, "layer_count": own.num_hidden_layers},
    )
    spec, sources = gemma4.assistant(own, replace(target.outline, name=name, tied_head=True, **sizes), whole)
    return spec, whole, sources


def embedding_scale(target: ModelSpec) -> float:
    """The factor on the target's embeddings, on any backend. It is 1 unless the family says otherwise."""
    text = text_config(load_config(target.name))
    with suppress(ConfigError):  # Layers that the family refuses may still run on vLLM.
        if family := families.find(text.model_type):
            return family.build(text, target.outline).embedding_scale
    return 1.0


def describe_layers(name: str, raw: dict[str, Any], target: ModelSpec) -> ModelSpec:
    """The spec of a draft head's decoder layers, with the target's vocabulary and context length.

    Heads are trained with `layer_types` and `partial_rotary_factor`, even if their family ignores those.
    """
    kind, kinds = raw.get("model_type"), raw.get("layer_types")
    if not (family := families.find(kind)):
        raise ConfigError(f"The head {name!r} has layers of model_type {kind}, which is not supported.")
    if "sliding_attention" in (kinds or ()) and not raw.get("sliding_window"):
        raise ConfigError(f"The head {name!r} has sliding layers, but states no sliding_window.")
    config = config_from(name, _with_text_rotary(raw))
    sizes = {"width": config.hidden_size, "layer_count": config.num_hidden_layers}
    spec = family.build(config, replace(target.outline, name=name, tied_head=False, **sizes))
    layers = []
    for index, (first, *rest) in enumerate(spec.layers):
        if isinstance(attention := first.kind, Attention):
            attention = replace(
                attention, rotary=parts.rotary(config, spec, attention.head_dim, partial=True)
            )
            if kinds:
                sliding = kinds[index] == "sliding_attention"
                attention = replace(attention, window=raw["sliding_window"] if sliding else 0)
        layers.append((replace(first, kind=attention), *rest))
    return replace(spec, layers=tuple(layers))


def _with_text_rotary(raw: dict[str, Any]) -> dict[str, Any]:
    """Simplifies RoPE settings that a head copied from its target: M-RoPE, or a set for each layer type."""
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = {
        key: value
        for key, value in rope.get("sliding_attention", rope).items()
        if "mrope" not in f"{key} {value}"
    }
    rest = {key: value for key, value in raw.items() if key not in ("auto_map", "rope_scaling")}
    return rest | {"rope_parameters": rope}


def check_same_model(name: str, served: ModelSpec) -> None:
    """Raises ConfigError unless `name` is a checkpoint whose config, if it has one, is the served model's."""
    if find_gguf(name):
        raise ConfigError(f"{name!r} is a GGUF file, and an update must be in safetensors.")
    if not (hub.locate(name, hub.DESCRIPTION) / "config.json").exists():
        return
    text = text_config(load_config(name))
    if not (family := families.find(text.model_type)):
        raise ConfigError(f"{name!r} has the model_type {text.model_type}, which is not the served model's.")
    sizes = {"width": text.hidden_size, "layer_count": text.num_hidden_layers}
    theirs = family.build(text, replace(served.outline, name=name, **sizes))
    for field, what in _ARCHITECTURE.items():
        if getattr(theirs, field) != getattr(served, field):
            raise ConfigError(f"The config of {name!r} differs from the served model's in {what}.")
