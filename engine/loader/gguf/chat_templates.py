"""Adapts a GGUF file's chat templates, so that a chat begins with BOS as it does in llama.cpp.

llama.cpp strips BOS from a template's output and lets the tokenizer add it, so a file may rely on either.
Outrider tokenizes a chat without adding special tokens, so the template must write BOS.
"""

import re
from typing import Any

_BEGINS_WITH_BOS = re.compile(r"\{\{-?\s*bos_token\s*-?\}\}")


def templates_of(stated: dict[str, Any], bos: str | None) -> str | dict[str, str] | None:
    """`bos` is the token that begins every text, if there is one."""
    key = "tokenizer.chat_template"
    texts = {
        own: with_bos(text, bos) for own, text in stated.items() if own == key or own.startswith(f"{key}.")
    }
    named = {own.removeprefix(f"{key}."): text for own, text in texts.items() if own != key}
    if named and key in texts:
        return {"default": texts[key]} | named
    return named or texts.get(key)


def with_bos(template: str, bos: str | None) -> str:
    """Changes a template so that its output begins with exactly one BOS, and is otherwise the same."""
    if not (bos and template) or _BEGINS_WITH_BOS.match(template):
        return template
    # Jinja drops the line break after a comment or a statement, so the template still begins a line.
    if "bos_token" not in template and bos not in template:
        return "{{ bos_token }}{# #}\n" + template
    # The template may write BOS for some chats only. Jinja would have dropped its last line break.
    body = re.sub(r"\r?\n\Z", "", template)
    return (
        "{% set whole_chat %}\n" + body + "{{ '' }}{% endset %}"
        "{% if not whole_chat.startswith(bos_token) %}{{ bos_token }}{% endif %}{{ whole_chat }}"
    )
