"""Prints a command's result, so that a full disk does not lose it."""

import io
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout

from engine.errors import ConfigError


def print_result(show: Callable[[], None]) -> None:
    """If standard output cannot be written, the result goes to standard error, and ConfigError is raised."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Its encoding may lack "±", or a name's letters.
    try:
        show()
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at exit.
        with redirect_stdout(sys.stderr):
            show()
        raise ConfigError(f"The result cannot be written to standard output: {error.strerror}.") from None
