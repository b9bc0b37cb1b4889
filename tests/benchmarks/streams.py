"""Streaming clients that cost little, since they share the server's cores."""

import asyncio
import json
import time
from dataclasses import dataclass


@dataclass
class Stream:
    first: float  # when its first chunk came
    last: float
    tokens: int
    chunks: int
    drafts: int
    accepted: int

    @property
    def rounds(self):
        """After the first token. Each gives one token that was not an accepted guess."""
        return self.tokens - 1 - self.accepted


async def _stream(port, body):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
    writer.write(
        b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(content), content)
    )
    received, first = bytearray(), None
    while b"data: [DONE]" not in received[-64:]:
        piece = await reader.read(1 << 16)
        received += piece
        assert piece and received.startswith(b"HTTP/1.1 200"), received[-500:]
        first = first or (time.perf_counter() if b"data: " in piece else None)
    last = time.perf_counter()
    writer.close()
    events = [line for line in received.splitlines() if line.startswith(b"data: {")]
    totals = json.loads(events[-1].removeprefix(b"data: "))
    counts = totals["metrics"]["speculative_decoding"]
    tokens = totals["usage"]["completion_tokens"]
    return Stream(
        first, last, tokens, len(events) - 1, counts["num_spec_steps"], counts["num_accepted_draft_tokens"]
    )


def wave(server, prompts, tokens, depth, seed=0, **sampling):
    """One stream for each prompt, all at once, at temperature 0.7."""
    fields = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0.7} | sampling
    fields["speculation"] = {"num_speculative_tokens": depth}

    async def main():
        bodies = (fields | {"prompt": list(prompt), "seed": seed + i} for i, prompt in enumerate(prompts))
        return await asyncio.gather(*(_stream(server.port, body) for body in bodies))

    return asyncio.run(main())
