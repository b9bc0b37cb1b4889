"""What a model's files say about generating: its sampling defaults, and the tokens to stop at or suppress."""

from pathlib import Path
from typing import Any

from engine.errors import ConfigError
from engine.loader import hub
from engine.loader.gguf import settings
from engine.loader.gguf.model import find_gguf

FILE = "generation_config.json"


def generation_config(name: str) -> dict[str, Any]:
    """The unvalidated generation_config.json, or a GGUF file's settings under the same names."""
    if gguf := find_gguf(name):
        return settings.generation(gguf)
    path = hub.locate(name, hub.DESCRIPTION) / FILE
    return hub.read_json(name, path) if path.exists() else {}


def generation_config_in(folder: str) -> dict[str, Any]:
    if not (path := Path(folder, FILE).expanduser()).is_file():
        raise ConfigError(
            f"generation_config is {folder!r}, which is not auto, none, vllm, or a folder with a {FILE}."
        )
    return hub.read_json(folder, path)


def origin(name: str) -> str:
    """Names the source of `generation_config`, for error messages."""
    return f"The {'metadata' if find_gguf(name) else FILE} of {name!r}"


def suppress_token_ids(name: str, vocab_size: int) -> frozenset[int]:
    stated = _token_ids(generation_config(name).get("suppress_tokens"), origin(name), "suppress_tokens")
    suppressed = frozenset(token for token in stated if token < vocab_size)
    if len(suppressed) == vocab_size:
        raise ConfigError(f"{origin(name)} has every token among its suppress_tokens.")
    return suppressed


def eos_token_ids(name: str, configs: list[dict[str, Any]], tokenizer: Any) -> frozenset[int]:
    """Only ids that the files state count: a config class's default may be an ordinary token here."""
    if gguf := find_gguf(name):
        return settings.stop_tokens(gguf, tokenizer.get_added_vocab())
    key, generation = "eos_token_id", generation_config(name)
    if generation.get(key) is not None:
        stated = _token_ids(generation[key], origin(name), key)
    else:
        place = f"The config of {name!r}"
        stated = [token for config in configs for token in _token_ids(config.get(key), place, key)]
    return frozenset(token for token in (*stated, tokenizer.eos_token_id) if token is not None)


def _token_ids(stated: Any, place: str, key: str) -> list[int]:
    """Reads one id or a list. Impossible ids are dropped, since some files write -1 for no token."""
    values = [value for value in (stated if isinstance(stated, list) else [stated]) if value is not None]
    for value in values:
        if type(value) not in (int, float) or value % 1:
            raise ConfigError(f"{place} has {value!r:.80} in {key}, which is not a token id.")
    return [int(value) for value in values if 0 <= value < 1 << 31]
