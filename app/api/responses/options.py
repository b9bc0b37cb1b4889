"""The text and reasoning options of a Responses request, which an input item may also change."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from app.protocol.body import Body


class TextFormat(Body):
    model_config = ConfigDict(extra="allow")
    ignored_keys = frozenset({"name", "description"})

    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    ignored_keys = frozenset({"verbosity"})

    format: TextFormat | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.format and self.format.type == "json_schema" and self.format.json_schema is None:
            raise ValueError("format.schema is missing")
        return self


class ReasoningOptions(Body):
    ignored_keys = frozenset({"summary"})

    effort: str | None = Field(default=None, max_length=32)
