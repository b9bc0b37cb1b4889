"""Hashes weight files, whole or by samples from every tensor, and checksums stored tensors."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, Literal

from engine.errors import ConfigError

# The hub identifies a large file by its SHA-256, and a small file by its git blob hash.
DigestMethod = Literal["sha256", "git", "samples"]

_SAMPLE_BYTES = 4096
_BYTES_PER_SAMPLE = 32 << 20  # A large tensor gets a sample per this many bytes, and three more.
_WHOLE_TENSOR_BYTES = 32 << 10
_MOST_HEADER_BYTES = 100 << 20


def checksum(label: str, data: memoryview, running: int = 0) -> int:
    """The CRC-32 of a tensor's label and bytes, continued from `running`."""
    return zlib.crc32(data, zlib.crc32(label.encode(), running))


def digest_of(path: Path, method: DigestMethod) -> str:
    size = path.stat().st_size
    with path.open("rb", buffering=0) as file:
        if method == "sha256":
            return hashlib.file_digest(file, "sha256").hexdigest()
        if method == "git":
            return hashlib.file_digest(file, lambda: hashlib.sha1(b"blob %d\0" % size)).hexdigest()
        digest = hashlib.sha256()
        for start, count in _samples(_tensor_starts(file, size), size):
            file.seek(start)
            digest.update(file.read(count))
        return digest.hexdigest()


def _samples(starts: list[int], size: int) -> Iterator[tuple[int, int]]:
    """The offset and length of each sample. The header, before the first tensor, is read whole."""
    yield 0, min(starts[0], _MOST_HEADER_BYTES)
    for start, end in pairwise([*starts, size]):
        if end - start <= _WHOLE_TENSOR_BYTES:
            yield start, end - start
            continue
        gaps = 2 + (end - start) // _BYTES_PER_SAMPLE
        for index in range(gaps + 1):
            yield start + (end - start - _SAMPLE_BYTES) * index // gaps, _SAMPLE_BYTES


def _tensor_starts(file: BinaryIO, size: int) -> list[int]:
    """A file in another format than safetensors or GGUF, or a damaged one, counts as one tensor."""
    opening = file.read(8)
    length = int.from_bytes(opening, "little")
    try:
        if opening.startswith(b"GGUF"):
            from engine.loader.gguf.header import read_header  # The gguf package is slow to import.

            starts = {stored.start for stored in read_header("", file).tensors.values()}
        else:
            listed = json.loads(file.read(length)) if length <= min(size, _MOST_HEADER_BYTES) else {}
            listed.pop("__metadata__", None)
            starts = {8 + length + int(tensor["data_offsets"][0]) for tensor in listed.values()}
    except (ConfigError, ValueError, LookupError, TypeError, AttributeError):
        return [0]
    return sorted(start for start in starts if 0 <= start <= size) or [0]
