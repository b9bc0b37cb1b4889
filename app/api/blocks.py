"""An answer as blocks that begin, grow and end in turn, as the Responses and Messages APIs show it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import from_json

from app.api.backlog import Backlog
from app.api.chat import Chat
from app.api.pieces import Arguments, Call, Piece, Thought, Unfinished
from app.api.rendering import Head, Json, named_events
from app.api.usage import Usage
from engine.errors import RequestError
from engine.rounds.request import Ending, Generation

Kind = Literal["thought", "text", "call"]


@dataclass(slots=True)
class Block:
    index: int
    kind: Kind
    name: str = ""  # of a call's function
    parts: list[str] = field(default_factory=list)
    cut_off: bool = False  # The arguments of such a call are unterminated JSON.

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.parts)


class BlockRenderer:
    """A subclass gives the events of each moment, and the whole body."""

    def __init__(self, head: Head, chat: Chat, generation: Generation) -> None:
        self.head, self.usage = head, Usage([generation], 1, chat.count_reasoning)
        self.blocks: list[Block] = []
        self.ending: Ending | None = None
        self._reader = chat.reader()

    def body(self) -> Json:
        raise NotImplementedError

    def started(self) -> Iterator[Json]:
        raise NotImplementedError

    def heard(self) -> Iterator[Json]:
        """An output has come and has been counted, and its blocks follow."""
        return iter(())

    def waiting(self) -> Json:
        """An event that says nothing new."""
        raise NotImplementedError

    def begun(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        raise NotImplementedError

    def ended(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def finished(self) -> Iterator[Json]:
        raise NotImplementedError

    def failed(self, error: RequestError) -> Iterator[Json]:
        raise NotImplementedError

    def whole(self, outputs: Mapping[int, Backlog]) -> Json:
        for _ in self._read(outputs[0]):
            pass
        return self.body()

    def opening(self) -> Iterator[str]:
        return named_events(self.started())

    def events(self, outputs: Mapping[int, Backlog]) -> Iterator[str]:
        return named_events(each for output in outputs.values() for each in self._read(output))

    def keep_alive(self) -> Iterator[str]:
        return named_events(iter([self.waiting()]))

    def closing(self, error: RequestError | None) -> Iterator[str]:
        return named_events(self.failed(error) if error else self.finished())

    def _read(self, output: Backlog) -> Iterator[Json]:
        self.usage.add(0, output)
        yield from self.heard()
        for piece in self._reader.add(output.text, output.ending is not None, output.cut_off):
            yield from self._add(piece)
        if output.ending:
            if not self.blocks:  # clients look for the first block without asking whether there is one
                yield from self._begin("text")
            self.ending, last = output.ending, self.blocks[-1]
            last.cut_off |= output.cut_off and last.kind != "call"
            yield from self._end()

    def _add(self, piece: Piece) -> Iterator[Json]:
        if isinstance(piece, Call):
            yield from self._begin("call", piece.name)
        elif isinstance(piece, Unfinished):
            self.blocks[-1].cut_off = True
        elif piece.text:
            kind: Kind = "thought" if isinstance(piece, Thought) else "text"
            if not (isinstance(piece, Arguments) or (self.blocks and self.blocks[-1].kind == kind)):
                yield from self._begin(kind)
            yield from self._grow(piece.text)

    def _begin(self, kind: Kind, name: str = "") -> Iterator[Json]:
        if self.blocks:
            yield from self._end()
        self.blocks.append(Block(len(self.blocks), kind, name))
        yield from self.begun(self.blocks[-1])

    def _grow(self, text: str) -> Iterator[Json]:
        self.blocks[-1].parts.append(text)
        yield from self.grown(self.blocks[-1], text)

    def _end(self) -> Iterator[Json]:
        block = self.blocks[-1]
        if block.kind == "call" and not (block.parts or block.cut_off):
            yield from self._grow("{}")
        yield from self.ended(block)


def whole_arguments(call: Block) -> Json | None:
    """None if the call is unfinished, or has a number that JSON cannot hold. No part of it is then used."""
    try:
        arguments = None if call.cut_off else from_json(call.text, allow_inf_nan=False, cache_strings=False)
        json.dumps(arguments, allow_nan=False)  # 1e999 is read as infinity
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None
