"""Small disks that really fill up."""

import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def small_disk(folder, options):
    """Mounts a tmpfs with these options, such as `size=4k` or `ro`, on a new folder."""
    folder.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], capture_output=True
    ).returncode:
        pytest.skip("mounting a disk needs root")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
