"""Fingerprints the weight files at startup, so that every rank, even a restarted one, loads the same."""

import os
import re
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from engine.errors import ConfigError
from engine.loader import hub
from engine.loader.digests import DigestMethod, digest_of
from engine.loader.gguf.discovery import ModelFile, find_parts
from engine.model.spec import FileIdentity, ModelSpec, WeightIdentity

_HASHED_WHOLE_BYTES = 1 << 30  # A larger checkpoint is only sampled, unless the hub has hashed it.
_ALWAYS_READ_BYTES = 16 << 20  # A smaller file can be rewritten within one tick of the file system's clock.
_CONFIGS = ("config.json", "params.json", "hf_quant_config.json")

_Stamps = dict[Path, tuple[int, ...]]


def identify_weights(name: str, backend: str = "native") -> WeightIdentity:
    """Fingerprints a model without downloading weights. A file that is not cached gets the hub's hash."""
    parts = _parts(name, backend)
    repository = parts[0].repository if parts else None
    commit = _commit(repository, parts[0].file) if repository else None
    paths = [hub.cached(hub.at_commit(repository, commit), p.file) if repository else p.here() for p in parts]
    try:
        small = sum(path.stat().st_size for path in paths if path) <= _HASHED_WHOLE_BYTES
        with ThreadPoolExecutor() as pool:
            files = tuple(pool.map(_identify, parts, paths, ["sha256" if small else "samples"] * len(parts)))
    except OSError as error:
        raise ConfigError(f"The weights of {name!r} cannot be read: {error}") from None
    return WeightIdentity(files, backend, repository, commit, socket.gethostname())


@contextmanager
def verified_weights(spec: ModelSpec) -> Iterator[str]:
    """Yields the name to load the model by, and checks its files against `spec.weights` before and after."""
    if not (identity := spec.weights):
        yield spec.name
        return
    source = _download(identity) if identity.repository else spec.name
    before = _check(spec.name, source, identity, {})
    try:
        yield source
    except Exception:
        _check(spec.name, source, identity, before)  # A changed file explains the failure better.
        raise
    _check(spec.name, source, identity, before)


def _parts(name: str, backend: str) -> list[ModelFile]:
    """The files that a backend reads. vLLM chooses among the formats itself, and reads the config again."""
    if parts := find_parts(name):
        return parts
    folder, present = Path(name).expanduser(), hub.file_sizes(name)
    if backend == "vllm":
        files = [*hub.among_weights(present), *(file for file in _CONFIGS if file in present)]
        files = [file for file in files if "/" not in file]
    elif hub.INDEX in present:
        shards = hub.read_json(name, hub.locate(name, [hub.INDEX]) / hub.INDEX).get("weight_map")
        files = [hub.INDEX, *sorted({*map(str, shards.values())} if isinstance(shards, dict) else ())]
    else:
        files = sorted(file for file in present if any(fnmatch(file, own) for own in hub.WEIGHTS))
    return [ModelFile(str(folder / file)) if folder.is_dir() else ModelFile(file, name) for file in files]


def _commit(repository: str, file: str) -> str | None:
    """The commit whose files the `ModelSpec` was built from, which is the cached commit if there is one."""
    if not file.lower().endswith(".gguf"):
        return hub.locate(repository, hub.DESCRIPTION).name
    snapshot = hub.cached(repository, file) and hub.cached(repository, ".")
    return snapshot.name if snapshot else hub.head_commit(repository)


def _identify(part: ModelFile, path: Path | None, method: DigestMethod) -> FileIdentity:
    if path is None:
        if not (listed := (hub.listing(str(part.repository)) or {}).get(part.file)):
            raise ConfigError(f"The file {part} is not in the cache, and the hub does not list it.")
        return FileIdentity(part.file, listed.size, _hub_method(listed.digest), listed.digest)
    name, status = part.file if part.repository else path.name, path.stat()
    if digest := _downloaded_as(path):
        return FileIdentity(name, status.st_size, _hub_method(digest), digest, _stamp(status))
    return FileIdentity(name, status.st_size, method, digest_of(path, method), _stamp(status))


