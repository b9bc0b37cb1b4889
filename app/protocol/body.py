"""The base class of the pydantic request models, and the limits on the JSON of a request body."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from engine.errors import RequestError

MAX_CONTAINERS = 1 << 17  # objects and lists
MAX_VALUES = 1 << 19  # values of any type, and keys
# Floats and very long integers are slow to serialise again, in a prompt or a response.
MAX_FRACTIONS = 1 << 15
MAX_DIGITS = 400
_MOST_CHECKED_KEYS = 64
_DIGITS_ALIKE = bytes.maketrans(b"123456789E", b"000000000e")

T = TypeVar("T")
# A list whose validation stops at the first bad item, or a long list could make one error for each item.
Many = Annotated[list[T], Field(fail_fast=True)]


class Body(BaseModel):
    """A request body, or an object inside one. It can list the keys that it ignored, for a warning."""

    model_config = ConfigDict(allow_inf_nan=False)
    extra_values: ClassVar[int] = 0  # allowed beyond MAX_VALUES, in a body that can hold token ids
    ignored_keys: ClassVar[frozenset[str]] = frozenset()  # known keys that are ignored without a warning

    @model_validator(mode="before")
    @classmethod
    def _count_keys(cls, values: Any) -> Any:
        """Bounds the errors, as each forbidden key makes one. Python code here also lets the GIL switch."""
        return _counted(values, _MOST_CHECKED_KEYS) if cls.model_config.get("extra") == "forbid" else values

    def unknown_keys(self, given: Mapping[str, Any]) -> Iterator[str]:
        """Yields the keys of `given` that no field reads. It looks into nested objects, but not lists."""
        names = field_names(type(self))
        for key, value in given.items():
            if key in names:
                if isinstance(part := getattr(self, names[key]), Body) and isinstance(value, dict):
                    yield from (f"{key}.{inner}" for inner in part.unknown_keys(value))
            elif value is not None and key not in self.ignored_keys:
                yield key


@functools.cache
def field_names(kind: type[Body]) -> dict[str, str]:
    """Maps each JSON key to the name of the field that reads it."""
    return {field.alias or name: name for name, field in kind.model_fields.items()}


# A model class, or a function that chooses a class and validates with it.
BodyValidator = type[Body] | Callable[[dict[str, Any]], Body]


def by_type(kinds: Mapping[str | None, BodyValidator], other: type[Body] | str) -> BeforeValidator:
    """Validates an object as the model for its `type`. `other` is the fallback model, or why to refuse."""

    def read(value: Any) -> Body:
        if not isinstance(value, dict):
            raise ValueError("must be an object")
        kind = value.get("type")
        if isinstance(kind, str | None) and kind in kinds:
            reader: Any = kinds[kind]
            body: Body = getattr(reader, "model_validate", reader)(value)
            return body
        if isinstance(other, str):
            raise ValueError(f"the type {kind!r:.80} is not supported: {other}")
        return other.model_validate(value)

    return BeforeValidator(read)


def most_keys(limit: int) -> BeforeValidator:
    """Limits a dict's size before its entries are validated. `max_length` would check only afterwards."""
    return BeforeValidator(lambda values: _counted(values, limit))


def _counted(values: Any, limit: int) -> Any:
    if isinstance(values, dict) and len(values) > limit:
        raise ValueError(f"should have at most {limit} keys, not {len(values)}")
    return values


class JsonBudget:
    """Counts JSON's values before parsing, since the parser holds the GIL and turns `{},` into 70 bytes."""

    def __init__(self, subject: str, extra_values: int = 0) -> None:
        self._subject, self._most_values = subject, MAX_VALUES + extra_values
        self._containers = self._values = self._fractions = 0

    def spend(self, text: bytes) -> None:
        unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._check(unescaped.count(b'"') // 2, MAX_VALUES, "keys and values")
        syntax = b"".join(unescaped.split(b'"')[::2]).translate(_DIGITS_ALIKE)
        containers = syntax.count(b"{") + syntax.count(b"[")
        self._containers += containers
        self._values += containers + syntax.count(b",") + syntax.count(b":")
        self._fractions += max(syntax.count(b"."), syntax.count(b"0e"))
        self._check(self._containers, MAX_CONTAINERS, "objects and lists")
        self._check(self._values, self._most_values, "keys and values")
        self._check(self._fractions, MAX_FRACTIONS, "numbers with a fraction or an exponent")
        if b"0" * (MAX_DIGITS + 1) in syntax:
            raise RequestError(f"{self._subject} may hold no number of more than {MAX_DIGITS} digits.")

    def _check(self, count: int, limit: int, things: str) -> None:
        if count > limit:
            raise RequestError(f"{self._subject} may hold at most {limit} {things}.")
