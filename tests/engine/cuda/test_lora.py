"""LoRA adapters and weight updates in the Triton kernels and the graphs' fixed buffers."""

import pytest
import torch

pytest.importorskip("triton")

from engine.cache.batch import Span
from engine.cache.block_table import BlockTable
from engine.cache.kv_cache import KVCache
from engine.cuda.decoder import GraphDecoder
from engine.cuda.matmul.lora import PANEL_WIDTH
from engine.cuda.startup.lora_check import check_lora
from engine.cuda.weight_format import TritonFormat
from engine.loader.lora import read_adapter
from engine.model.spec import Runtime
from engine.native.loading import ModelLoader
from engine.native.weight_update import WeightUpdater
from engine.nn.adapters import AdapterStore, add_lora_tables
from engine.nn.parameters import parameters
from tests.engine.cuda.small_models import DEVICE, DTYPE, ON_A_GPU
from tests.support.adapters import peft_logits, trained_adapter
from tests.support.models import random_prompts, spec_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from what padding rows hold
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 160}


def opened(model, quantization=None):
    loader = ModelLoader(spec := spec_of(model), Runtime(device=DEVICE.type, cpu_kernels=False))
    loader.dtype, loader.format = DTYPE, TritonFormat(DEVICE, DTYPE, quantization)
    return loader.open(spec)


def test_adapters_share_a_pass_with_pefts_logits_and_the_bits_that_each_has_alone(tiny, tmp_path):
    pytest.importorskip("peft")
    model, (text,) = tiny(**SMALL), random_prompts(1, 6, 6)
    paths = [
        trained_adapter(model, tmp_path / "a", r=20),
        trained_adapter(model, tmp_path / "b", 1, target_modules=["v_proj"]),
    ]
    weights = (loader := opened(model)).load()
    add_lora_tables(weights, 2, 32, PANEL_WIDTH, DTYPE)
    cache = KVCache(loader.spec, loader.shard, 4, DTYPE, DEVICE, has_adapters=True)
    decoder, store = GraphDecoder(loader.spec, weights, cache, loader.shard, 32), AdapterStore(weights, 32)
    if ON_A_GPU:
        decoder.capture()
    for slot, adapter in enumerate(map(read_adapter, paths)):
        store.add(adapter)
        store.load(slot, adapter.id)
    pool, tables = cache.empty_pool(), [BlockTable(lora_slot=slot) for slot in (-1, 0, 1)]
    assert all(pool.admit(table, text) for table in tables)
    cache.flush()
    together = decoder.forward([Span(text, table.blocks, 0, 6, (), 1) for table in tables])
    for logits, table, path in zip(together, tables, [None, *paths], strict=True):
        assert torch.equal(decoder.forward([Span(text[-1:], table.blocks, 5, 6, (), 1)])[0], logits)
        torch.testing.assert_close(
            logits.cpu(), peft_logits(model, path, text)[-1], atol=0.1 if ON_A_GPU else 1e-4, rtol=0
        )
    assert len(together.unique(dim=0)) == 3
    check_lora(weights.sublayers[0].inner.qkv)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_an_update_reaches_stacked_experts_and_moves_no_tensor(tiny, quantization):
    weights, expected = (opened(tiny("gpt_oss", seed=seed), quantization).load() for seed in (0, 1))
    addresses, updater = [each.data_ptr() for each in parameters(weights)], WeightUpdater(weights)
    values, differs = updater.prepare(opened(tiny("gpt_oss", seed=1), quantization), True, keeps=True)
    assert differs and len(values) < len(addresses)  # An expert's own tensors are views of its stack.
    updater.commit(values)
    assert [each.data_ptr() for each in parameters(weights)] == addresses
    assert all(map(torch.equal, parameters(weights), parameters(expected)))
