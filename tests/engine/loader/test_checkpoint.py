import shutil
from pathlib import Path

import pytest

from tests.support import heads
from tests.support.engine import Engine


@pytest.mark.parametrize("cpu_kernels", [True, False])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
def test_a_loaded_model_keeps_no_view_of_its_file(tiny, tmp_path, architecture, cpu_kernels):
    """A file that is replaced or cut would otherwise change the answers, or end the process."""
    folder = str(shutil.copytree(tiny(architecture), tmp_path / "model"))
    engine = Engine(folder, {"model": folder, "quantization": None}, cpu_kernels=cpu_kernels)
    assert engine.tokens([(1, 2, 3)], 2)
    assert folder not in Path("/proc/self/maps").read_text()


def test_a_loaded_head_keeps_no_view_of_any_file(tiny, tmp_path):
    target, proposers = heads.all_heads(tiny, tmp_path)
    engine = Engine(target, proposers, cpu_kernels=False)
    assert engine.tokens([(1, 2, 3)], 2)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
