"""The one place where the bytes of a user's file become text."""

import gzip
import io
import logging
from pathlib import Path
from typing import IO

from engine.errors import ConfigError

_log = logging.getLogger(__name__)
_WITHOUT_BOM = ("utf-8", "windows-1252")  # The encodings of a file with no byte order mark, in order.
_EMPTY_FILES = {"\ufeff".encode(name) for name in ("utf-8", "utf-16le", "utf-16be", "utf-32le", "utf-32be")}
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # It warns of replacements, which `decode` refuses.


class TextError(ConfigError):
    """A file cannot be read as text. The message, which is for the user, names the file."""


def read_text(path: str | Path) -> str:
    try:
        raw = Path(path).expanduser().read_bytes()
    except (OSError, RuntimeError, ValueError) as error:
        raise TextError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    return decode(raw, str(path))


def decode(raw: bytes, name: str) -> str:
    """Leaves line ends as they are. `name` says in messages where the bytes are from."""
    from bs4 import UnicodeDammit  # Imported late, since most processes read no user's file.

    if not raw or raw in _EMPTY_FILES:  # The library takes an empty result for a failure.
        return ""
    found = UnicodeDammit(raw, user_encodings=_WITHOUT_BOM)
    text, bom = found.unicode_markup or "", found.detector.sniffed_encoding
    # If these encodings do not fit, the library guesses another or replaces bytes. Both would misread.
    exact = found.original_encoding in ([bom] if bom else _WITHOUT_BOM)
    if not exact or found.contains_replacement_characters or "\0" in text:
        raise TextError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if found.original_encoding != (bom or "utf-8"):
        _log.warning("%s is not UTF-8, and is read as Windows-1252. If it is not, save it as UTF-8.", name)
    return text


def text_stream(stream: io.BufferedReader | gzip.GzipFile) -> IO[str]:
    """Decodes a log lazily, since it may be larger than memory. A damaged line does not hide the rest."""
    from bs4.dammit import EncodingDetector

    _, bom = EncodingDetector.strip_byte_order_mark(stream.peek(4)[:4])
    return io.TextIOWrapper(stream, bom or "utf-8", errors="replace")
