import pytest
import torch

from tests.engine.cuda import interpreter


@pytest.fixture(autouse=True)
def _interpreter_as_a_gpu(monkeypatch):
    if torch.cuda.is_available():
        yield
        return
    pytest.importorskip("triton")
    monkeypatch.setattr(
        "engine.cuda.attention._PROGRAMS", 2
    )  # The interpreter runs idle programs one by one.
    with interpreter.summing_in_order():
        yield
