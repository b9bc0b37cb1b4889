"""The interface of each API's response renderer, and the formatting of server-sent events."""

import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from app.api.lazy_json import json_pieces
from app.api.output_buffer import OutputBuffer
from engine.errors import RequestError

Json = dict[str, Any]


class Renderer(Protocol):
    """Formats one response: `whole` if it is not streamed, else `opening`, `events` and `closing` in turn.

    Outputs are keyed by their generation's index. The iterators are lazy, and the caller exhausts each one
    before it reads the next.
    """

    info: "ResponseInfo"
    shows_abort: bool = False  # whether its API has a finish reason for an answer that was aborted

    def whole(self, outputs: Mapping[int, OutputBuffer]) -> Json: ...

    def opening(self) -> Iterator[str]:
        return iter(())

    def events(self, outputs: Mapping[int, OutputBuffer]) -> Iterator[str]: ...

    def keep_alive(self) -> Iterator[str]:
        """What an idle stream sends, so that no client or proxy times it out."""

    def closing(self, error: RequestError | None) -> Iterator[str]: ...


@dataclass(slots=True)
class ResponseInfo:
    """What is known of a response before its first token."""

    id: str
    model: str
    system_fingerprint: str  # of the weights that are expected, and then of those that made the last tokens
    warnings: Sequence[str] = ()
    created: int = field(default_factory=lambda: int(time.time()))

    def shown_warnings(self) -> Json:
        return {"warnings": list(dict.fromkeys(self.warnings))} if self.warnings else {}


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def event(data: Json, heading: str = "") -> Iterator[str]:
    """One server-sent event. It is ASCII, since some clients also end a line at Unicode's line separators."""
    return json_pieces(data, f"{heading}data: ", "\n\n", ascii_only=True)


def named_events(events: Iterable[Json]) -> Iterator[str]:
    for data in events:
        yield from event(data, f"event: {data['type']}\n")
