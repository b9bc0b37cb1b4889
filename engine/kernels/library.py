"""Compiles the CPU kernels for this machine on first use, and loads them."""

import ctypes
import errno
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import zlib
from contextlib import suppress
from ctypes import c_char_p, c_int, c_int64, c_void_p
from pathlib import Path

from engine.folders import user_cache
from engine.logs import logger
from engine.model.blocks import BLOCK_TOKENS

_SOURCES = Path(__file__).parent
_FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
_SPARE_FOLDERS = ("/tmp", "/dev/shm", "/var/tmp")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EIO)
_NO_COMPILER = "The CPU kernels need a C compiler with OpenMP; using slower torch code (%s)"
_REMEDY = "XDG_CACHE_HOME chooses another folder."


class Kernels:
    """The compiled library for one format of numbers, which plain weights and the KV cache are stored in."""

    def __init__(self, path: Path) -> None:
        library = ctypes.CDLL(str(path))
        self.panel_width: int = library.panel_width()
        self.tile_rows: int = library.tile_rows()
        self.staging_slack: int = library.staging_slack()
        self.forward, self.linear, self.pack = library.forward, library.linear, library.pack
        self.forward.argtypes = [c_void_p, c_void_p, c_int, c_int]
        self.linear.argtypes = [c_void_p, c_void_p, c_int, c_void_p, c_void_p, c_int]
        self.pack.argtypes = [c_void_p, c_int, c_int, c_void_p, c_int]
        self.pack_blocks, self.expand = library.pack_blocks, library.expand
        self.pack_blocks.argtypes = [c_int, c_void_p, c_int, c_int, c_void_p, c_int]
        self.expand.argtypes = [c_void_p, c_int, c_void_p, c_int, c_void_p]
        self.best, self.delta_rule = library.best, library.delta_rule
        self.delta_rule.argtypes = [c_void_p, c_int]
        self.best.argtypes = [c_void_p, c_int64, c_int, c_int, c_char_p, c_int, c_void_p, c_void_p, c_int]


@functools.cache
def load_kernels(numbers: str, extra_flags: tuple[str, ...] = ()) -> Kernels | None:
    """None, with a warning, where they cannot be built: callers then use torch."""
    native = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
    command = [
        *shlex.split(os.environ.get("CC", "cc")),
        *_FLAGS,
        native,
        f"-DNUMBERS={numbers.upper()}",
        f"-DBLOCK={BLOCK_TOKENS}",
        *extra_flags,
    ]
    try:
        return _load(command)
    except subprocess.CalledProcessError as error:
        logger.warning(_NO_COMPILER, error.stderr or error)
    except OSError as error:
        logger.warning(_NO_COMPILER, error)
    return None


def _load(command: list[str]) -> Kernels | None:
    """From the user's cache, or else built in any folder that takes them, for this process alone."""
    stem, failures = _stem(command), []
    try:
        return Kernels(_compile(command, stem, user_cache()))
    except OSError as error:
        failures.append(_failure(error, user_cache() / f"{stem}.so"))
    for parent in dict.fromkeys([os.environ.get("TMPDIR") or "/tmp", *_SPARE_FOLDERS]):
        try:
            # A library that is loaded outlives its file.
            with tempfile.TemporaryDirectory(prefix="outrider-", dir=parent) as folder:
                kernels = Kernels(_compile(command, stem, Path(folder)))
        except OSError as error:
            failures.append(_failure(error, Path(parent)))
        else:
            logger.warning(
                "The CPU kernels cannot be kept in %s, so each start compiles them again. %s",
                *(failures[0], _REMEDY),
            )
            return kernels
    logger.warning(
        "The CPU kernels cannot be built in %s, so slower torch code runs. %s", " or ".join(failures), _REMEDY
    )
    return None


def _failure(error: OSError, path: Path) -> str:
    return f"{path} ({error.strerror or error})"


def _stem(command: list[str]) -> str:
    # The compiler's macros name its version and this CPU's features, so a cache folder that
    # unlike machines share never hands one of them instructions that it lacks.
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    sources = "".join(path.read_text() for path in sorted(_SOURCES.glob("*.[ch]")))
    digest = hashlib.sha256(repr((command, sorted(macros.splitlines()), sources)).encode())
    return f"kernels-{digest.hexdigest()[:20]}"


def _compile(command: list[str], stem: str, folder: Path) -> Path:
    """Raises OSError if the folder is at fault, and CalledProcessError if the compiler is."""
    for path in folder.glob(f"{stem}-*.so"):
        with suppress(OSError):  # another process may remove it first
            if path.name == _checked_name(stem, path):
                return path
            logger.warning("%s is damaged, and is made again.", path)
            path.unlink()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, f"{stem}.so")
        logger.info("Compiling the CPU kernels into %s.", folder)
        try:
            # The compiler's own temporary files go there too, so that only this one disk matters.
            _run([*command, str(_SOURCES / "decoder.c"), "-o", str(built), "-lm"], TMPDIR=scratch)
        except subprocess.CalledProcessError as error:
            if code := next((code for code in _DISK_ERRORS if os.strerror(code) in error.stderr), None):
                raise OSError(code, os.strerror(code)) from None
            raise
        return built.replace(folder / _checked_name(stem, built))


def _checked_name(stem: str, library: Path) -> str:
    """It holds a checksum, since loading a damaged library kills the process and raises nothing."""
    return f"{stem}-{zlib.crc32(library.read_bytes()):08x}.so"


def _run(command: list[str], **variables: str) -> str:
    environment = {**os.environ, "LC_ALL": "C", **variables}  # Its messages are searched for a disk's errors.
    return subprocess.run(command, check=True, capture_output=True, text=True, env=environment).stdout
