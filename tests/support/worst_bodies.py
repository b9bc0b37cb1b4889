"""The costliest bodies that the limits allow, and some just past them. Each is made when it is wanted."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass

from app.api.translated_body import MAX_ITEMS
from app.chat.prompt_tokenizer import MAX_TOKENS
from app.http.preprocess_pools import MAX_BODY_BYTES
from app.protocol.body import MAX_CONTAINERS, MAX_FRACTIONS, MAX_VALUES
from app.protocol.requests import (
    MAX_CHOICES,
    MAX_MESSAGES,
    MAX_PROMPT_TOKENS,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TOOLS,
)

COMPLETE, CHAT, RESPOND, MESSAGE = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
COUNT = f"{MESSAGE}/count_tokens"
HELLO = [{"role": "user", "content": "a"}]
TEXT_BYTES, OBJECTS, KEYS = MAX_BODY_BYTES - 1000, MAX_CONTAINERS - 100, MAX_VALUES // 2 - 100


@dataclass(frozen=True)
class Worst:
    route: str
    body: Callable[[], dict]
    at_once: int = 1

    def content(self):
        return json.dumps({"max_tokens": 1} | self.body(), separators=(",", ":")).encode()


def keys(count, value=0):
    return dict.fromkeys(map("k{:x}".format, range(count)), value)


def ids(count):
    return random.Random(count).choices(range(100), k=count)


def calling(*arguments):
    calls = [{"function": {"name": "f", "arguments": each}} for each in arguments]
    return {"messages": [*HELLO, {"role": "assistant", "tool_calls": calls}, *HELLO]}


def tools(properties):
    schema = {"type": "object", "properties": keys(properties, {"type": "string"})}
    return [{"type": "function", "name": f"f{n}", "parameters": schema} for n in range(MAX_TOOLS)]


def worst_bodies(context):
    words, empty = {"type": "text", "text": "a"}, {"role": "user", "content": ""}
    copied = min(context - 1, MAX_PROMPT_TOKENS // MAX_CHOICES)
    stops = [f"{n:a>{MAX_STOP_LENGTH}}" for n in range(MAX_STOPS)]
    return {
        "600,000 unknown keys": Worst(COMPLETE, lambda: {"prompt": "a", "speculation": keys(600_000)}),
        "270,000 messages": Worst(CHAT, lambda: {"messages": HELLO * 270_000}),
        "8 MiB of empty lists": Worst(CHAT, lambda: {"messages": HELLO, "a": [[]] * (TEXT_BYTES // 3)}),
        "the most unknown keys": Worst(COMPLETE, lambda: {"prompt": "a", "speculation": keys(KEYS)}),
        "the most wrong biases": Worst(COMPLETE, lambda: {"prompt": "a", "logit_bias": keys(KEYS, "a")}),
        "the most messages": Worst(CHAT, lambda: {"messages": HELLO * MAX_MESSAGES}),
        "the most messages, 8 at once": Worst(CHAT, lambda: {"messages": HELLO * MAX_MESSAGES}, 8),
        "1,000 messages, 64 at once": Worst("/tokenize", lambda: {"messages": [empty] * 1000}, 64),
        "the most keys in a message": Worst(CHAT, lambda: {"messages": [HELLO[0] | keys(KEYS)]}),
        "the most calls": Worst("/tokenize", lambda: calling(*["{}"] * (OBJECTS // 3))),
        "the most lists in arguments": Worst("/tokenize", lambda: calling(str([[]] * OBJECTS))),
        "the most blocks": Worst(COUNT, lambda: {"messages": [empty | {"content": [words] * (KEYS // 3)}]}),
        "the most turns": Worst(MESSAGE, lambda: {"messages": [empty | {"content": [words]}] * MAX_ITEMS}),
        "the most tools": Worst(RESPOND, lambda: {"input": "a", "tools": tools(200)}),
        "the most metadata, streamed": Worst(
            RESPOND,
            lambda: {
                "input": "a",
                "stream": True,
                "metadata": {"a": [1e-300 / 3] * MAX_FRACTIONS + [[0] * 3] * 90_000},
            },
        ),
        "the most choices in a grammar": Worst(
            COMPLETE, lambda: {"prompt": "a", "guided_choice": [*keys(2 * KEYS)]}
        ),
        "the largest schema": Worst(
            COMPLETE, lambda: {"prompt": "a", "guided_json": {"properties": keys(OBJECTS, {})}}
        ),
        "8 MiB of text, 4 at once": Worst(COMPLETE, lambda: {"prompt": "a b." * (TEXT_BYTES // 4)}, 4),
        "8 MiB of prediction": Worst(
            COMPLETE, lambda: {"prompt": "a", "prediction": {"content": "a b." * (TEXT_BYTES // 4)}}
        ),
        "the most token ids": Worst(COMPLETE, lambda: {"prompt": ids(MAX_PROMPT_TOKENS)}),
        "the most to tokenize": Worst(
            "/tokenize", lambda: {"prompt": "a b." * min(MAX_TOKENS // 4, context), "return_token_strs": True}
        ),
        "the most to detokenize": Worst("/detokenize", lambda: {"tokens": ids(MAX_TOKENS)}),
        "the most copies of a prompt": Worst(
            COMPLETE,
            lambda: {"prompt": ids(copied), "n": MAX_CHOICES, "echo": True, "return_token_ids": True},
        ),
        "the most stop strings": Worst(
            COMPLETE, lambda: {"prompt": "a", "n": MAX_CHOICES, "stop": stops, "max_tokens": 50}
        ),
    }
