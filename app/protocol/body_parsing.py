"""Parses a request body's bytes into its pydantic model, after checking that the JSON is not too large."""

from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import from_json

from app.protocol.body import Body, JsonBudget
from app.protocol.errors import invalid_field
from engine.errors import RequestError

B = TypeVar("B", bound=Body)


def read_body(raw: bytes, kind: type[B]) -> B:
    """pydantic's parser refuses deep nesting, NaN and lone surrogates, all of which `json` accepts."""
    JsonBudget("The body", kind.extra_values).spend(raw)
    # Strings are not cached: a cached key would outlive the body, and pin a 1 MiB arena of Python's heap.
    try:
        parsed = from_json(raw.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise RequestError("The body must be a JSON object.")
    try:
        return kind.model_validate(parsed)
    except ValidationError as error:
        raise invalid_field(error.errors()) from None
