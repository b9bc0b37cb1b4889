"""What an API's renderer does, and what all of them share."""

import json
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from engine.errors import RequestError
from engine.rounds.request import Output

Json = dict[str, Any]


class Renderer(Protocol):
    """Shows one response, whole or as a stream's events. Outputs come by the index of their generation."""

    def whole(self, outputs: Mapping[int, Output]) -> Json: ...

    def opening(self) -> str: ...

    def events(self, outputs: Mapping[int, Output]) -> str: ...

    def closing(self, error: RequestError | None) -> str: ...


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


def event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def named_event(data: Json) -> str:
    return f"event: {data['type']}\n{event(data)}"
