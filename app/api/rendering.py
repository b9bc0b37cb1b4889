"""What an API's renderer does, and what all of them share."""

import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from app.api.backlog import Backlog
from app.api.slices import json_pieces
from engine.errors import RequestError

Json = dict[str, Any]


class Renderer(Protocol):
    """Shows one response, whole or as a stream's events. Outputs come by the index of their generation.

    Events are made only as they are read, and each call's are read before the next call's.
    """

    def whole(self, outputs: Mapping[int, Backlog]) -> Json: ...

    def opening(self) -> Iterator[str]: ...

    def events(self, outputs: Mapping[int, Backlog]) -> Iterator[str]: ...

    def keep_alive(self) -> Iterator[str]:
        """What a stream sends when it has been silent, so that no client or proxy gives it up."""

    def closing(self, error: RequestError | None) -> Iterator[str]: ...


@dataclass(frozen=True, slots=True)
class Head:
    """What is known of a response before its first token."""

    id: str
    model: str
    warnings: Sequence[str] = ()
    created: int = field(default_factory=lambda: int(time.time()))

    def shown_warnings(self) -> Json:
        return {"warnings": list(dict.fromkeys(self.warnings))} if self.warnings else {}


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def event(data: Json, heading: str = "") -> Iterator[str]:
    """In ASCII, since some clients end a line at Unicode's separators too."""
    return json_pieces(data, f"{heading}data: ", "\n\n", ascii_only=True)


def named_events(events: Iterator[Json]) -> Iterator[str]:
    for data in events:
        yield from event(data, f"event: {data['type']}\n")
