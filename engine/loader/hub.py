"""Finds and downloads a model's files, from a folder or the Hugging Face hub (`name[@revision]`)."""

import codecs
import functools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast
from urllib.parse import quote

import huggingface_hub as hf  # It imports its slow parts on first use, which most processes never reach.
from huggingface_hub import constants

from engine.errors import ConfigError
from engine.loader.download_progress import logged_bars

DESCRIPTION = [
    *("config.json", "params.json", "generation_config.json", "hf_quant_config.json"),
    *("*token*", "tekken.json", "vocab.*", "merges.txt", "chat_template.*"),
]
CODE = ["*.py"]
INDEX = "model.safetensors.index.json"
WEIGHTS = ["model*.safetensors", INDEX]
_ANY_WEIGHTS = [INDEX, "*.safetensors", "pytorch_model*.bin"]
_FILES_AT_ONCE = 8
_CACHE: ContextVar[str | None] = ContextVar("cache", default=None)


class HubFile(NamedTuple):
    """A file as the hub lists it."""

    size: int
    digest: str  # its SHA-256, or git's hash of a small file


def at_revision(name: str, revision: str | None) -> str:
    if revision in (None, "main"):
        return name
    repository, colon, quant = name.partition(":")
    if name.startswith(("/", ".", "~")) or Path(repository).exists():
        raise ConfigError(f"A revision is for a name on the hub, and {name!r} is a path.")
    return f"{repository}@{revision}{colon}{quant}"


def split_revision(name: str) -> tuple[str, str | None]:
    repository, _, revision = name.partition("@")
    return (
        (repository, revision) if revision and not Path(os.path.expanduser(name)).exists() else (name, None)
    )


def at_commit(repository: str, commit: str | None) -> str:
    return f"{split_revision(repository)[0]}@{commit}" if commit else repository


@contextmanager
def download_to(folder: str | None) -> Iterator[None]:
    """Sets the download folder in a running process. A new process is given `cache_environment` instead."""
    token = _CACHE.set(cache_environment(folder).get("HF_HUB_CACHE"))
    try:
        yield
    finally:
        _CACHE.reset(token)


def cache_environment(folder: str | None) -> dict[str, str]:
    """The hub client reads this variable on import, so it also applies to transformers and vLLM."""
    return {"HF_HUB_CACHE": os.path.abspath(os.path.expanduser(folder))} if folder else {}


def locate(name: str, patterns: list[str]) -> Path:
    """The folder that holds the model's files that match `patterns`, which are downloaded if need be."""
    folder = Path(os.path.expanduser(name))
    if folder.is_dir():
        return folder
    if name.startswith(("/", ".", "~")):
        raise ConfigError(f"Model {name!r} was not found: there is no such folder.")
    try:
        return _download(name, tuple(patterns), _cache())
    except Exception as error:  # The hub client raises its own errors, httpx's and the OS's.
        failure = f"Model {name!r} was not found: it is no folder, and the hub did not supply it"
        raise explained(error, name, failure) from None


def explained(error: BaseException, name: str, failure: str) -> ConfigError:
    """An error that says `failure` and its cause, or how to get access to a gated or private repository."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    repository, causes = split_revision(name)[0], [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    if any(isinstance(each, GatedRepoError) for each in causes):
        return ConfigError(
            f"Model {repository!r} is gated. Accept its terms at {constants.ENDPOINT}/{repository}, "
            "and set HF_TOKEN to a token of that account on every node."
        )
    unknown = any(isinstance(each, RepositoryNotFoundError) for each in causes)
    line = str(error).strip().partition("\n")[0]
    return ConfigError(f"{failure} ({line})" + ". If it is private, set HF_TOKEN." * unknown)


def read_json(name: str, path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise ConfigError(f"Model {name!r} has no {path.name}.") from None
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"The {path.name} of {name!r} is not a JSON object: {error}") from None


def weight_files(name: str) -> list[str] | None:
    """The names of the model's weight files, in any format but GGUF. None if the hub cannot be reached."""
    folder = Path(os.path.expanduser(name))
    files = [file.name for file in folder.iterdir()] if folder.is_dir() else listing(name)
    return None if files is None else among_weights(files)


def file_sizes(name: str) -> dict[str, int]:
    """The size of each file in a folder or repository. Offline, only cached files are listed."""
    folder: Path | None = Path(os.path.expanduser(name))
    if not (folder and folder.is_dir()):
        if listed := listing(name):
            return {file: own.size for file, own in listed.items()}
        folder = cached(name, ".")
    paths = {file: folder / file for file in files_in(folder)} if folder else {}
    return {file: path.stat().st_size for file, path in paths.items() if path.is_file()}


