"""Renders a chat template with transformers' Jinja environment, within limits on CPU time and output size."""

import time
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

RENDER_SECONDS = 3.0  # of CPU time
MOST_CHARACTERS = 32 << 20

_deadline = ContextVar("deadline", default=float("inf"))


def compile_template(source: str) -> None:
    """Compiles a template or raises Jinja's error. The limits go on transformers' cached environment."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _compile_jinja_template(source).environment
    environment.call, environment.concat = partial(_call, environment), _concat


def render(source: str, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    compile_template(source)
    before = _deadline.set(time.thread_time() + RENDER_SECONDS)
    try:
        return str(render_jinja_template([messages], chat_template=source, **variables)[0][0])
    finally:
        _deadline.reset(before)


def _call(environment: Any, /, *arguments: Any, **named: Any) -> Any:
    """Checks the deadline whenever a template calls `range`, a macro or a method."""
    _check_time()
    return type(environment).call(environment, *arguments, **named)


def _concat(pieces: Iterable[str]) -> str:
    kept, length = [], 0
    for piece in pieces:
        kept.append(piece)
        length += len(piece)
        if length > MOST_CHARACTERS:
            raise OverflowError(f"it writes more than {MOST_CHARACTERS:,} characters")
        if not len(kept) % 256:
            _check_time()
    return "".join(kept)


def _check_time() -> None:
    if time.thread_time() > _deadline.get():
        raise TimeoutError(f"it runs for more than {RENDER_SECONDS:g} s")
