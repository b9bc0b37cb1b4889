"""Finds the folder for files that are cached across starts, and writes files atomically."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def user_cache() -> Path:
    """Returns Outrider's folder in the user's cache, which may be missing or read-only."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "outrider")


def cache_folder() -> Path:
    """Returns the user's cache folder, or a new temporary folder if the cache is not writable."""
    folder = user_cache()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(tempfile.mkdtemp(prefix="outrider-"))
    return folder if os.access(folder, os.W_OK) else Path(tempfile.mkdtemp(prefix="outrider-"))


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Writes a file atomically: an interruption leaves the old file or the new file, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        write(partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
