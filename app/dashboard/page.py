"""Assembles the dashboard into one HTML document, with a content security policy for its own script."""

import base64
import hashlib
from importlib.resources import files

# Joined into one script in this order. `page` comes last, since it starts the others.
_SCRIPTS = "text tables feed figures findings proposers rounds breakdowns curve learning page"


def load_page() -> tuple[str, dict[str, str]]:
    """Returns the HTML, and the headers to send with it."""
    style = _read("page.css")
    script = "\n".join(['"use strict";', *(_read(f"{name}.js") for name in _SCRIPTS.split())])
    html = (
        _read("page.html")
        .replace("<style></style>", f"<style>{style}</style>")
        .replace("<script></script>", f"<script>{script}</script>")
    )
    policy = (
        f"default-src 'none'; connect-src 'self'; img-src data:; style-src {_digest(style)}; "
        f"script-src {_digest(script)}"
    )
    return html, {"Content-Security-Policy": policy}


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
