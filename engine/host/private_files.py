"""Creates files and folders that only their owner can read, whatever the umask, for data from requests."""

import errno
import os
import tempfile
from pathlib import Path

from engine.host.folders import write_whole

_FOLDER_MODE, _FILE_MODE = 0o700, 0o600


def make_private(path: Path) -> None:
    """Closes a file, or a folder and all that it holds, to other users. Links inside it are not followed.

    What belongs to another user, such as the root of a mounted volume, stays as it is.
    """
    try:
        path.chmod(_FOLDER_MODE if path.is_dir() else _FILE_MODE)
    except OSError as error:
        # Some file systems have no modes, and another process may have just removed the file.
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.EROFS, errno.ENOENT):
            raise
    if path.is_dir() and os.access(path, os.R_OK | os.X_OK):
        for child in path.iterdir():
            if not child.is_symlink():
                make_private(child)


def private_folder(path: Path) -> None:
    """Creates a private folder, or reuses one from an earlier run. Raises OSError if another user owns it."""
    path.mkdir(_FOLDER_MODE, parents=True, exist_ok=True)
    make_private(path)
    # Under /tmp, another user could have made it first. Some mounts give all files one owner, so the
    # owner is compared with that of a new file.
    with tempfile.TemporaryFile(dir=path) as probe:
        if os.fstat(probe.fileno()).st_uid != path.stat().st_uid:
            raise PermissionError(errno.EPERM, "It belongs to another user", str(path))


def write_private(path: Path, content: bytes) -> None:
    """Replaces a file atomically. Other users can never read it, even while it is being written."""

    def write(partial: Path) -> None:
        partial.touch(_FILE_MODE)
        make_private(partial)
        partial.write_bytes(content)

    write_whole(path, write)
