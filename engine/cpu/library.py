"""Compiles the CPU kernels for this machine on first use, and loads them."""

import errno
import functools
import hashlib
import os
import platform
import re
import shlex
import subprocess
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import cffi
import torch

from engine.cache.block_table import BLOCK_TOKENS
from engine.host.folders import user_cache
from engine.logs import logger

_SOURCES = Path(__file__).parent / "kernels"
_API = _SOURCES / "api.h"
# Torch gives addresses as integers. Declaring data pointers to cffi as integers saves a cast for each tensor.
_DATA_POINTER = re.compile(r"(const )?\b(void|char|float|int32_t|int64_t|Span) \*")
_FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
_SPARE_FOLDERS = ("/tmp", "/dev/shm", "/var/tmp")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EIO)
_NO_COMPILER = "The CPU kernels need a C compiler with OpenMP; using slower torch code (%s)"
_REMEDY = "XDG_CACHE_HOME chooses another folder."


class CpuKernels:
    """The compiled kernels for one dtype, in which unquantised weights and the KV cache are stored.

    `lib` has the functions and constants of `api.h`, and releases the GIL during a call. A C structure does
    not keep alive what it points to, so the caller must hold on to those tensors and structures.
    """

    def __init__(self, path: Path) -> None:
        # Parsing the declarations is slow, so only a process that loads the kernels does it.
        self.ffi = cffi.FFI()
        self.ffi.cdef(_DATA_POINTER.sub("uintptr_t ", _API.read_text()).replace(", *", ", "))
        self.lib = self.ffi.dlopen(str(path))
        self.panel_width: int = self.lib.panel_width()
        self.tile_rows: int = self.lib.tile_rows()
        self.staging_slack: int = self.lib.STAGING_SLACK


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@functools.cache
def load_kernels(numbers: str, extra_flags: tuple[str, ...] = ()) -> CpuKernels | None:
    """Warns and returns None if the kernels cannot be built. Callers then use torch."""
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


def _load(command: list[str]) -> CpuKernels | None:
    """Uses the user's cache folder, or else builds in a temporary folder for this process alone."""
    stem, failures = _stem(command), []
    try:
        return CpuKernels(_compile(command, stem, user_cache()))
    except OSError as error:
        failures.append(_failure(error, user_cache() / f"{stem}.so"))
    for parent in dict.fromkeys([os.environ.get("TMPDIR") or "/tmp", *_SPARE_FOLDERS]):
        try:
            # A loaded library keeps working after its file is deleted.
            with tempfile.TemporaryDirectory(prefix="outrider-", dir=parent) as folder:
                kernels = CpuKernels(_compile(command, stem, Path(folder)))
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
    cause = str(error).partition(".  Additionally")[0]  # cffi adds that a search of the system failed too.
    return f"{path} ({error.strerror or cause})"


def _stem(command: list[str]) -> str:
    # The compiler's macros name its version and this CPU's features, so machines that share a cache
    # folder never load a library with instructions that they lack.
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    sources = "".join(path.read_text() for path in sorted(_SOURCES.glob("*.[ch]")))
    digest = hashlib.sha256(repr((command, sorted(macros.splitlines()), sources)).encode())
    return f"kernels-{digest.hexdigest()[:20]}"


def _compile(command: list[str], stem: str, folder: Path) -> Path:
    """Raises OSError if the folder is at fault, and CalledProcessError if the compiler is."""
    for path in folder.glob(f"{stem}-*.so"):
        with suppress(OSError):  # Another process may remove the file first.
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
    """The name holds a checksum, since loading a damaged library kills the process and raises nothing."""
    return f"{stem}-{zlib.crc32(library.read_bytes()):08x}.so"


def _run(command: list[str], **variables: str) -> str:
    environment = {**os.environ, "LC_ALL": "C", **variables}  # Disk errors are recognised in English.
    return subprocess.run(command, check=True, capture_output=True, text=True, env=environment).stdout
