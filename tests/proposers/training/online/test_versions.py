import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import pytest

from engine.errors import ConfigError
from engine.model.spec import DraftSpec, ModelSpec
from engine.samples import LearningTrial
from proposers.draft_model import DraftModelOptions
from proposers.training.online.version_manager import VersionManager
from proposers.training.online.version_store import RECORD, VersionStore
from tests.support.files import open_to_others, umask

OPTIONS = DraftModelOptions(model="org/small")
SMALL = ModelSpec("org/small", "float32", 100, 64, 2, 512, False, frozenset())
SPEC = DraftSpec(SMALL, replace(SMALL, name="org/large", width=128))
TRIAL = LearningTrial(1.0, 40, 10, 2.0, 2.5, 0.1, "promoted")


class Trainer:
    def __init__(self, folder):
        self.versions = VersionStore(folder, OPTIONS, SPEC)
        self.manager = VersionManager(self.versions)

    def promote(self, succeeded=True):
        number = self.manager.record.latest + 1
        self.versions.stage(lambda folder: (folder / "weights").write_text(str(number) * 1000))
        self.manager.promote(TRIAL)
        self.manager.save()
        self.manager.end_swap(self.versions.path(number), succeeded)
        self.manager.save()


def trained(folder, promotions):
    trainer = Trainer(folder)
    for _ in range(promotions):
        trainer.promote()
    trainer.versions.close()


def best(folder):
    path = VersionStore(folder, OPTIONS, SPEC).best()
    return path and Path(path, "weights").read_text()


def names(folder):
    return sorted(set(os.listdir(folder)) - {"lock", RECORD})


def test_a_few_versions_are_kept_with_the_last_that_held_up(tmp_path):
    trainer = Trainer(tmp_path)
    trainer.promote()
    trainer.manager.confirm(TRIAL)
    for _ in range(5):
        trainer.promote()
    assert names(tmp_path) == ["v000001", "v000005", "v000006"] and trainer.manager.baselines == [1, 5]
    record = json.loads((tmp_path / RECORD).read_text())
    assert (record["format"], record["format_version"], record["promotions"]) == ("outrider-learning", 1, 6)


def test_the_serving_version_stays_on_disk_until_another_has_taken_over(tmp_path):
    trainer = Trainer(tmp_path)
    trainer.promote()
    trainer.manager.roll_back(TRIAL, 0)
    trainer.manager.save()
    assert names(tmp_path) == ["v000001"] and best(tmp_path) is None
    trainer.manager.end_swap(None, succeeded=True)
    trainer.manager.save()
    assert names(tmp_path) == []


def test_a_version_that_could_not_take_over_is_forgotten_and_its_name_is_not_reused(tmp_path):
    trainer = Trainer(tmp_path)
    trainer.promote()
    trainer.promote(succeeded=False)
    assert best(tmp_path) == "1" * 1000
    trainer.promote()
    assert names(tmp_path) == ["v000001", "v000003"] and trainer.manager.settled.promotions == 2


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text("3" * 999 + "4")])
def test_a_damaged_version_gives_way_to_the_next_best(tmp_path, damage):
    trained(tmp_path, 3)
    damage(tmp_path / "v000003" / "weights")
    assert best(tmp_path) == "2" * 1000
    trained(tmp_path, 1)
    assert names(tmp_path) == ["v000001", "v000002", "v000004"]


def at_step(step, action, patch):
    """Runs `action` before that one of the calls that change the disk."""
    steps = count()

    def call(real, *args, **keywords):
        if next(steps) == step:
            action()
        return real(*args, **keywords)

    for name in ("mkdir", "fsync", "rename", "replace", "unlink", "rmdir"):
        patch.setattr(os, name, partial(call, getattr(os, name)))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.usefixtures("room_to_fork")
