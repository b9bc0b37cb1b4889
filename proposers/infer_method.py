"""Infers the method of a `speculative_config` entry that omits it or uses one of vLLM's aliases."""

import re
from pathlib import Path
from typing import Any

from engine.errors import ConfigError
from proposers.mtp import TRAINED_FORMAT

_NGRAM = ("ngram", "[ngram]", "ngram_gpu")
# The order matters: DSpark's config has DFlash's keys too, and EAGLE-3's name contains EAGLE's.
_BY_ARCHITECTURE = {
    "dspark": "dspark",
    "dflash": "dflash",
    "eagle3": "eagle3",
    "medusa": "medusa",
    "mtp": "mtp|assistant",
    "eagle": "eagle(?!.*ForConditionalGeneration)",
}
_BY_KEY = {"dflash_config": "dflash", "draft_vocab_size": "eagle3", "medusa_num_heads": "medusa"}
_BY_NAME = {"dspark": "dspark", "dflash": "dflash", "eagle-?3": "eagle3", "eagle-": "eagle"}


def with_method(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    method, model = entry.get("method"), entry.get("model")
    if method in _NGRAM or (method is None and model in _NGRAM):
        method = "ngram"
    elif isinstance(method, str) and re.fullmatch("(?!gemma4).*_mtp", method):  # vLLM's older aliases
        method = "mtp"
    elif method is None and isinstance(model, str):
        config = _config_of(model)
        method = head_method(config) or _method_by_name(model, config) or "draft_model"
    return entry if method is None else entry | {"method": method}


def head_method(config: dict[str, Any]) -> str | None:
    """The method of the head that has this config, or None for a whole model."""
    if config.get("format") == TRAINED_FORMAT:
        return "mtp"
    if stated := config.get("speculators_model_type"):
        return str(stated)
    architectures = str(config.get("architectures"))
    named = [method for method, word in _BY_ARCHITECTURE.items() if re.search(word, architectures, re.I)]
    return next(iter([*named, *(method for key, method in _BY_KEY.items() if config.get(key))]), None)


def _config_of(model: str) -> dict[str, Any]:
    from engine.loader import hub
    from engine.loader.gguf.discovery import find_parts

    # This avoids `read_config`, so that a mistyped flag is reported without importing transformers.
    try:
        if find_parts(model):
            return {"num_hidden_layers": None}  # A GGUF file is always a whole model, whatever its name.
        return hub.read_json(model, hub.locate(model, ["config.json"]) / "config.json")
    except (ConfigError, OSError, ValueError, TypeError):
        return {}  # `describe` reports the error later.


def _method_by_name(model: str, config: dict[str, Any]) -> str | None:
    by_name = (method for word, method in _BY_NAME.items() if re.search(word, Path(model).name, re.I))
    # The original EAGLE heads have the config of a one-layer Llama, so only their names identify them.
    return next(by_name, None) if config.get("num_hidden_layers", 1) == 1 else None
