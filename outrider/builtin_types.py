"""Turns what scripts pass, such as NumPy's numbers and arrays, into the values that JSON has."""

import os
from collections.abc import Mapping, Sequence, Set
from typing import Any


def to_builtin(value: Any) -> Any:
    """A value of an unknown type is returned unchanged, and the JSON encoder then refuses it."""
    if hasattr(value, "tolist"):  # NumPy, pandas and torch all have this.
        value = value.tolist()
    if isinstance(value, str | bytes | int | float | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {to_builtin(key): to_builtin(each) for key, each in value.items()}
    if isinstance(value, Sequence | Set):
        return [each if type(each) is int else to_builtin(each) for each in value]
    return value
