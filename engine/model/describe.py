"""Describes a model for the native runner, or says why that cannot run it."""

from dataclasses import replace
from typing import Any

from transformers import AutoConfig

from engine.errors import ConfigError
from engine.model import families
from engine.model.config import check_length, is_quantised, load_config, outline_of, read_config, text_config
from engine.model.spec import ModelSpec


def describe(name: str, tokenizer: Any, max_model_len: int | None = None) -> ModelSpec:
    """A model that the native runner can run. Of a multimodal one, that is its text model."""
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
    if is_quantised(raw):
        raise ConfigError(f"Model {name!r} is quantised, which the native backend does not support.")
    check_length(name, config, max_model_len)
    return family.build(text, outline_of(name, config, tokenizer, max_model_len))


def describe_layers(name: str, raw: dict[str, Any], target: ModelSpec) -> ModelSpec:
    """The layers of a head, whose config is a decoder's. It has the target's vocabulary and context."""
    kind = raw.get("model_type")
    if not (family := families.find(kind)):
        raise ConfigError(f"The head {name!r} has layers of model_type {kind}, which is not supported.")
    try:
        config = AutoConfig.for_model(**{key: value for key, value in raw.items() if key != "auto_map"})
    except Exception as error:
        raise ConfigError(f"The config of {name!r} cannot be loaded: {error}") from None
    sizes = {"width": config.hidden_size, "layer_count": config.num_hidden_layers}
    return family.build(config, replace(target.outline, name=name, tied_head=False, **sizes))
