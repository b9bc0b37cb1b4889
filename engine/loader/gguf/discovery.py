"""Finds the GGUF files that a model's name stands for: a file, a folder, a repository or `repo:quant`."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from engine.errors import ConfigError
from engine.loader import hub

_USUAL_QUANT = "Q4_K_M"  # llama.cpp's choice too
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.I)
_QUANT = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?F(?:P?16|32)|(?:MX|NV)FP4\w*))(?=[-./])", re.I)
# Image encoders, importance matrices and drafters are published beside a model, often in the same quants.
_NO_MODEL = re.compile(r"mmproj|^imatrix(?!.*q\d)|^(?!.*q\d).*imatrix\.gguf$", re.I)
_COMPANION = r"(mtp|nextn|eagle[\d.]*|dflash\d*|dspark|medusa|draft|assistant|ple|lora|vocoder|imatrix)"
_COMPANION_PREFIX = re.compile(rf"(^|/){_COMPANION}[-_./]", re.I)
_COMPANION_WORD = re.compile(rf"(?<![a-z]){_COMPANION}(?![a-z])", re.I)


@dataclass(frozen=True, slots=True)
class ModelFile:
    """One file of a model, on disk or on the hub."""

    file: str  # a local path, or a path in the repository
    repository: str | None = None

    def __str__(self) -> str:
        return f"{self.repository}/{self.file}" if self.repository else self.file

    def here(self) -> Path | None:
        return hub.cached(self.repository, self.file) if self.repository else Path(self.file)

    def fetch(self) -> Path:
        return hub.fetch(self.repository, self.file) if self.repository else Path(self.file)

    def open(self) -> BinaryIO:
        """A file that is not cached is streamed from the hub, so reading its header downloads little."""
        return path.open("rb") if (path := self.here()) else hub.stream(str(self.repository), self.file)


def is_gguf_file(name: str) -> bool:
    """Checks the suffix and then the magic bytes, since Ollama names its files by their hashes."""
    if _has_suffix(name):
        return True
    try:
        with Path(name).expanduser().open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def find_parts(name: str) -> list[ModelFile]:
    """The model's GGUF files in order, or an empty list if the model is in another format."""
    path = Path(name).expanduser()
    if path.is_file():
        siblings = [str(each) for each in path.parent.iterdir()] if _PART.search(name) else []
        return (
            [ModelFile(file) for file in _all_parts(name, str(path), siblings)] if is_gguf_file(name) else []
        )
    place, colon, quant = name.rpartition(":")
    if path.is_dir() or not colon:
        place, quant = name, ""
    folder = Path(place).expanduser()
    files = _files(place, bool(quant))
    models = [file for file in files or () if _has_suffix(file) and not _NO_MODEL.search(Path(file).name)]
    if not models and quant:
        cause = "holds no GGUF file" if files is not None else "is no folder, and the hub did not supply it"
        raise ConfigError(f"Model {name!r} was not found: {place} {cause}.")
    if not models and _has_suffix(name) and files is None:
        raise ConfigError(f"Model {name!r} was not found: there is no such file.")
    if not models or (not quant and hub.among_weights(files or ())):
        return []
    chosen = _all_parts(name, _choose(place, models, quant), models)
    return [ModelFile(str(folder / file)) if folder.is_dir() else ModelFile(file, place) for file in chosen]


def _has_suffix(file: str) -> bool:
    return file.lower().endswith(".gguf")


def _files(place: str, with_quant: bool) -> list[str] | None:
    if (folder := Path(place).expanduser()).is_dir():
        return hub.files_in(folder)
    if place.startswith(("/", ".", "~")):
        return None
    cached = hub.files_in(snapshot) if (snapshot := hub.cached(place, ".")) else None
    if not with_quant and hub.among_weights(cached or ()):  # A cached non-GGUF model needs no hub call.
        return cached
    return list(hub.listing(place) or ()) or cached


def _choose(place: str, files: Sequence[str], quant: str) -> str:
    # Maps each model's name, without any part number, to its first file.
    models = {_PART.sub("", file): file for file in sorted(files, reverse=True)}
    wanted = (quant or _USUAL_QUANT).upper()
    if named := [model for model in models if model.upper() == wanted]:
        return models[named[0]]
    models = {model: file for model, file in models.items() if not _COMPANION_PREFIX.search(model)} or models
    if not quant and len(own := _without_companions(models)) == 1:
        return models[own[0]]
    for spelling in (_quant_of, lambda model: _quant_of(model).upper().removeprefix("UD-")):
        found = _without_companions([model for model in models if spelling(model).upper() == wanted])
        if len(found) == 1:
            return models[found[0]]
        if found:
            raise ConfigError(f"{place} has several {wanted} files. Name one, as in {place}:{found[0]}")
    quants = sorted({_quant_of(model) for model in models})
    lacks = f"has no {quant} file" if quant else "has several GGUF files"
    offline = "" if Path(place).expanduser().is_dir() or hub.listing(place) else " in the cache"
    raise ConfigError(f"{place} {lacks}{offline}. Add one of these after a colon: {', '.join(quants)}.")


def _without_companions(models: Collection[str]) -> list[str]:
    """Keeps the names with the fewest words such as `mtp`. A main model may have one, as in `Qwen3.6-MTP`."""
    words = {model: len(_COMPANION_WORD.findall(model)) for model in models}
    return sorted(model for model, count in words.items() if count == min(words.values()))


def _quant_of(file: str) -> str:
    """The quantisation in a file's name, such as Q4_K_M, or else the whole name."""
    return str([file, *_QUANT.findall(file)][-1])


def _all_parts(name: str, file: str, present: Sequence[str]) -> list[str]:
    if not (numbered := _PART.search(file)):
        return [file]
    count = numbered[2]
    parts = [_PART.sub(f"-{number + 1:05}-of-{count}", file) for number in range(int(count))]
    if missing := [part for part in parts if part not in present]:
        raise ConfigError(f"Model {name!r} is split into {len(parts)} files, and {missing[0]} is missing.")
    return parts or [file]
