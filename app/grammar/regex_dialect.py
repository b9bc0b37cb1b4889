"""Rewrites a schema's regexes for llguidance, and loosens those with features that it lacks."""

import re

_PIECE = re.compile(
    r"""
    (?P<set> \[\^\] | \[ (?:\\.|[^\]\\])* \]? )
    | (?P<reference> \\[1-9k] | \(\?P= )
    | (?P<assertion> \(\?<?[=!] )
    | \\[pPux]\{\w*(?:=\w*)?\} | \{\d+(?:,\d*)?\} | \\. | .
    """,
    re.VERBOSE | re.DOTALL,
)
_SPELLED_OTHERWISE = {"[^]": r"[\s\S]", r"\Z": "$", r"\A": "^", r"\0": r"\x00", "{": r"\{"}


def loosened(pattern: str) -> tuple[str | None, str | None]:
    """Returns a pattern that matches at least as much (None for any text), and any feature it dropped."""
    kept, lost, depth = [], None, 0  # `depth` counts the open groups of a look-around.
    for match in _PIECE.finditer(pattern):
        piece = match[0]
        if depth or match["assertion"]:
            depth += piece.startswith("(") - (piece == ")")
            lost = "look-around"
        elif match["reference"]:
            return None, "back-reference"
        elif piece in (r"\b", r"\B"):
            lost = "word boundary"
        elif match["set"] and piece != "[^]" and "[:" not in piece:  # In llguidance, a bare [ nests a set.
            kept.append("[" + re.sub(r"\\.|\[", lambda inner: inner[0].rjust(2, "\\"), piece[1:]))
        else:
            kept.append(_SPELLED_OTHERWISE.get(piece, piece))
    return (pattern, None) if depth else ("".join(kept), lost)
