"""Caches quantised matrices on disk, so that later starts need not quantise a checkpoint again.

Each matrix is one file of blocks and a checksum, written atomically. Processes that start together
therefore need no lock, and an interrupted start can be resumed.
"""

import hashlib
import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

import torch

from engine.host.folders import user_cache
from engine.loader import hub
from engine.loader.digests import checksum
from engine.loader.gguf.discovery import find_parts
from engine.logs import logger
from engine.quant.matrix import BlockType, QuantMatrix

_VERSION = 1  # Raise this if the files' layout or the quantisation algorithm changes.
_SAMPLES, _SAMPLE_BYTES = 64, 1024
_CHECKSUM_BYTES = 4


class QuantisedDiskCache:
    """The cache folder of one checkpoint and quantisation. `source` is the name to read the model by."""

    def __init__(self, name: str, quantization: str, source: str) -> None:
        self._files = _files(source)
        self._versions = _versions(self._files)
        path = Path(name).expanduser()
        origin = str(path.resolve()) if path.exists() else name
        label = re.sub(r"[^\w.-]", "-", Path(origin).name)[:100]
        model = f"{label}-{quantization}-{_short_hash(origin)}"
        contents = _short_hash(list(map(_fingerprint, self._files)))
        self.folder = user_cache() / f"quantised-v{_VERSION}" / model / contents
        self._writable = True
        with suppress(OSError):  # Folders for earlier versions of the checkpoint are removed.
            for stale in set(self.folder.parent.iterdir()) - {self.folder}:
                shutil.rmtree(stale, ignore_errors=True)

    def read(self, key: str, type: BlockType, outputs: int | None, inputs: int) -> QuantMatrix | None:
        """Returns None if the matrix is missing or damaged."""
        path, row_bytes = self._path(key, type, inputs), inputs // type.size * type.nbytes
        try:
            with path.open("rb") as file:
                rows = max(0, path.stat().st_size - _CHECKSUM_BYTES) // row_bytes
                data = torch.empty(rows, row_bytes, dtype=torch.uint8)
                intact = rows and file.readinto(data.numpy().data) and file.read() == _trailer(path, data)
        except OSError:
            return None
        if not intact:
            logger.warning("%s is damaged, and is made again.", path)
        return QuantMatrix.of(type, data) if intact and outputs in (None, rows) else None

    def write(self, key: str, matrix: QuantMatrix) -> None:
        # If the checkpoint has changed meanwhile, the matrix must not be cached under the old fingerprint.
        if not self._writable or _versions(self._files) != self._versions:
            return
        path, scratch = self._path(key, matrix.type, matrix.inputs), self.folder / f"{uuid.uuid4().hex}.part"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with scratch.open("wb") as file:
                file.write(matrix.data.numpy().data)
                file.write(_trailer(path, matrix.data))
            scratch.replace(path)
        except OSError as error:
            self._writable = False
            logger.warning(
                "The quantised weights cannot be kept in %s (%s). They are served from memory, and each "
                "start makes the missing ones again. XDG_CACHE_HOME chooses another folder.",
                *(path, error.strerror or error),
            )
            with suppress(OSError):
                scratch.unlink()

    def _path(self, key: str, type: BlockType, inputs: int) -> Path:
        return self.folder / f"{key}.{inputs}.{type.name}"


def _trailer(path: Path, data: torch.Tensor) -> bytes:
    return checksum(path.name, data.numpy().data).to_bytes(_CHECKSUM_BYTES, "little")


def _files(name: str) -> list[Path]:
    if parts := find_parts(name):
        return [part.fetch() for part in parts]
    return sorted(file for file in hub.locate(name, hub.WEIGHTS).glob("*.safetensors*") if file.is_file())


def _versions(files: list[Path]) -> list[tuple[int, int, int]] | None:
    try:
        return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in map(Path.stat, files)]
    except OSError:
        return None


def _fingerprint(path: Path) -> tuple[object, ...]:
    """Includes samples of the contents, since images and archives may give every file the same mtime."""
    status, samples = path.stat(), hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for index in range(_SAMPLES):
            file.seek(status.st_size * index // _SAMPLES)
            samples.update(file.read(_SAMPLE_BYTES))
    return path.resolve().name, status.st_size, status.st_mtime_ns, samples.hexdigest()


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
