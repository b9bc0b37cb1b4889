"""A GGUF file's chat templates, made to begin a chat as llama.cpp does.

llama.cpp takes BOS off the start of what a template writes, and lets the tokenizer add it. So a file may
leave it to either. Here a chat gets no token from the tokenizer, and so the template must write it.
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
    """The template writes what it wrote before, after exactly one BOS."""
    if not (bos and template) or _BEGINS_WITH_BOS.match(template):
        return template
    # Jinja drops the line break after a comment or a statement, so the template still begins a line.
    if "bos_token" not in template and bos not in template:
        return "{{ bos_token }}{# #}\n" + template
    # It may write BOS for some chats only. Jinja would have dropped its last line break.
    body = re.sub(r"\r?\n\Z", "", template)
    return (
        "{% set whole_chat %}\n" + body + "{{ '' }}{% endset %}"
        "{% if not whole_chat.startswith(bos_token) %}{{ bos_token }}{% endif %}{{ whole_chat }}"
    )
