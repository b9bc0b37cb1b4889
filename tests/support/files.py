"""Who may read the files that a test has had written."""

import os
from contextlib import contextmanager


@contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


def open_to_others(folder):
    """The folder and those of its contents that give any right to the group or to others."""
    return [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077]
