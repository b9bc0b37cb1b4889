"""Finds a model's files, in a folder or on the hub."""

import codecs
import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import list_repo_files, snapshot_download

from engine.errors import ConfigError

DESCRIPTION = [
    *("config.json", "params.json", "generation_config.json", "hf_quant_config.json"),
    *("*token*", "tekken.json", "vocab.*", "merges.txt", "chat_template.*"),
]
CODE = ["*.py"]
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
_ANY_WEIGHTS = ["model.safetensors.index.json", "*.safetensors", "pytorch_model*.bin"]


def locate(name: str, patterns: list[str]) -> Path:
    """The folder that holds those files of the model, downloaded if need be."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if name.startswith(("/", ".", "~")):
        raise ConfigError(f"Model {name!r} was not found: there is no such folder.")
    try:
        return _download(name, tuple(patterns))
    except Exception as error:  # the hub client raises its own, httpx's and the system's
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"Model {name!r} was not found: it is no folder, and the hub did not supply it ({cause})"
        ) from None


def weight_files(name: str) -> list[str] | None:
    """The names of the model's weights, in any format. None if the hub cannot be asked."""
    folder = Path(name).expanduser()
    files = [file.name for file in folder.iterdir()] if folder.is_dir() else _listing(name)
    if files is None:
        return None
    return sorted(file for file in files if any(fnmatch(file, pattern) for pattern in _ANY_WEIGHTS))


@functools.cache
def _listing(name: str) -> list[str] | None:
    try:
        return list_repo_files(name)
    except Exception:  # as when offline, where the files that are here still serve
        return None


@functools.cache  # each call is a round trip to the hub, even for files that are here
def _download(name: str, patterns: tuple[str, ...]) -> Path:
    return Path(snapshot_download(name, allow_patterns=list(patterns)))


@contextmanager
def without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """The folder, or a mirror of it if an editor has left marks, which transformers cannot read."""
    marked = {file for kind in ("json", "jinja") for file in folder.glob(f"*.{kind}") if _is_marked(file)}
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as mirror:
        for file in folder.iterdir():
            if file in marked:
                Path(mirror, file.name).write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                Path(mirror, file.name).symlink_to(file.absolute())
        yield Path(mirror)


def _is_marked(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
