"""Finds a model's files, in a folder or on the hub."""

import codecs
import functools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import BinaryIO, cast

from huggingface_hub import HfFileSystem, constants, hf_hub_download, list_repo_files, snapshot_download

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
    """The names of the model's weights, in any format but GGUF. None if the hub cannot be asked."""
    folder = Path(name).expanduser()
    files = [file.name for file in folder.iterdir()] if folder.is_dir() else listing(name)
    return None if files is None else among_weights(files)


def among_weights(files: Iterable[str]) -> list[str]:
    return sorted(file for file in files if any(fnmatch(file, pattern) for pattern in _ANY_WEIGHTS))


@functools.cache
def listing(name: str) -> list[str] | None:
    """A repository's files, if the hub can be asked."""
    try:
        return list_repo_files(name)
    except Exception:  # as when offline, where the files that are here still serve
        return None


def files_in(folder: Path) -> list[str]:
    """Also those one level down, where repositories keep the parts of a split file."""
    found = (*folder.glob("*"), *folder.glob("*/*.[gG][gG][uU][fF]"))
    return [str(file.relative_to(folder)) for file in found]


def cached_files(repository: str) -> list[str] | None:
    return files_in(folder) if (folder := cached(repository, ".")) else None


def cached(repository: str, file: str) -> Path | None:
    """The hub client can look for a file in its cache, but cannot list one repository's."""
    root = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    try:
        path = root / "snapshots" / (root / "refs" / "main").read_text().strip() / file
    except OSError:
        return None
    return path if path.exists() else None


def fetch(repository: str, file: str) -> Path:
    """The cached copy comes first, since that is the one whose header was read."""
    try:
        return cached(repository, file) or Path(hf_hub_download(repository, file))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"The hub did not supply {file} of {repository!r} ({cause})") from None


def stream(repository: str, file: str) -> BinaryIO:
    return cast(BinaryIO, HfFileSystem().open(f"{repository}/{file}", "rb"))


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
