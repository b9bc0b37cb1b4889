"""Loads a model's tokenizer with transformers."""

from typing import Any

from transformers import AutoTokenizer

from engine.errors import ConfigError
from engine.model import hub
from engine.model.config import read_config


def load_tokenizer(name: str) -> Any:
    folder = hub.locate(name, hub.DESCRIPTION)
    read_config(name)  # the plainest sign that this is no model
    if not any((folder / file).exists() for file in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise ConfigError(f"Model {name!r} has no tokenizer files.")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"The tokenizer of {name!r} cannot be loaded: {error}") from None
