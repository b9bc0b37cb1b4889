"""Finds a model's files, in a folder or on the hub."""

from pathlib import Path

from huggingface_hub import snapshot_download

from engine.errors import ConfigError

DESCRIPTION = ["config.json", "generation_config.json", "*token*", "vocab.*", "merges.txt", "chat_template.*"]
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]


def locate(name: str, patterns: list[str]) -> Path:
    """The folder that holds those files of the model, downloaded if need be."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if name.startswith(("/", ".", "~")):
        raise ConfigError(f"Model {name!r} was not found: there is no such folder.")
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub client raises its own, httpx's and the system's
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"Model {name!r} was not found: it is no folder, and the hub did not supply it ({cause})"
        ) from None
