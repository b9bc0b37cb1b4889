import os
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
import transformers

from tests.support import heads
from tests.vllm.settings import ENVIRONMENT

os.environ |= ENVIRONMENT  # vLLM and Triton read these when they are imported

# Multimodal model files import torchvision, whose build on PyPI does not load beside torch's CPU build.
# No image is ever read here.
if not transformers.utils.is_torchvision_available():
    for part in ("", ".io", ".transforms", ".transforms.v2", ".transforms.functional"):
        name = f"torchvision{part}"
        sys.modules[name] = mock.MagicMock(__spec__=ModuleSpec(name, None))


@pytest.fixture(scope="session", autouse=True)
def inspect_models_here():
    """vLLM otherwise starts a process for each new architecture, and imports itself again in it."""
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()):
        yield


@pytest.fixture(scope="session")
def family(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    return *heads.all_heads(tiny, folder), tuple(heads.few_tokens(folder).items())
