"""The command for a real GPU, with tiny shapes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.benchmarks.gpu import packages
from tests.benchmarks.gpu.passes import QUANTISED_BATCHES

pytest.importorskip("triton")


def command(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "tests.benchmarks.gpu", "--tiny", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment,
        capture_output=True,
        text=True,
    )


def test_a_failing_test_hides_no_timing_and_nothing_imports_ray_or_vllm(tmp_path):
    for name in ("ray", "vllm"):
        (tmp_path / f"{name}.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    (tmp_path / "failing.py").write_text("def pytest_runtest_call():\n    assert False, 'planted'")
    done = command("-k", "smallest_bucket", PYTHONPATH=str(tmp_path), PYTEST_PLUGINS="failing")
    output = done.stdout
    summary = (
        r"overview: ok .*\nrounds: ok .*\npublished: ok .*\npasses: ok .*\ntests: FAILED .*\nquantised: ok "
    )
    assert re.search(summary, output), output + done.stderr
    assert done.returncode == 1 and "planted" in output and "1 failed" in output
    assert not (tmp_path / "imported").exists()

    assert re.search(r"reads \d+ GB/s", output) and "artificial" in output
    assert len(re.findall(r"^  .*: the same bits$", output, re.M)) == 4
    assert re.search(r"^target +1 +1 +1000 ", output, re.M) and re.search(
        r"^  \S+ +[\d.]+ +\d+%$", output, re.M
    )
    assert len(re.findall(r"^  whole pass +[\d.]+ +[\d.]+ +[\d.]+$", output, re.M)) == 2
    assert re.search(r"^  top_p and penalties( +[\d.]+){3}$", output, re.M)
    published = re.findall(r"^(\w+) +a prompt of 48 +[\d.]+$", output, re.M)
    assert published == ["dense", "hybrid", "mixture", "W8A8", "W4A16"]
    timed = re.findall(r"^(\w+) +1 +1 +\d+ +[\d.]+ +[\d.]+ +\d+%$", output, re.M)
    assert set(timed) == {"target", "draft", *published, *QUANTISED_BATCHES}
    assert {"FP8", "MXFP4", "Q4_K"} <= set(timed)
    rows = re.findall(r"^ +(\d+) +(plain|depth 3|auto) +(.*)$", output, re.M)
    cells = {(int(requests), mode): rest.split() for requests, mode, rest in rows}
    assert len(cells) == 6
    for requests in (1, 32):
        plain, fixed = cells[requests, "plain"], cells[requests, "depth 3"]
        assert (plain[1], *plain[-2:]) == ("1.00", "1.00", "-")
        assert 1 < float(fixed[-2]) < 4 and 0 < int(fixed[-1].rstrip("%")) < 100


def test_a_stage_is_ended_when_its_time_is_up():
    done = command("--only", "rounds", "--seconds", "0.1")
    assert done.returncode == 1 and "rounds: FAILED (out of time)" in done.stdout


def test_missing_packages_are_named_by_stage(monkeypatch):
    monkeypatch.setitem(sys.modules, "zmq", None)
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert packages.missing(["passes", "rounds"]) == ["llguidance", "pyzmq"]
    assert not packages.missing(["passes"])
