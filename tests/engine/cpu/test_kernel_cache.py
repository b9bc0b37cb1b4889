"""The cache of compiled kernels."""

import ctypes

import pytest

from engine.cpu import library
from tests.support.disks import small_disk
from tests.support.logs import captured

_COMMAND = ["cc", "-shared", "-fPIC"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[: len(whole) // 3],
        lambda whole: b"",
        lambda whole: whole[:999] + bytes(len(whole) - 999),
    ],
    ids=["cut", "empty", "zeroed"],
)
def test_a_damaged_library_is_compiled_again_and_a_whole_one_is_not(monkeypatch, tmp_path, damage):
    (tmp_path / "decoder.c").write_text("int panel_width(void) { return 16; }")
    monkeypatch.setattr(library, "_SOURCES", tmp_path)
    arguments = _COMMAND, library._stem(_COMMAND), tmp_path / "cache"
    first = library._compile(*arguments)
    whole = first.read_bytes()
    first.write_bytes(damage(whole))
    again = library._compile(*arguments)
    assert len(again.read_bytes()) == len(whole) and again.read_bytes() != damage(whole)
    assert ctypes.CDLL(str(again)).panel_width() == 16
    written = again.stat().st_ino
    assert library._compile(*arguments).stat().st_ino == written
    assert list(again.parent.iterdir()) == [again]


@pytest.fixture
def load(monkeypatch, tmp_path, caplog):
    """Loads a library that has the kernels' size functions alone. Its fallback folder is `tmp`."""
    source = "int panel_width(void) { return 16; } int tile_rows(void) { return 16; }"
    (tmp_path / "decoder.c").write_text(source)
    monkeypatch.setattr(library, "_SOURCES", tmp_path)
    monkeypatch.setattr(library, "_SPARE_FOLDERS", ())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    with captured(caplog):
        yield lambda: library.load_kernels.__wrapped__("float32")


@pytest.mark.parametrize(
    ("options", "cause"),
    [("size=4k", "No space left on device"), ("ro", "Read-only file system"), ("noexec", "failed to map")],
)
def test_a_cache_that_cannot_hold_the_kernels_is_named_and_they_are_built_elsewhere(
    load, tmp_path, caplog, options, cause
):
    (tmp_path / "tmp").mkdir()
    with small_disk(tmp_path / "cache", options):
        assert load().lib.tile_rows() == 16
    assert f"cannot be kept in {tmp_path}/cache/outrider/kernels-" in caplog.text and cause in caplog.text
    assert "C compiler" not in caplog.text and not list((tmp_path / "tmp").iterdir())


def test_a_full_temporary_folder_matters_only_if_the_cache_is_full_too(load, tmp_path, caplog):
    with small_disk(tmp_path / "tmp", "size=4k"):
        with small_disk(tmp_path / "cache", "size=4k"):
            assert load() is None
        assert caplog.text.count("No space left on device") == 2 and "C compiler" not in caplog.text
        assert load().panel_width == 16


def test_a_compiler_that_fails_is_still_blamed(load, tmp_path, caplog):
    (tmp_path / "decoder.c").write_text("#error no OpenMP here")
    assert load() is None
    assert "need a C compiler" in caplog.text and "no OpenMP here" in caplog.text
