"""The probe by which `auto` decides between the native backend and vLLM."""

import re
from dataclasses import replace

import pytest

from engine.model.spec import Runtime
from engine.native import benchmark, probe
from engine.native.loading import load_target
from tests.support.models import spec_of


@pytest.mark.parametrize(("architecture", "is_mixture"), [("qwen3_5_text", False), ("gpt_oss", True)])
def test_a_few_layers_stand_for_the_whole_depth(tiny, monkeypatch, architecture, is_mixture):
    monkeypatch.setattr(probe, "_SECONDS", 0.0)
    monkeypatch.setattr(probe, "measure_bandwidth", lambda *_: 1e9)
    kinds = ["full_attention", "sliding_attention" if is_mixture else "linear_attention"] * 6
    spec, runtime = spec_of(tiny(architecture, num_hidden_layers=12, layer_types=kinds)), Runtime()
    result = probe.probe(spec, runtime)
    whole = benchmark.least_bytes(load_target(spec, runtime), 1, 0)
    assert result.floor_seconds * 1e9 == pytest.approx(whole, rel=0.25) and result.seconds > 0
    assert (result.is_mixture, result.kernel_faults) == (is_mixture, ())


def test_a_pass_may_take_twice_its_floor_and_a_mixtures_three_times():
    dense = probe.ProbeResult((), 0.0025, 0.001, is_mixture=False, layers=5)
    assert re.search(r"takes 2.5 ms .* takes 1.0 ms, .* limit is 2.2 ms", dense.fault)
    assert replace(dense, is_mixture=True).fault is replace(dense, seconds=0.0019).fault is None
    assert replace(dense, seconds=0.001, kernel_faults=("It differs.",)).fault == "It differs."


@pytest.mark.parametrize(
    ("ms", "floor_ms", "layers"), [(3.12, 1.32, 32), (1.2, 0.2, 28)], ids=["8B in 4 bits", "0.6B in FP8"]
)
def test_a_pass_of_small_weights_may_take_more_than_twice_its_floor(ms, floor_ms, layers):
    assert probe.ProbeResult((), ms / 1e3, floor_ms / 1e3, False, layers).fault is None
