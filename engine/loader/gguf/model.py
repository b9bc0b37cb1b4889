"""Opens a GGUF model by name, and merges the headers of its files."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import gguf
import numpy as np

from engine.errors import ConfigError
from engine.loader import hub
from engine.loader.gguf.discovery import ModelFile, find_parts
from engine.loader.gguf.header import GgufHeader, read_header

_REQUIRED: Any = object()


class GgufModel:
    """The metadata and the tensor index of a GGUF model, which may be split over several files."""

    def __init__(self, name: str, parts: Sequence[ModelFile]) -> None:
        self.name, self.parts = name, parts
        headers = [self._header(part) for part in parts]
        self.metadata = headers[0].metadata
        self.tensors = {key: stored for header in headers for key, stored in header.tensors.items()}
        self.part_of = {key: part for part, own in zip(parts, headers, strict=True) for key in own.tensors}
        if (count := self.metadata.get("split.count") or 1) != len(parts):
            raise ConfigError(
                f"Model {name!r} is split into {count} files, but its name stands for {len(parts)}. "
                f"Their names must end as in -00001-of-{count!s:0>5}.gguf."
            )
        self.architecture = str(self.metadata.get("general.architecture"))

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """The metadata value `<architecture>.<key>`. Without a default, a missing key is an error."""
        key = f"{self.architecture}.{key}"
        if (value := self.metadata.get(key, default)) is _REQUIRED:
            raise ConfigError(f"The metadata of {self.name!r} lacks {key}.")
        return value

    def token_id(self, kind: str) -> int | None:
        """The id of a special token, such as `bos`."""
        key = f"tokenizer.ggml.{kind}_token_id"
        if (stated := self.metadata.get(key)) is not None and type(stated) is not int:
            raise ConfigError(
                f"The metadata of {self.name!r} has {stated!r:.80} as {key}, which is not a token id."
            )
        # Converters write -1, with or without its sign, for a token that the model lacks.
        return stated if stated is None or 0 <= stated < 1 << 31 else None

    def shape(self, key: str) -> tuple[int, ...]:
        if key not in self.tensors:
            raise ConfigError(f"The weights of {self.name!r} lack the tensor {key}.")
        return self.tensors[key].shape

    def numbers(self, key: str) -> list[float]:
        """Reads a short tensor that belongs to the config, such as RoPE's factors."""
        self.shape(key)
        stored = self.tensors[key]
        with _opened(self.part_of[key]) as file:
            file.seek(stored.start)
            data = np.frombuffer(file.read(stored.nbytes), np.uint8)
        return list(gguf.dequantize(data, stored.type).tolist())

    def vocabulary(self) -> dict[str, Any]:
        """Reads the tokenizer's metadata from the file again, since it is too large to keep in memory."""
        metadata = self._header(self.parts[0], vocabulary=True).metadata
        return {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}

    @staticmethod
    def _header(part: ModelFile, vocabulary: bool = False) -> GgufHeader:
        with _opened(part) as file:
            return read_header(str(part), file, vocabulary)


def find_gguf(name: str) -> GgufModel | None:
    """None if the model is in another format."""
    parts = tuple(find_parts(name))
    states = [path.stat() for part in parts if (path := part.here()) and path.exists()]
    return _read(name, parts, tuple((each.st_mtime_ns, each.st_size) for each in states)) if parts else None


def is_quantised_gguf(name: str) -> bool:
    tensors = model.tensors.values() if (model := find_gguf(name)) else ()
    return any(each.type.name not in ("F32", "F16", "BF16") for each in tensors)


@functools.lru_cache(8)
def _read(name: str, parts: tuple[ModelFile, ...], _versions: object) -> GgufModel:
    return GgufModel(name, parts)


@contextmanager
def _opened(part: ModelFile) -> Iterator[BinaryIO]:
    try:
        with part.open() as file:
            yield file
    except ConfigError:
        raise
    except Exception as error:  # The hub client raises its own errors, httpx's and the OS's.
        raise hub.explained(error, part.repository or part.file, f"The file {part} cannot be read") from None