def _hub_method(digest: str) -> DigestMethod:
    return "sha256" if len(digest) == 64 else "git"


def _downloaded_as(path: Path) -> str | None:
    """The hub's hash of a file in its cache, if nothing has written to the file since it was downloaded.

    The hub's client names the file by that hash, and links to it once it is complete.
    """
    if not path.is_symlink() or path.stat().st_mtime_ns > path.lstat().st_mtime_ns:
        return None
    blob = re.search(r"blobs/([0-9a-f]{40}|[0-9a-f]{64})$", path.readlink().as_posix())
    return blob[1] if blob else None


def _download(identity: WeightIdentity) -> str:
    """Returns the name to load the files by on this node. vLLM is given the commit, and downloads itself."""
    assert identity.repository
    if identity.backend == "vllm":
        return hub.at_commit(identity.repository, identity.commit)
    files = [file.name for file in identity.files]
    first = hub.fetch_at(identity.repository, identity.commit, files)[0]
    return str(first if first.suffix.lower() == ".gguf" else first.parent)


def _check(name: str, source: str, identity: WeightIdentity, before: _Stamps) -> _Stamps:
    """Raises if a file has changed, and returns each file's stamp. `before` has the stamps before loading."""
    expected = {Path(file.name).name: file for file in identity.files}
    if identity.repository and identity.backend == "vllm":
        paths = [path for file in identity.files if (path := hub.cached(source, file.name))]
    else:
        paths = _paths(name, source, identity.backend, list(expected))

    def check(path: Path) -> tuple[int, ...]:
        if path.name not in expected:
            raise _changed(name, path, "was not there when the server started")
        try:
            status = path.stat()
            if path in before:
                if before[path][:3] == _stamp(status)[:3]:  # A change of owner or mode does no harm.
                    return before[path]
                raise _changed(name, path, "was written to while it was being loaded")
            if _rewritten(status, expected[path.name], identity.host):
                raise _changed(name, path, "has been written to since the server started")
            if _matches(path, status, expected[path.name]):
                return _stamp(status)
        except OSError as error:
            raise _changed(name, path, f"cannot be read any more ({error.strerror})") from None
        raise _changed(name, path, "has changed since the server started")

    with ThreadPoolExecutor() as pool:
        return dict(zip(paths, pool.map(check, paths), strict=True))


def _paths(name: str, source: str, backend: str, expected: Sequence[str]) -> list[Path]:
    """The files that loading would read now. Raises if a file that was there at startup is missing."""
    paths: list[Path] = []
    with suppress(ConfigError):  # The model is gone or damaged, which the next lines report.
        paths = [Path(part.file) for part in _parts(source, backend)]
    found = {path.name for path in paths}
    if found <= {*expected} and (missing := [file for file in expected if file not in found]):
        raise _changed(name, missing[0], "is missing, or is no longer among the model's files")
    return paths


def _rewritten(status: os.stat_result, file: FileIdentity, host: str) -> bool:
    """Samples can miss an edit of a few rows, so a sampled file must also keep its time of modification.

    The check is skipped for another node's copy of the file, which has a different time.
    """
    if file.method != "samples":
        return False
    inode, _, modified, _ = file.stamp
    return status.st_mtime_ns != modified and (status.st_ino == inode or socket.gethostname() == host)


def _matches(path: Path, status: os.stat_result, file: FileIdentity) -> bool:
    if status.st_size != file.size:
        return False
    if file.size > _ALWAYS_READ_BYTES:
        if _stamp(status) == file.stamp:
            return True
        # The same inode with another stamp has been touched, perhaps by a copy that kept its old time.
        if (not file.stamp or status.st_ino != file.stamp[0]) and _downloaded_as(path) == file.digest:
            return True
    return digest_of(path, file.method) == file.digest


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """Every write changes the stamp, since a program cannot set a file's ctime."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _changed(name: str, file: Path | str, what: str) -> ConfigError:
    return ConfigError(
        f"The weights of {name!r} are not those that the server started with: {file} {what}. "
        "Put the original files back with their times of modification, "
        "or restart the server to serve the new ones."
    )