def among_weights(files: Iterable[str]) -> list[str]:
    return sorted(file for file in files if any(fnmatch(file, pattern) for pattern in _ANY_WEIGHTS))


@functools.cache
def listing(name: str) -> dict[str, HubFile] | None:
    """A repository's files, or None if the hub cannot be reached."""
    try:
        repository, revision = split_revision(name)
        return {
            each.path: HubFile(each.size, each.lfs.sha256 if each.lfs else each.blob_id)
            for each in hf.HfApi().list_repo_tree(repository, recursive=True, revision=revision)
            if isinstance(each, hf.RepoFile)
        }
    except Exception:  # Offline, the cached files still serve.
        return None


def head_commit(name: str) -> str | None:
    """The commit that the name points to on the hub now, or None if the hub cannot be reached."""
    try:
        repository, revision = split_revision(name)
        return hf.HfApi().model_info(repository, revision=revision).sha
    except Exception:
        return None


def files_in(folder: Path) -> list[str]:
    """Includes GGUF files one level down, where repositories keep the parts of a split model."""
    found = (*folder.glob("*"), *folder.glob("*/*.[gG][gG][uU][fF]"))
    return [str(file.relative_to(folder)) for file in found]


def cached(repository: str, file: str) -> Path | None:
    """The path of a file in the hub cache, if it is there. `file` may be "." for the snapshot's folder."""
    repository, revision = split_revision(repository)
    root = Path(_cache(), f"models--{repository.replace('/', '--')}")
    try:
        commit = (root / "refs" / (revision or "main")).read_text().strip()
    except (OSError, UnicodeError):
        commit = revision or "main"  # a commit has a snapshot, but no ref
    path = root / "snapshots" / commit / file
    return path if path.exists() else None


def fetch(repository: str, file: str) -> Path:
    """Downloads a file, unless it is cached: the cached copy is the one whose header was read."""
    try:
        return cached(repository, file) or _download_file(repository, file, _cache())
    except Exception as error:
        raise explained(error, repository, f"The hub did not supply {file} of {repository!r}") from None


def fetch_at(repository: str, commit: str | None, files: Sequence[str]) -> list[Path]:
    """Downloads the files at `commit`, or failing that from the branch. The caller must verify them."""
    pinned = at_commit(repository, commit)
    here = [path for file in files if (path := cached(pinned, file))]
    if len(here) == len(files):
        return here
    try:
        # Only a download by the branch's name lets a later start find the files without the hub.
        if head_commit(repository) != commit:
            with suppress(Exception):  # A mirror may lack the commit, and a history may be rewritten.
                return _download_files(pinned, files, _cache())
        return _download_files(repository, files, _cache())
    except Exception as error:
        raise explained(error, repository, f"The hub did not supply the weights of {repository!r}") from None


def stream(repository: str, file: str) -> BinaryIO:
    name, revision = split_revision(repository)
    place = f"{name}@{quote(revision, safe='')}" if revision else name
    return cast(BinaryIO, hf.HfFileSystem().open(f"{place}/{file}", "rb"))


def _cache() -> str:
    return _CACHE.get() or constants.HF_HUB_CACHE


@functools.cache  # Each call is a round trip to the hub, even for cached files.
def _download(name: str, patterns: tuple[str, ...], cache: str) -> Path:
    """Files are requested by branch, since a mirror may name a commit that it cannot list."""
    repository, revision = split_revision(name)
    wanted = [file for file in listing(name) or () if any(fnmatch(file, pattern) for pattern in patterns)]
    _download_files(name, wanted, cache)
    return Path(
        hf.snapshot_download(
            repository,
            revision=revision,
            cache_dir=cache,
            allow_patterns=list(patterns),
            local_files_only=bool(wanted),
        )
    )


def _download_files(name: str, files: Sequence[str], cache: str) -> list[Path]:
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        return list(pool.map(lambda file: _download_file(name, file, cache), files))


def _download_file(name: str, file: str, cache: str) -> Path:
    repository, revision = split_revision(name)
    bars = logged_bars(f"{file} of {name}")
    return Path(hf.hf_hub_download(repository, file, revision=revision, cache_dir=cache, tqdm_class=bars))


@contextmanager
def without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """Yields the folder, or a temporary mirror without byte order marks, which transformers cannot read."""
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
