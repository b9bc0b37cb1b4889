"""What a supervisor serves, and says that it serves, when a learning folder has come to harm."""

import asyncio
import shutil
from dataclasses import asdict

import pytest

from app.doctor.learning import trainer_faults
from deployments.draft.trainer_supervisor import TrainerSupervisor
from engine.errors import ConfigError
from engine.samples import LearningTrial
from proposers.training.online.version_manager import VersionManager
from proposers.training.online.version_store import RECORD, VersionStore
from tests.support.learning import described, learning_pair


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "learned"


@pytest.fixture
def open_training(tiny, folder):
    """Its folder has two versions."""
    target, draft = learning_pair(tiny)
    options, spec = described(target, folder, model=draft)
    succession = VersionManager(versions := VersionStore(folder, options, spec))
    for number in (1, 2):
        versions.stage(lambda staged: (staged / "weights").write_text("learned"))
        succession.promote(LearningTrial(1.0, 40, 10, 2.0, 2.5, 0.1, "promoted"))
        succession.end_swap(versions.path(number), succeeded=True)
        succession.save()
    versions.close()
    return lambda resumed=False: TrainerSupervisor(options, spec, None, resumed)


def replace_by_a_file(folder):
    shutil.rmtree(folder)
    folder.touch()


@pytest.mark.parametrize(
    ("damage", "version"),
    [
        (shutil.rmtree, 0),
        (replace_by_a_file, 0),
        (lambda folder: (folder / "v000002" / "weights").write_text("cut"), 1),
        (lambda folder: [shutil.rmtree(folder / "v000002"), (folder / RECORD).write_text("{")], 0),
    ],
)
def test_a_version_that_does_not_load_again_gives_way(open_training, folder, damage, version):
    async def promote(training, version):
        training.serving = version

    training = open_training()
    assert training.status.version == 2
    damage(folder)
    asyncio.run(training.fall_back("It cannot be read.", promote))
    assert training.serving == (str(folder / "v000001") if version else None)
    assert training.status.version == open_training(resumed=True).status.version == version
    (finding,) = trainer_faults({"own": asdict(training.status)})
    assert "Version 2 could not be loaded: It cannot be read." in finding.message
    assert finding.advice.endswith("with version 1." if version else "with the model as it came.")


@pytest.mark.parametrize("damage", [lambda record: record.unlink(), lambda record: record.write_text("{")])
def test_a_start_without_a_readable_record_serves_the_original_and_harms_no_version(
    open_training, folder, damage
):
    damage(folder / RECORD)
    training = open_training()
    assert (training.serving, training.status.state) == (None, "down") and RECORD in training.status.error
    assert len(list(folder.glob("v*/weights"))) == 2


def test_a_folder_with_other_files_is_refused_unless_it_has_served_before(open_training, folder):
    (folder / "notes.txt").touch()
    with pytest.raises(ConfigError, match="other files"):
        open_training()
    assert "other files" in open_training(resumed=True).status.error
