"""The files of `outrider train`: the head's folder, which users share, and a private folder for resuming."""

import hashlib
import io
import json
import os
import pickle
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save

from engine.errors import ConfigError
from engine.host.folders import user_cache, write_whole
from engine.host.private_files import make_private, private_folder, write_private
from engine.model.spec import ModelSpec
from proposers.mtp import TRAINED_FORMAT, TRAINED_PREFIX, TRAINED_VERSION
from proposers.training.offline import answers as answer_files
from proposers.training.offline.answers import TrainingAnswer
from proposers.training.offline.new_head import layer_config

_PROGRESS, _FITTING = "progress.json", "fitting.pt"


class WriteError(ConfigError):
    """A file of the run could not be written. The message names the file and the cause."""


@dataclass(slots=True)
class RunProgress:
    """How far a run has got. Its fields are format version 1 of the work folder's `progress.json`."""

    target: str
    prompts: str  # a hash of the prompts
    version: int = 1
    seconds: float = 0.0
    answering_seconds: float = 0.0
    answers: int = 0
    shards: int = 0
    steps: int = 0
    budget: float = 0.0  # the time budget, in seconds, that the learning rate schedule was planned for
    fitting_from: float = 0.0  # the value of `seconds` when that schedule began


def default_work_folder(head: Path) -> Path:
    """Returns a folder beside the head's, or one in the user's cache if the parent is not writable."""
    head = head.resolve()
    beside = head.parent / f"{head.name}.training"
    if beside.exists() or not head.parent.exists() or os.access(head.parent, os.W_OK):
        return beside
    return user_cache() / f"train-{hashlib.sha256(os.fsencode(head)).hexdigest()[:16]}"


class RunFolders:
    """Reads and writes a run's two folders. Only the head goes into `path`, and all else into `work`."""

    def __init__(self, path: Path, work: Path, target: ModelSpec, prompts: str) -> None:
        self.path, self.work, self._target = path, work, target
        self.progress = RunProgress(Path(target.name).name, prompts)
        if work.resolve().is_relative_to(path.resolve()):
            raise ConfigError(f"The work folder holds your prompts, so it cannot be inside {path}.")
        try:
            self._open()
        except OSError as error:
            where = error.filename or path
            raise ConfigError(f"The folder {where} cannot be used: {error.strerror}") from None
        self.save_progress()

    def save_progress(self) -> None:
        self._save(_PROGRESS, json.dumps(asdict(self.progress)).encode())

    def add_answers(self, answers: Sequence[TrainingAnswer]) -> None:
        if answers:
            self.save_answers(f"answers-{self.progress.shards}", answers)
            self.progress.shards += 1
        self.save_progress()

    def save_answers(self, name: str, answers: Sequence[TrainingAnswer]) -> None:
        self._save(f"{name}.safetensors", answer_files.encode(answers))

    def answers(self, name: str | None = None) -> list[TrainingAnswer]:
        names = [name] if name else [f"answers-{shard}" for shard in range(self.progress.shards)]
        paths = [path for each in names if (path := self.work / f"{each}.safetensors").exists()]
        try:
            return [answer for path in paths for answer in answer_files.load(path)]
        except (SafetensorError, KeyError) as error:
            raise self._damaged(error) from None

    def load_training_state(self) -> dict[str, Any] | None:
        """Returns the weights and the optimiser's state, or None if training has not begun."""
        if not (path := self.work / _FITTING).exists():
            return None
        try:
            return dict(torch.load(path, "cpu", weights_only=True))
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise self._damaged(error) from None

    def save_training_state(self, state_dict: dict[str, Any]) -> None:
        content = io.BytesIO()  # If torch wrote the file, its errors would name neither file nor cause.
        torch.save(state_dict, content)
        self._save(_FITTING, content.getvalue())
        self.save_progress()

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """Returns a temporary folder in the work folder, named like the other unfinished files there."""
        return tempfile.TemporaryDirectory(".partial", ".", self.work)

    def save_head(self, weights: dict[str, torch.Tensor], vocabulary: torch.Tensor, folder: Path) -> None:
        target, weights = self._target, weights | {"vocabulary": vocabulary}
        tensors = {f"{TRAINED_PREFIX}.{key}": value.cpu() for key, value in weights.items()}
        stamp: dict[str, Any] = {"format": TRAINED_FORMAT, "version": TRAINED_VERSION}
        _write(folder / "model.safetensors", save(tensors, {k: str(v) for k, v in stamp.items()}))
        sizes = {"width": target.width, "layers": target.layer_count, "vocab_size": target.vocab_size}
        made_for = {"name": self.progress.target, "logit_cap": target.logit_cap} | sizes
        config = stamp | {"target": made_for, "layer": layer_config(target)}
        _write(folder / "config.json", json.dumps(config, indent=1).encode())

    def _open(self) -> None:
        if (inside := self.path / "training").joinpath(_PROGRESS).exists():
            self._move_out(inside)
        if (self.work / _PROGRESS).exists():
            self._resume()
        elif self.path.is_dir() and any(self.path.iterdir()):
            raise ConfigError(
                f"{self.path} is not empty, and {self.work} holds no run to resume. Choose another folder."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        self._prepare_work()

    def _prepare_work(self) -> None:
        ours = {*_run_files(self.work), *self.work.glob(".*.partial"), self.work / ".gitignore"}
        if foreign := set(self.work.glob("*")) - ours:
            raise ConfigError(
                f"The work folder {self.work} holds other files, such as {min(foreign).name!r}. "
                "Choose another with --work-dir."
            )
        private_folder(self.work)
        self._save(".gitignore", b"*\n")

    def _move_out(self, inside: Path) -> None:
        """Moves a work folder out of the head's folder, which is shared. An interrupted move is completed."""
        make_private(inside)
        self._prepare_work()
        if (self.work / _PROGRESS).exists():  # That run belongs to a head which this one has replaced.
            for file in _run_files(self.work):
                file.unlink()
        for file in sorted(inside.iterdir(), key=lambda file: file.name == _PROGRESS):
            shutil.move(file, self.work / file.name)
        inside.rmdir()

    def _resume(self) -> None:
        try:
            earlier = RunProgress(**json.loads((self.work / _PROGRESS).read_bytes()))
        except (ValueError, TypeError) as error:
            raise self._damaged(error) from None
        for what in ("version", "target", "prompts"):
            if getattr(earlier, what) != getattr(self.progress, what):
                raise ConfigError(
                    f"The run in {self.work} differs in its {what}. "
                    f"Choose another folder, or delete that one and {self.path} to start again."
                )
        self.progress = earlier

    def _save(self, name: str, content: bytes) -> None:
        _write(self.work / name, content, private=True)

    def _damaged(self, error: Exception) -> ConfigError:
        return ConfigError(f"The run in {self.work} is damaged, and cannot be resumed: {error}")


def _run_files(work: Path) -> list[Path]:
    patterns = "answers-*.safetensors", "set-aside.safetensors", _FITTING, _PROGRESS
    return [file for pattern in patterns for file in work.glob(pattern)]


def _write(path: Path, content: bytes, private: bool = False) -> None:
    try:
        if private:
            write_private(path, content)
        else:
            write_whole(path, lambda to: to.write_bytes(content))
    except OSError as error:
        raise WriteError(f"{path} cannot be written: {error.strerror}.") from None
