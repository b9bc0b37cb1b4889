"""The learning folder on disk: a drafter's learned versions, and the record of which version is best.

A version is written in full and then renamed, and only then does the record name it. The record is replaced
atomically too, so a process that is killed at any point leaves a folder from which learning can resume.
"""

import fcntl
import os
import re
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import UNSET, Struct, UnsetType, structs

from engine.errors import ConfigError
from engine.host.private_files import make_private
from engine.logs import logger
from engine.model.spec import DraftSpec, ModelSpec
from engine.samples import LearningStatus, LearningTrial
from proposers.options import LearningOptions

FORMAT, FORMAT_VERSION = "outrider-learning", 1
RECORD = "learning.json"
_LOCK, _STAGED, _NEXT_RECORD = "lock", "version.part", f"{RECORD}.part"
_VERSION = re.compile(r"v\d{6,}")
_CHUNK_BYTES = 1 << 22
_KEPT_VERSIONS = 3


class DamagedRecordError(ConfigError):
    """The folder's record is lost or unreadable, so none of its versions can be trusted."""


class ModelSummary(Struct, frozen=True):
    """Identifies the drafter or the target that a folder was made for."""

    name: str
    width: int
    layers: int

    @classmethod
    def of(cls, spec: ModelSpec) -> "ModelSummary":
        path = Path(spec.name).expanduser()
        return cls(str(path.resolve()) if path.exists() else spec.name, spec.width, spec.layer_count)

    def __str__(self) -> str:
        return f"{self.name!r} ({self.layers} layers of width {self.width})"


class SavedVersion(Struct, frozen=True):
    number: int
    checksums: dict[str, int]  # CRC-32, by file


class _Format(Struct, frozen=True):
    format: str
    format_version: int


class LearningRecord(_Format, frozen=True):
    """The content of `learning.json`. Version 0 is the original model, which has no folder."""

    method: str
    model: ModelSummary
    target: ModelSummary
    kept: tuple[SavedVersion, ...] = ()  # in order of promotion, so the last version is the best
    confirmed: int = 0  # the latest version that passed the check on requests from after its promotion
    latest: int = 0  # the highest version number that has been used
    promotions: int = 0
    rollbacks: int = 0
    curve: tuple[LearningTrial, ...] = ()
    # A deferred version has won, and its promotion waits for the remaining epochs.
    deferred: SavedVersion | UnsetType = UNSET

    @property
    def best(self) -> int:
        return self.kept[-1].number if self.kept else 0

    def with_promoted(self, version: SavedVersion) -> "LearningRecord":
        kept = [*self.kept, version]
        if len(kept) > _KEPT_VERSIONS:
            del kept[kept[0].number == self.confirmed]
        counts = {"latest": version.number, "promotions": self.promotions + 1}
        return structs.replace(self, kept=tuple(kept), deferred=UNSET, **counts)

    def with_deferred_promoted(self) -> "LearningRecord":
        if self.deferred is UNSET:
            return self
        won = [replace(each, outcome="promoted") for each in self.curve if each.outcome == "deferred"][-1:]
        return structs.replace(self.with_promoted(self.deferred), curve=(*self.curve, *won))

    def learning_status(self) -> LearningStatus:
        return LearningStatus(
            version=self.best, promotions=self.promotions, rollbacks=self.rollbacks, curve=self.curve
        )


