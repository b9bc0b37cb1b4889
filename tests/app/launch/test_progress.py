"""What a start says."""

from types import SimpleNamespace

import pytest

from app.launch import progress
from engine.loader import download_progress, hub
from tests.support.hub import Hub


def test_each_stage_is_said_once_and_a_long_one_again(monkeypatch, capsys):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    stages = progress.StartupProgress()
    for clock.now, ready, lacking in [
        (0, None, ""),
        (1, [], ""),
        (2, [], "1 GPU"),
        (5, [], "1 GPU"),
        (6, [], ""),
        (8, ["Draft"], ""),
        (9, ["Draft"], ""),
        (30, ["Draft"], ""),
        (31, ["Draft", "Target"], ""),
        (33, ["Draft", "Target", "Router"], ""),
    ]:
        names = () if ready is None else ("Target", "Draft", "Router")
        stages.update({name: name in ready for name in names}, lacking)
    assert capsys.readouterr().err.splitlines() == [
        "Building the application.",
        "Loading the target and loading the proposers.",
        "Waiting for 1 GPU.",
        "Loading the target and loading the proposers.",
        "The proposers are ready (8 s).",
        "Still loading the target (30 s).",
        "The target is loaded (31 s).",
        "Timing the passes.",
        "The passes are timed (33 s).",
    ]


@pytest.mark.parametrize(
    ("free", "said"),
    [
        ({"CPU": 4}, "2 GPU (the cluster has 2, of which 0 free)"),
        ({"CPU": 4, "GPU": 2}, "nodes with room for 2 CPU, 2 GPU"),
    ],
)
def test_what_is_missing(free, said):
    assert progress.shortage([{"CPU": 1, "GPU": 1}] * 2, free, {"CPU": 4, "GPU": 2}) == said


@pytest.mark.parametrize(
    "download", [lambda: hub.locate("maker/model", ["w"]), lambda: hub.fetch("maker/model", "w")]
)
def test_a_download_logs_its_bytes(monkeypatch, tmp_path, download):
    lines = []
    monkeypatch.setattr(download_progress, "_EVERY_SECONDS", 0)
    monkeypatch.setattr(download_progress.logger, "info", lambda text, *values: lines.append(text % values))
    with Hub({"w": bytes(2_000_000)}).in_use(monkeypatch, tmp_path):
        download()
    assert any(line.startswith("Downloading ") and "2.00MB of 2.00MB" in line for line in lines), lines
