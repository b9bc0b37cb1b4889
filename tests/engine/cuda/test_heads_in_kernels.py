"""A resident head on the Triton kernels fills in the tree that torch does."""

from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from engine.cuda.decoder import GraphDecoder
from engine.cuda.startup.checks import ModelChecks
from engine.cuda.weight_format import TritonFormat
from engine.messages import Ask, Budget, Sampling
from engine.native import loading
from engine.native.resident.batch import NodeSampler
from engine.tree_shape import TreeShape
from proposers.drafting import drafter
from tests.engine.cuda.small_models import DEVICE
from tests.support import heads
from tests.support.models import random_prompts

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from what padding rows hold

SHAPE = TreeShape((-1, -1, 0, 1), (0, 1, 0, 0))
(TEXT,) = random_prompts(1, 18, 18)


def resident_logits(pair, monkeypatch, **runtime):
    """The head runs without graphs, since a capture could not copy the logits to the host."""
    head, logits, sample = (
        heads.beside_stock(*pair, TEXT, cpu_kernels=False, cuda_graphs=False, **runtime),
        [],
        NodeSampler.__call__,
    )
    head._model_for_programs = head._resident_model()
    with monkeypatch.context() as patch:
        patch.setattr(NodeSampler, "__call__", lambda *args: logits.append(args[1].cpu()) or sample(*args))
        nodes, _ = head.open_resident([Ask("r", 0, TEXT, 1, Sampling(), Budget(2))], SHAPE).draft()
    return head, nodes.tolist(), torch.cat(logits)


@pytest.mark.parametrize(
    "name",
    ["mixed DFlash 2", *(pytest.param(name, marks=pytest.mark.soak) for name in heads.PATH_HEADS)],
)
def test_a_resident_head(tiny, tmp_path, monkeypatch, name):
    monkeypatch.setattr(drafter, "time_passes", lambda *_: {1: 1.0})
    if name in heads.PATH_HEADS:
        pair = heads.path_head(tiny, tmp_path / "head", name)
    else:
        pair = heads.path_head(tiny, tmp_path / "head", "DFlash 2", layer=heads.MIXED)
    _, *expected = resident_logits(pair, monkeypatch)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(loading.ModelLoader, "_format", lambda own: TritonFormat(DEVICE, own.dtype))
        monkeypatch.setattr(loading, "Decoder", partial(GraphDecoder, max_rows=32))
    head, nodes, logits = resident_logits(pair, monkeypatch, device=DEVICE.type)
    decoder = head._decoder
    assert isinstance(decoder, GraphDecoder) and head.info.resident and nodes == expected[0]
    torch.testing.assert_close(logits, expected[1], atol=1e-3, rtol=0)
    if "DFlash 2" in name:
        ModelChecks(decoder.spec, decoder.weights, decoder.shard).checks["convolution"].run()
