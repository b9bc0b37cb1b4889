"""The speedup under a schema, and on free text: python -m tests.benchmarks.structured URL"""

import sys
import time
from collections import Counter

import httpx

from tests.support.server import Client

SUBJECTS = [
    "the planet Mars",
    "Marie Curie",
    "the game of chess",
    "the river Nile",
    "the violin",
    "honey bees",
]
TEXT = {"type": "string"}
FIELDS = {"name": TEXT, "category": TEXT, "summary": TEXT, "facts": {"type": "array", "items": TEXT}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
KINDS = {
    "free text": ("", {}),
    "schema": (
        " Answer in JSON.",
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    ),
}


def main(url):
    server, tokens, seconds = Client(), Counter(), Counter()
    server.http = httpx.Client(base_url=url, timeout=600, trust_env=False)
    for number, subject in enumerate(SUBJECTS):
        for kind, (demand, fields) in KINDS.items():
            chat = [
                {
                    "role": "user",
                    "content": f"Give the name, category, a summary and some facts of {subject}.{demand}",
                }
            ]
            for depth in (0, "auto")[:: 1 if number % 2 else -1]:
                stream = server.stream(
                    chat, max_tokens=56, speculation={"num_speculative_tokens": depth}, **fields
                )
                next(stream)
                began = time.perf_counter()
                tokens[kind, depth] += list(stream)[-1]["usage"]["completion_tokens"] - 1
                seconds[kind, depth] += time.perf_counter() - began
    for kind in KINDS:
        plain, speculative = (tokens[kind, depth] / seconds[kind, depth] for depth in (0, "auto"))
        print(
            f"{kind}: {plain:.1f} tokens/s plain, {speculative:.1f} speculative, {speculative / plain:.2f}x"
        )


if __name__ == "__main__":
    main(sys.argv[1])
