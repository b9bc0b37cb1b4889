import gc
import os
import uuid

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from engine.loader import quantised_cache
from tests.support import models
from tests.support.ranks import SecondRank

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(architecture, **config) is the folder of a small model with random weights."""
    return models.TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def second_rank():
    rank = SecondRank()
    yield rank
    rank.close()


@pytest.fixture(autouse=True)
def weight_cache(tmp_path_factory, monkeypatch):
    """Where this test's quantised weights are kept. The compiled kernels stay in the user's cache."""
    folder = tmp_path_factory.getbasetemp() / f"weights-{uuid.uuid4().hex}"
    monkeypatch.setattr(quantised_cache, "user_cache", lambda: folder)
    return folder


@pytest.fixture
def room_to_fork():
    """Earlier tests leave gigabytes of untouched caches as garbage, and Linux may refuse to copy so much."""
    gc.unfreeze()
    gc.collect()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share a server go to one worker, and the slow ones start first."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            shared = item.path.parent.name == "smol"
            item.add_marker(
                pytest.mark.xdist_group("smol" if shared else f"{item.path.parent.name}-{item.path.stem}")
            )
        items.sort(key=lambda item: item.path.parent.name not in ("deployments", "smol", "k8s"))
