"""Where results are kept from one start to the next."""

import os
import tempfile
from pathlib import Path


def user_cache() -> Path:
    """It may not exist, and may not be writable."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "outrider")


def cache_folder() -> Path:
    """The user's cache, or a temporary folder if that cannot be written."""
    folder = user_cache()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(tempfile.mkdtemp(prefix="outrider-"))
    return folder if os.access(folder, os.W_OK) else Path(tempfile.mkdtemp(prefix="outrider-"))
