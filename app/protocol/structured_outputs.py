"""The request models for structured output: vLLM's `structured_outputs` and OpenAI's `response_format`."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, Json, model_validator

from app.protocol.body import Body, Many

Schema = dict[str, Any] | Json[dict[str, Any]]


class StructuredOutputs(Body):
    """vLLM's `structured_outputs`. Every other way to ask for structured output is converted to this one."""

    model_config = ConfigDict(extra="forbid")

    json_schema: Schema | None = Field(default=None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: Many[str] | None = Field(default=None, min_length=1)
    grammar: str | None = None  # GBNF or Lark
    strict: bool = False  # If True, a schema keyword that cannot be enforced is refused.

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if sum(value is not None for name, value in self if name != "strict") != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self


class JsonSchema(Body):
    ignored_keys = frozenset({"name", "description", "type", "json_schema"})

    json_schema: dict[str, Any] = Field(default={}, alias="schema")
    strict: bool | None = None


class ResponseFormat(Body):
    ignored_keys = frozenset({"schema", "strict", "name"})  # These are llama-server's keys.

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("json_schema is missing")
        return self
