"""The base of the Responses and Messages renderers, which show an output as a series of content blocks."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import from_json

from app.api.output_buffer import OutputBuffer
from app.api.rendering import Json, Renderer, ResponseInfo, named_events
from app.api.usage import Usage
from app.chat.prepared_chat import PreparedChat
from app.parsers.deltas import ArgumentsDelta, CallStart, CallUnfinished, Delta, ReasoningDelta
from engine.errors import RequestError
from engine.requests.request import Ending, Generation

BlockKind = Literal["thought", "text", "call"]


@dataclass(slots=True)
class ContentBlock:
    index: int
    kind: BlockKind
    name: str = ""  # the function's name, in a tool call
    parts: list[str] = field(default_factory=list)
    cut_off: bool = False  # The block is incomplete. A tool call's arguments are then unterminated JSON.

    @property
    def text(self) -> str:
        """The reasoning, the text, or a tool call's JSON arguments."""
        return "".join(self.parts)


class BlockRenderer(Renderer):
    """Parses a generation's text into blocks. A subclass's `on_` methods yield its API's stream events."""

    def __init__(self, info: ResponseInfo, chat: PreparedChat, generation: Generation) -> None:
        self.info, self.usage = info, Usage([generation], 1, chat.count_reasoning)
        self.blocks: list[ContentBlock] = []
        self.ending: Ending | None = None
        self._parser = chat.new_parser()

    def body(self) -> Json:
        raise NotImplementedError

    def on_output(self) -> Iterator[Json]:
        """Runs for each engine output, after its usage is counted and before its text is parsed."""
        return iter(())

    def on_block_start(self, block: ContentBlock) -> Iterator[Json]:
        raise NotImplementedError

    def on_block_delta(self, block: ContentBlock, text: str) -> Iterator[Json]:
        raise NotImplementedError

    def on_block_end(self, block: ContentBlock) -> Iterator[Json]:
        raise NotImplementedError

    def on_finish(self) -> Iterator[Json]:
        raise NotImplementedError

    def on_error(self, error: RequestError) -> Iterator[Json]:
        raise NotImplementedError

    def whole(self, outputs: Mapping[int, OutputBuffer]) -> Json:
        for _ in self._parse(outputs[0]):
            pass
        return self.body()

    def events(self, outputs: Mapping[int, OutputBuffer]) -> Iterator[str]:
        return named_events(each for output in outputs.values() for each in self._parse(output))

    def closing(self, error: RequestError | None) -> Iterator[str]:
        return named_events(self.on_error(error) if error else self.on_finish())

    def _parse(self, output: OutputBuffer) -> Iterator[Json]:
        self.usage.add(0, output)
        yield from self.on_output()
        for delta in self._parser.add(output.text, output.ending is not None, output.cut_off):
            yield from self._add(delta)
        if output.ending:
            if not self.blocks:  # Clients index the first block without checking that there is one.
                yield from self._begin("text")
            self.ending, last = output.ending, self.blocks[-1]
            last.cut_off |= output.cut_off and last.kind != "call"
            yield from self._end()

    def _add(self, delta: Delta) -> Iterator[Json]:
        if isinstance(delta, CallStart):
            yield from self._begin("call", delta.name)
        elif isinstance(delta, CallUnfinished):
            self.blocks[-1].cut_off = True
        elif delta.text:
            kind: BlockKind = "thought" if isinstance(delta, ReasoningDelta) else "text"
            if not (isinstance(delta, ArgumentsDelta) or (self.blocks and self.blocks[-1].kind == kind)):
                yield from self._begin(kind)
            yield from self._grow(delta.text)

    def _begin(self, kind: BlockKind, name: str = "") -> Iterator[Json]:
        if self.blocks:
            yield from self._end()
        self.blocks.append(ContentBlock(len(self.blocks), kind, name))
        yield from self.on_block_start(self.blocks[-1])

    def _grow(self, text: str) -> Iterator[Json]:
        self.blocks[-1].parts.append(text)
        yield from self.on_block_delta(self.blocks[-1], text)

    def _end(self) -> Iterator[Json]:
        block = self.blocks[-1]
        if block.kind == "call" and not (block.parts or block.cut_off):
            yield from self._grow("{}")
        yield from self.on_block_end(block)


def whole_arguments(call: ContentBlock) -> Json | None:
    """A tool call's parsed arguments, or None if they are unfinished or hold a number that is not finite."""
    try:
        arguments = None if call.cut_off else from_json(call.text, allow_inf_nan=False, cache_strings=False)
        json.dumps(arguments, allow_nan=False)  # The parser reads 1e999 as infinity.
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None
