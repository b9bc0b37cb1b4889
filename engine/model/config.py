"""Reads a model's config, and what any backend needs to know from it."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from engine.errors import ConfigError
from engine.model import hub
from engine.model.spec import ModelSpec


def outline(
    name: str, tokenizer: Any, max_model_len: int | None, trust_remote_code: bool = False
) -> ModelSpec:
    """Any model, for another engine to run: its sizes and vocabulary, but not how its layers work."""
    return outline_of(name, load_config(name, trust_remote_code).get_text_config(), tokenizer, max_model_len)


def read_config(name: str) -> dict[str, Any]:
    return _read_json(name, hub.locate(name, hub.DESCRIPTION) / "config.json")


def load_config(name: str, trust_remote_code: bool = False) -> Any:
    folder = hub.locate(name, hub.DESCRIPTION + ["*.py"] * trust_remote_code)
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise ConfigError(f"The config of {name!r} cannot be loaded: {error}") from None


def sampling_defaults(name: str) -> dict[str, float]:
    stated = _generation_config(name, hub.locate(name, hub.DESCRIPTION))
    keys = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    return {key: stated[key] for key in keys if stated.get(key) is not None}


def check_length(name: str, config: Any, max_model_len: int | None) -> None:
    if max_model_len and max_model_len > config.max_position_embeddings:
        raise ConfigError(
            f"max_model_len is {max_model_len}, but {name!r} has only "
            f"{config.max_position_embeddings} positions."
        )


def outline_of(name: str, config: Any, tokenizer: Any, max_model_len: int | None) -> ModelSpec:
    if not (max_model_len := max_model_len or getattr(config, "max_position_embeddings", None)):
        raise ConfigError(f"The config of {name!r} states no context length. Set max_model_len.")
    return ModelSpec(
        name=name,
        dtype=str(config.dtype or "float32").removeprefix("torch."),
        vocab_size=min(config.vocab_size, max(tokenizer.get_vocab().values()) + 1),
        max_model_len=max_model_len,
        tied_head=bool(getattr(config, "tie_word_embeddings", False)),
        eos_token_ids=_eos_token_ids(name, hub.locate(name, hub.DESCRIPTION), config, tokenizer),
        width=config.hidden_size,
        layer_count=config.num_hidden_layers,
    )


def _generation_config(name: str, folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return _read_json(name, path) if path.exists() else {}


def _read_json(name: str, path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise ConfigError(f"Model {name!r} has no {path.name}.") from None
    except (ValueError, TypeError) as error:
        raise ConfigError(f"The {path.name} of {name!r} is not a JSON object: {error}") from None


def _eos_token_ids(name: str, folder: Path, config: Any, tokenizer: Any) -> frozenset[int]:
    stated = _generation_config(name, folder).get("eos_token_id")
    stated = getattr(config, "eos_token_id", None) if stated is None else stated
    ids = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)
