"""Reads the metadata and the list of tensors at the start of one GGUF file.

`gguf.GGUFReader` makes two arrays for every token and merge, which takes many seconds, and needs the whole
file on disk. So this reads a stream, and takes only the format's constants from that package.
"""

import functools
import math
import os
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from engine.errors import ConfigError

_VERSIONS = (2, 3)
_VOCABULARY = "tokenizer.ggml."
SUPPRESS_TOKENS = f"{_VOCABULARY}suppress_tokens"
_CHUNK = 1 << 20
_LENGTH = struct.Struct("<Q")
_NUMBERS = {kind: np.dtype(own).newbyteorder("<") for kind, own in gguf.GGUFReader.gguf_scalar_to_np.items()}


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """The type, shape and position of one tensor in a GGUF file."""

    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order
    start: int  # in the file

    @property
    def row_bytes(self) -> int:
        size, nbytes = gguf.GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // size * nbytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def cut(self, start: int, stop: int) -> "TensorInfo":
        """A slice along the first axis of a tensor that has two or more axes."""
        step = math.prod(self.shape[1:-1]) * self.row_bytes
        return TensorInfo(self.type, (stop - start, *self.shape[1:]), self.start + start * step)


@dataclass(frozen=True, slots=True)
class GgufHeader:
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(name: str, file: BinaryIO, vocabulary: bool = False) -> GgufHeader:
    """The tokenizer's long lists are left out unless `vocabulary` asks for them."""
    stream = _Stream(name, file)
    stream.check_format()
    tensor_count, key_count = stream.unpack("<QQ")
    metadata = {}
    for _ in range(key_count):
        key, (kind,) = stream.string(), stream.unpack("<I")
        wanted = vocabulary or key == SUPPRESS_TOKENS or not key.startswith(_VOCABULARY)
        if (value := stream.value(kind, wanted)) is not None:
            metadata[key] = value
    listed = [stream.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise stream.refusal(f"is damaged: its alignment is {alignment!r}")
    data = -(-stream.position // alignment) * alignment
    tensors = {key: TensorInfo(kind, shape, data + offset) for key, kind, shape, offset in listed}
    if (needed := max((each.start + each.nbytes for each in tensors.values()), default=0)) > stream.size:
        raise stream.refusal(
            f"is cut short: it has {stream.size:,} bytes, and its tensors need {needed:,}. Download it again"
        )
    return GgufHeader(metadata, tensors)


@functools.cache
def _readable(number: int) -> GGMLQuantizationType | None:
    try:
        kind = GGMLQuantizationType(number)
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except (ValueError, NotImplementedError):
        return None
    return kind


class _Stream:
    def __init__(self, name: str, file: BinaryIO) -> None:
        self._name, self._file = name, file
        self.size = file.seek(0, os.SEEK_END)
        self._fetched = file.seek(0)
        self._buffer, self._at = b"", 0

    @property
    def position(self) -> int:
        return self._fetched - len(self._buffer) + self._at

    def refusal(self, cause: str) -> ConfigError:
        return ConfigError(f"The file {self._name} {cause}.")

    def check_format(self) -> None:
        if not b"GGUF".startswith(magic := self._take(min(4, self.size))):
            begins = magic + self._take(min(20, self.size - len(magic)))
            if begins.startswith(b"version https://git-lfs"):
                raise self.refusal("is a Git LFS pointer, not a GGUF file. Run `git lfs pull`")
            raise self.refusal(f"is not a GGUF file: it begins with {begins!r}")
        stated = self._take(4)
        if int.from_bytes(stated, "big") in _VERSIONS:
            raise self.refusal("is big-endian, and only little-endian GGUF files are read")
        if (version := int.from_bytes(stated, "little")) not in _VERSIONS:
            raise self.refusal(f"has the unknown GGUF version {version}. Versions 2 and 3 are read")

    def unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def string(self) -> str:
        return self._take(*self.unpack("<Q")).decode(errors="replace")

    def value(self, kind: int, lists: bool) -> Any:
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            number = self._numbers(kind, 1)[0]
            # The shortest decimal that gives this float32 is what the original config stated.
            return float(str(number)) if kind == GGUFValueType.FLOAT32 else number.item()
        kind, count = self.unpack("<IQ")
        if kind == GGUFValueType.STRING:
            strings = self._strings(count)
            if lists:
                return [each.decode(errors="replace") for each in strings]
            deque(strings, maxlen=0)
            return None
        numbers = self._numbers(kind, count)
        return numbers.tolist() if lists else None

    def tensor(self) -> tuple[str, GGMLQuantizationType, tuple[int, ...], int]:
        key, (axes,) = self.string(), self.unpack("<I")
        if not 1 <= axes <= 4:
            raise self.refusal(f"is damaged: a tensor has {axes} axes")
        *sizes, number, offset = self.unpack(f"<{axes}QIQ")
        if (kind := _readable(number)) is None:
            raise self.refusal(f"holds {key} in the unknown tensor type {number}")
        if sizes[0] % gguf.GGML_QUANT_SIZES[kind][0]:
            raise self.refusal(f"is damaged: the rows of {key} are no whole number of {kind.name} blocks")
        return key, kind, tuple(reversed(sizes)), offset

    def _strings(self, count: int) -> Iterator[bytes]:
        """There may be a million strings, so a string that lies within the buffer is sliced out directly."""
        for _ in range(count):
            buffer, start = self._buffer, self._at + _LENGTH.size
            end = start + _LENGTH.unpack_from(buffer, self._at)[0] if start <= len(buffer) else start
            if end <= len(buffer):
                self._at = end
                yield buffer[start:end]
            else:
                yield self._take(*self.unpack("<Q"))

    def _numbers(self, kind: int, count: int) -> Any:
        if (dtype := _NUMBERS.get(kind)) is None:  # type: ignore[call-overload]
            raise self.refusal(f"is damaged: its header has a value of the unknown type {kind}")
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _take(self, count: int) -> bytes:
        if self._at + count > len(self._buffer):
            if self.position + count > self.size:
                raise self.refusal(
                    f"is cut short: it ends inside its header, after {self.size:,} bytes. Download it again"
                )
            more = self._file.read(max(count, _CHUNK))
            self._buffer, self._at = self._buffer[self._at :] + more, 0
            self._fetched += len(more)
        self._at += count
        return self._buffer[self._at - count : self._at]