class VersionStore:
    """Reads and writes a learning folder. Any process may read it, but a writer must first call `claim`."""

    def __init__(self, folder: str | Path, options: LearningOptions, spec: DraftSpec) -> None:
        self.folder = Path(folder).expanduser().absolute()
        model, target = ModelSummary.of(spec.model), ModelSummary.of(spec.target)
        self._blank = LearningRecord(FORMAT, FORMAT_VERSION, options.method, model, target)
        self._lock: BinaryIO | None = None
        self._verified: dict[int, object] = {}  # by version, its files' metadata at the last checksum
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            names = {name for name in os.listdir(self.folder) if name[0] != "."} - {"lost+found"}
        except (OSError, ValueError) as error:
            raise self._error(f"cannot be used: {error}") from None
        if not os.access(self.folder, os.W_OK | os.X_OK):
            raise self._error("cannot be written")
        ours = {_LOCK, _NEXT_RECORD}
        if names & {RECORD, _LOCK}:
            ours |= {RECORD, _STAGED, *filter(_VERSION.fullmatch, names)}
        if foreign := sorted(names - ours):
            raise self._error(f"holds other files, such as {foreign[0]!r}. Give learning a folder of its own")
        if RECORD not in names and any(map(_VERSION.fullmatch, names)):
            raise self._error(f"has lost its {RECORD}. Use an empty folder", DamagedRecordError)
        self._read()
        make_private(self.folder)  # Learned weights can remember traffic.

    def path(self, number: int) -> str | None:
        return str(self.folder / f"v{number:06}") if number else None

    def best(self, before: int | None = None) -> str | None:
        """Returns the folder of the best intact version. With `before`, only older versions count."""
        kept = [each.number for each in self._resumed().kept]
        return self.path(max((number for number in kept if before is None or number < before), default=0))

    def learning_status(self) -> LearningStatus:
        return self._resumed().learning_status()

    def claim(self) -> LearningRecord:
        """Locks the folder for writing, until `close` or the end of the process, and returns its record."""
        self._take_lock()
        self.prune(self._read())
        return self._resumed()

    def repair(self, record: LearningRecord) -> LearningRecord:
        """Returns `record` without its lost versions, and locks again if the lock file was deleted."""
        assert self._lock
        try:
            locked = os.path.samestat(os.fstat(self._lock.fileno()), (self.folder / _LOCK).stat())
        except OSError:
            locked = False
        if not locked:
            if (self.folder / RECORD).exists() and not self.holds(record):  # A backup may have been put back.
                raise self._error("has been replaced by another")
            self.close()
            self._take_lock()
        return self._without_damaged(record)

    def holds(self, record: LearningRecord) -> bool:
        """True if the record on disk equals `record`."""
        with suppress(ConfigError):
            return self._read() == record
        return False

    def _take_lock(self) -> None:
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = (self.folder / _LOCK).open("ab")
            make_private(self.folder)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.close()
            taken = isinstance(error, BlockingIOError)
            raise self._error(
                "is in use by another trainer" if taken else f"cannot be used: {error}"
            ) from None

    def close(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None

    def stage(self, write: Callable[[Path], object]) -> str:
        """Has `write` fill a staging folder, and returns its path. `keep` makes it a version."""
        assert self._lock
        self.discard()
        if not (self.folder / RECORD).exists():  # A folder with versions and no record would be refused.
            self.save(self._blank)
        staged = self.folder / _STAGED
        staged.mkdir(0o700)
        write(staged)
        make_private(staged)
        return str(staged)

    def discard(self) -> None:
        shutil.rmtree(self.folder / _STAGED, ignore_errors=True)

    def keep(self, number: int) -> SavedVersion:
        """Turns the staged folder into a version."""
        staged, final = self.folder / _STAGED, self.path(number)
        assert self._lock and final
        for path in (*staged.iterdir(), staged):
            _sync(path)
        version = SavedVersion(number, {file.name: _checksum(file) for file in staged.iterdir()})
        shutil.rmtree(final, ignore_errors=True)  # An earlier attempt may have failed after its rename.
        os.rename(staged, final)
        _sync(self.folder)
        return version

    def save(self, record: LearningRecord) -> None:
        assert self._lock
        scratch = self.folder / _NEXT_RECORD
        scratch.touch(0o600)
        scratch.write_bytes(msgspec.json.format(msgspec.json.encode(record)))
        _sync(scratch)
        os.replace(scratch, self.folder / RECORD)
        _sync(self.folder)

    def prune(self, saved: LearningRecord) -> None:
        """Removes the versions that the record does not name, and what a killed write has left."""
        assert self._lock
        kept = {self.path(each.number) for each in (*saved.kept, saved.deferred) if each is not UNSET}
        self.discard()
        with suppress(OSError):
            (self.folder / _NEXT_RECORD).unlink(missing_ok=True)
            for path in list(self.folder.iterdir()):
                if _VERSION.fullmatch(path.name) and str(path) not in kept:
                    shutil.rmtree(path, ignore_errors=True)

    def _resumed(self) -> LearningRecord:
        """Returns the record for a restart. A deferred version is promoted, as its epochs will never run."""
        return self._without_damaged(self._read()).with_deferred_promoted()

    def _without_damaged(self, record: LearningRecord) -> LearningRecord:
        if record.deferred is not UNSET and not self._intact(record.deferred):
            record = structs.replace(record, deferred=UNSET)
        if (kept := tuple(filter(self._intact, record.kept))) == record.kept:
            return record
        confirmed = max((each.number for each in kept if each.number <= record.confirmed), default=0)
        return structs.replace(record, kept=kept, confirmed=confirmed)

    def _read(self) -> LearningRecord:
        try:
            text = (self.folder / RECORD).read_bytes()
            stated = msgspec.json.decode(text, type=_Format)
            if stated.format != FORMAT:
                raise self._error(f"has a {RECORD} of another program")
            if stated.format_version != FORMAT_VERSION:
                raise self._error(
                    f"has format version {stated.format_version}, "
                    f"and this release reads version {FORMAT_VERSION}"
                )
            record = msgspec.json.decode(text, type=LearningRecord)
        except FileNotFoundError:
            return self._blank
        except (OSError, ValueError, msgspec.DecodeError) as error:
            cause = f"has a {RECORD} that cannot be read ({error}). Use an empty folder"
            raise self._error(cause, DamagedRecordError) from None
        for key in ("method", "model", "target"):
            theirs, ours = getattr(record, key), getattr(self._blank, key)
            if theirs != ours:
                raise self._error(f"is for the {key} {theirs}, and not for {ours}. Use another folder")
        return record

    def _intact(self, version: SavedVersion) -> bool:
        """Verifies the version's checksums, unless its files' metadata is unchanged since the last time."""
        folder = Path(self.path(version.number) or "")
        try:
            files = [(folder / name).stat() for name in version.checksums]
            metadata = version, [(file.st_ino, file.st_size, file.st_mtime_ns) for file in files]
            if self._verified.get(version.number) == metadata or all(
                _checksum(folder / name) == value for name, value in version.checksums.items()
            ):
                self._verified[version.number] = metadata
                return True
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError:  # A network disk that fails for a moment must not cost a version.
            if version.number in self._verified:
                return True
        logger.warning("The learned version %s is lost or damaged, and is passed over.", folder)
        return False

    def _error(self, what: str, kind: type[ConfigError] = ConfigError) -> ConfigError:
        return kind(f"The learning folder {str(self.folder)!r} {what}.")


def version_number(path: str | None) -> int:
    return int(Path(path).name.removeprefix("v")) if path else 0


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            value = zlib.crc32(chunk, value)
    return value
