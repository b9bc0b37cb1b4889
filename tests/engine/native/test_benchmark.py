"""The benchmark on random weights."""

import pytest
from click.testing import CliRunner

from app.cli.bench_engine import bench_engine
from engine.model.spec import Runtime
from engine.native.benchmark import Load, dense_shape, time_loads


def floor_bytes(quantization):
    spec, runtime = dense_shape(1, 256, 512, 4, 4, 64), Runtime(dtype="bfloat16", quantization=quantization)
    (timing,) = time_loads(spec, runtime, [Load(1, 1, 1)], bandwidth=1.0, seconds=0)
    return timing.floor_seconds


@pytest.mark.parametrize(("quantization", "bits"), [("int8", 8.5), ("int4", 4.5), ("Q6_K", 6.5625)])
def test_the_floor_counts_quantised_bytes(quantization, bits):
    assert floor_bytes(quantization) / floor_bytes(None) == pytest.approx(bits / 16, rel=0.1)


def test_the_command_refuses_two_quantizations():
    result = CliRunner().invoke(bench_engine, ["--int8", "--quantization", "q4_k"])
    assert result.exit_code == 2 and "--int8 contradicts --quantization Q4_K" in result.output
