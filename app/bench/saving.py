"""Saves the reports and plots of `bench` and `tune`."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from engine.errors import ConfigError
from engine.host.folders import write_whole

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def save(content: bytes, path: Path, what: str) -> None:
    """Writes atomically, so a failure leaves an existing file unchanged."""
    try:
        if path.exists() and not path.is_file():  # A device or a pipe must not be replaced by a file.
            path.write_bytes(content)
        else:
            write_whole(path.resolve(), lambda to: to.write_bytes(content))
    except OSError as error:
        raise ConfigError(f"The {what} cannot be saved to {path}: {error.strerror}.") from None


def save_figure(figure: "Figure", path: Path) -> None:
    picture = io.BytesIO()
    try:
        figure.savefig(picture, format=path.suffix[1:] or "png", dpi=110)
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(f"The plot cannot be saved to {path}: {error}") from None
    save(picture.getvalue(), path, "plot")
