"""Finds the markup that a chat template puts around messages, to rewrite one model's chat as another's.

A draft is sent tokens, not messages. So both templates are rendered with placeholder messages, and the text
between the same two roles in each is taken to be equivalent.
"""

import re
from collections.abc import Mapping
from typing import Any

from engine.model.spec import ModelSpec

Markup = dict[tuple[str, str], str]  # the template's text between messages, by the roles before and after it
Rewrite = tuple[str, str]  # a pattern in the target's prompt, and the draft's text for it

_START, _ANSWER = "start", "answer"
_CONTENT, _DATE = "\ue000", "\ue001"  # private-use characters, which no template contains
_ANY_DATE = "{% macro strftime_now(format) %}" + _DATE + "{% endmacro %}"  # The date will change.
_CHATS = (("user",), ("user", "assistant", "user"), ("system", "user"))
_VARIANTS: tuple[dict[str, Any], ...] = ({}, {"enable_thinking": False}, {"enable_thinking": True})
# This plain markup serves a draft that has no chat template, or whose template lacks a role.
_TRANSCRIPT: Markup = {
    (_START, "system"): "",
    (_START, "user"): "User: ",
    ("system", "user"): "\n\nUser: ",
    ("assistant", "user"): "\n\nUser: ",
    ("user", "assistant"): "\n\nAssistant:\n",
    ("user", _ANSWER): "\n\nAssistant:\n",
}


def rewrites(target: Any, draft: Any) -> list[Rewrite]:
    """Rewrites from the target's markup to the draft's, in the order to try them. None includes BOS."""
    start = start_of_text(target)
    markers = [name for name, token in target.get_added_vocab().items() if name.strip() and token != start]
    found: dict[tuple[bool, str], str] = {}
    for variables in _VARIANTS:
        theirs = _markup(target, variables, _ANY_DATE)
        ours = _TRANSCRIPT | _with_system(_markup(draft, variables))
        # What a prompt has past the assistant's usual header, such as `<think>`, is the start of the answer.
        if (header := theirs.get(("user", "assistant"))) and theirs["user", _ANSWER].startswith(header):
            del theirs["user", _ANSWER]
        for roles, text in theirs.items():
            if any(marker in text for marker in markers):  # Plain words could be part of a message.
                found.setdefault((roles[0] == _START, text), ours[roles])
    return [
        (r"\A" * first + re.escape(text).replace(_DATE, ".{0,40}?"), found[first, text])
        for first, text in sorted(found, key=lambda key: (key[0], len(key[1])), reverse=True)
    ]


def start_of_text(tokenizer: Any) -> int | None:
    """The BOS token, if texts really begin with it. Some tokenizers name one that they never add."""
    token: int | None = tokenizer.bos_token_id
    used = tokenizer.encode("")[:1] == [token] or "bos_token" in str(tokenizer.chat_template)
    return token if used else None


def end_of_turn(tokenizer: Any, model: ModelSpec) -> int | None:
    """The EOS token that the chat template puts after an assistant's message."""
    after = _markup(tokenizer, {}).get(("assistant", "user"), "")
    ends = sorted(token for token in model.eos_token_ids if token < model.vocab_size)
    named = {token for name, token in tokenizer.get_added_vocab().items() if name in after}
    return max(ends, key=lambda token: (token in named, token == tokenizer.eos_token_id), default=None)


def _with_system(markup: Markup) -> Markup:
    """If the template refuses system messages, puts the system message at the start of the user's."""
    opening = markup.get((_START, "user"))
    return markup if opening is None else {(_START, "system"): opening, ("system", "user"): "\n\n"} | markup


def _markup(tokenizer: Any, variables: Mapping[str, Any], preamble: str = "") -> Markup:
    markup: Markup = {}
    start = "" if start_of_text(tokenizer) is None else tokenizer.bos_token
    for roles in _CHATS if tokenizer.chat_template else ():
        messages = [{"role": role, "content": _CONTENT} for role in roles]
        try:
            template = preamble + tokenizer.get_chat_template()
            text = tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=True, **variables
            )
        except Exception:  # A template can raise anything for a chat that it does not allow.
            continue
        parts = text.removeprefix(start).split(_CONTENT)
        if len(parts) == len(roles) + 1:
            for before, after, part in zip((_START, *roles), (*roles, _ANSWER), parts, strict=True):
                markup.setdefault((before, after), part)
    return markup
