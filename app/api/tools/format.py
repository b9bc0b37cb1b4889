"""What every format of tool calls can do: write a call, read one, and state its grammar."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from app.api.cursor import Cursor, Reading
from app.api.lark import Lark
from app.api.tools.parameters import Schema

EXAMPLE_CALL = "NAME", {"ARGUMENT": "VALUE"}  # shown to a model whose template knows no tools


class Calls(Protocol):
    """Where a format puts the calls that it reads."""

    parameters: Mapping[str, Schema]  # of each function that may be called

    def call(self, name: str) -> None: ...

    def arguments(self, text: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ToolFormat(ABC):
    """Calls are written as: the first opening, `lead`, the calls with `between` between them, `after`."""

    signs: tuple[str, ...]  # patterns that its chat templates all have
    openings: tuple[str, ...]  # any after the first include `lead`; with none, calls replace the text
    lead: str = ""
    between: str  # empty if a turn has only one call
    after: str = ""
    preludes: tuple[str, ...] = ("",)  # what a model may write before the opening
    ends: tuple[str, ...] = ()  # tokens with which the model waits for the results

    # Reading is more lenient than writing.
    lead_pattern: str = r"\s*"
    closing_pattern: str = ""  # after each call
    next_pattern: str | None = None  # before a further call that has no opening of its own

    def is_in(self, template: str) -> bool:
        return all(re.search(sign, template) for sign in self.signs)

    def write(self, name: str, arguments: Any) -> str:
        """A call as the model would write it."""
        return "".join([*self.openings[:1], self.lead, self.body(name, arguments), self.after])

    @property
    def markup(self) -> str:
        return "".join([self.write(*EXAMPLE_CALL), self.between, *self.openings])

    @abstractmethod
    def body(self, name: str, arguments: Any) -> str:
        """One call, without what the format puts around its calls."""

    @abstractmethod
    def rule(self, name: str, schema: Schema, lark: Lark) -> str:
        """The grammar of a body."""

    @abstractmethod
    def read(self, cursor: Cursor, calls: Calls) -> Reading[bool]:
        """Reads a body. If it is no call, `calls` gets nothing and the cursor may be anywhere."""


def send(calls: Calls, name: Any, arguments: Any) -> bool:
    """Passes on a call that has been read whole, if it is one."""
    if not (isinstance(name, str) and name in calls.parameters and isinstance(arguments, dict)):
        return False
    if arguments == EXAMPLE_CALL[1]:
        return False
    calls.call(name)
    calls.arguments(json.dumps(arguments, ensure_ascii=False))
    return True