def test_a_kill_at_any_point_of_a_write_leaves_the_old_version_or_the_new(tmp_path, monkeypatch, before):
    found = []
    for step in count():
        trained(folder := tmp_path / str(step), before)
        if not (child := os.fork()):
            try:
                trainer = Trainer(folder)
                at_step(step, lambda: os.kill(os.getpid(), signal.SIGKILL), monkeypatch)
                trainer.promote()
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        found.append(best(folder))
        trainer = Trainer(folder)  # the lock has died with its process
        assert names(folder) == [f"v{each.number:06}" for each in trainer.manager.record.kept]
        trainer.versions.close()
        if status != -signal.SIGKILL:
            break
    old, new = str(before) * 1000 if before else None, str(before + 1) * 1000
    assert status == 0 and found.count(old) > 5 and found.count(new) > 1
    assert found == [old] * found.count(old) + [new] * found.count(new)


def test_a_disk_that_fills_at_any_point_harms_no_saved_version(tmp_path, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    failures = 0
    for step in range(12):
        trained(folder := tmp_path / str(step), 1)
        trainer = Trainer(folder)
        with monkeypatch.context() as patch:
            at_step(step, full, patch)
            try:
                trainer.promote()
            except OSError:
                failures += 1
        assert best(folder) in ("1" * 1000, "2" * 1000)
        trainer.promote()
        assert best(folder) == str(trainer.manager.settled.best) * 1000
        trainer.versions.close()
    assert failures > 5


def test_two_trainers_cannot_write_one_folder_but_others_may_read_it(tmp_path):
    trainer = Trainer(tmp_path)
    trainer.promote()
    staged = trainer.versions.stage(lambda _: None)
    with pytest.raises(ConfigError, match="in use by another trainer"):
        Trainer(tmp_path)
    assert best(tmp_path) == "1" * 1000 and Path(staged).exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2, "kept": "laid out anew"}, "format version 2"),
        ({"format": "other"}, "another program"),
        ({"method": "mtp"}, "is for the method mtp"),
        ({"model": {"name": "org/other", "width": 64, "layers": 2}}, "is for the model 'org/other'"),
        ({"target": {"name": "org/large", "width": 256, "layers": 2}}, "is for the target .* width 256"),
        ({"kept": 3}, "cannot be read"),
    ],
)
def test_a_folder_for_something_else_is_refused_and_left_alone(tmp_path, change, cause):
    trained(tmp_path, 1)
    (tmp_path / RECORD).write_text(json.dumps(json.loads((tmp_path / RECORD).read_text()) | change))
    with pytest.raises(ConfigError, match=cause):
        Trainer(tmp_path)
    assert names(tmp_path) == ["v000001"]


@pytest.mark.parametrize(
    ("name", "cause"), [("notes.txt", "notes.txt"), ("v000001", "other files"), (RECORD, "cannot be read")]
)
def test_a_folder_with_foreign_files_is_refused(tmp_path, name, cause):
    (tmp_path / name).write_bytes(b"\xff mine")
    with pytest.raises(ConfigError, match=cause):
        Trainer(tmp_path)
    assert os.listdir(tmp_path) == [name]


def test_a_folder_is_its_owners_alone_even_if_it_was_written_open(tmp_path):
    with umask(0):
        trained(folder := tmp_path / "learned", 2)
    assert not open_to_others(folder)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
    assert best(folder) == "2" * 1000 and not open_to_others(folder)


def test_a_backup_that_is_put_back_under_a_trainer_is_not_overwritten(tmp_path):
    trained(tmp_path / "backup", 2)
    trainer = Trainer(tmp_path / "live")
    shutil.rmtree(tmp_path / "live")
    (tmp_path / "backup").rename(tmp_path / "live")
    with pytest.raises(ConfigError, match="replaced"):
        trainer.manager.repair()
    assert best(tmp_path / "live") == "2" * 1000


def test_a_new_volume_counts_as_empty(tmp_path):
    (tmp_path / "lost+found").mkdir()
    (tmp_path / ".keep").touch()
    trained(tmp_path, 1)
    assert names(tmp_path) == [".keep", "lost+found", "v000001"]


def test_a_place_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="cannot be used"):
        VersionStore(tmp_path / "file" / "folder", OPTIONS, SPEC)
    if os.geteuid():
        (tmp_path / "closed").mkdir(0o500)
        with pytest.raises(ConfigError, match="cannot be written"):
            VersionStore(tmp_path / "closed", OPTIONS, SPEC)


def test_a_folder_is_checked_without_torch():
    code = "import sys, proposers.training.online.version_store; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[4]).returncode == 0
