import pytest
from hypothesis import settings

from tests.support import models
from tests.support.ranks import SecondRank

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
