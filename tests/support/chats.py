"""Chats on a maker's template with no model: how an answer is read, and what its grammar allows."""

import functools
import itertools
import json
import re
from types import SimpleNamespace

from app.chat.chat_format import ChatFormat
from app.chat.prepared_chat import prepare
from app.chat.prompt_tokenizer import PromptTokenizer
from app.config.server import ServerConfig
from app.parsers.deltas import ArgumentsDelta, CallStart, CallUnfinished, ReasoningDelta, TextDelta
from app.protocol.requests import ChatBody
from engine.grammar.matcher import GrammarCompiler
from tests.support.models import byte_tokenizer

QUESTION = [{"role": "user", "content": "?"}]


def markers(format):
    """Those of a chat format's markers that a maker's tokenizer may have as tokens."""
    tools = "".join([format.tools.markup, *format.tools.preludes, *format.tools.ends]) if format.tools else ""
    found = re.findall(
        r"<[^<>\s=]+>|\[/?[A-Z_]+\]", tools + (format.thinking.markup if format.thinking else "")
    )
    return sorted(set(found) - {"</parameter>", "</function>"})


def chat_format(template, **config):
    files = SimpleNamespace(
        chat_template=template, special_tokens_map={"bos_token": "<s>", "eos_token": "</s>"}
    )
    return ChatFormat.of(files, ServerConfig(model="m", **config), {})


class Chats:
    """`tokens` says what the markers are to the tokenizer: "text", "added" or "special"."""

    def __init__(self, template, tokens="text", **config):
        self.format, self.tokenizer = chat_format(template, **config), byte_tokenizer()
        if tokens != "text":
            add = self.tokenizer.add_special_tokens if tokens == "special" else self.tokenizer.add_tokens
            add(markers(self.format))
        self._size, self._end = self.tokenizer.get_vocab_size(), self.tokenizer.token_to_id("</s>")
        spec = SimpleNamespace(max_model_len=1 << 16, vocab_size=self._size, eos_token_ids={self._end})
        self.prompts = PromptTokenizer(self.tokenizer, self.format, spec)

    def prepare(self, messages=QUESTION, **fields):
        return prepare(ChatBody(messages=messages, **fields), self.prompts)

    def allows(self, chat, answer):
        """Token by token, through the masks that the target would get."""
        matcher, tokens = (
            self._grammars.matcher(chat.grammar),
            [*self.tokenizer.encode(answer).ids, self._end],
        )
        for at, token in enumerate(tokens):
            matcher.follow(tokens[:at])
            if not matcher.mask()[token // 8] >> token % 8 & 1:
                return False
        return True

    @functools.cached_property
    def _grammars(self):
        return GrammarCompiler(self.tokenizer, self._size, [self._end])


class Cut(str):
    """The arguments of a call that ended as unfinished. They equal no plain string."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return isinstance(other, Cut) and str(self) == str(other)

    def __ne__(self, other):
        return not self == other

    def __repr__(self):
        return f"Cut({str(self)!r})"


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def read(chat, answer, size, cut_off=False):
    """The thinking, the text, and each call's name and arguments. `size` may be a function that draws one.

    It also checks the reader's contract: a call's arguments are whole JSON exactly if it is not unfinished.
    """
    reader, said, calls, previous = chat.new_parser(), {ReasoningDelta: "", TextDelta: ""}, [], None
    sizes, at = iter(size, None) if callable(size) else itertools.repeat(size), 0
    while at < len(answer):
        start, at = at, at + next(sizes)
        for piece in reader.add(answer[start:at], at >= len(answer), cut_off and at >= len(answer)):
            if isinstance(piece, CallStart):
                calls.append((piece.name, ""))
            elif isinstance(piece, ArgumentsDelta | CallUnfinished):
                assert isinstance(previous, CallStart | ArgumentsDelta)
                name, arguments = calls.pop()
                calls.append((name, Cut(arguments) if piece == CallUnfinished() else arguments + piece.text))
            else:
                said[type(piece)] += piece.text
            previous = piece
    assert all(is_json(arguments) != isinstance(arguments, Cut) for _, arguments in calls), calls
    return said[ReasoningDelta], said[TextDelta], calls


def read_at_every_size(chat, answer):
    whole = read(chat, answer, len(answer))
    for size in range(1, len(answer)):
        assert read(chat, answer, size) == whole, size
    return whole
