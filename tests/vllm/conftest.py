import os

import pytest

from tests.support import heads
from tests.vllm.settings import ENVIRONMENT

os.environ |= ENVIRONMENT  # vLLM and Triton read these when they are imported


@pytest.fixture(scope="session")
def family(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    return *heads.all_heads(tiny, folder), tuple(heads.few_tokens(folder).items())
