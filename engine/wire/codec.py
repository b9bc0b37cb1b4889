"""Encodes messages as msgpack. Only declared types can be decoded, so a peer cannot run code by a message."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, get_origin

import msgspec
import numpy as np

# An AssertionError comes from a tree or another value whose own invariants do not hold, a ValueError
# from a string that is not UTF-8, and a RecursionError from deep nesting.
UNREADABLE = (msgspec.DecodeError, AssertionError, ValueError, OverflowError, RecursionError)
# Encoding fails on a number of over 64 bits, a string with a lone surrogate, or an unsupported type.
UNWRITABLE = (OverflowError, ValueError, TypeError, NotImplementedError)


def _simplified(value: Any) -> Any:
    match value:
        case np.ndarray():
            return value.shape, np.ascontiguousarray(value, np.uint8).data.cast("B") if value.size else b""
        case np.generic():  # A proposer may put NumPy scalars in a tree.
            return value.item()
        case range():
            return value.start, value.stop
        case Mapping():
            return dict(value)
    raise NotImplementedError(f"{type(value).__name__} cannot be sent")


def _restored(kind: Any, value: Any) -> Any:
    kind = get_origin(kind) or kind
    if kind is np.ndarray:
        shape, data = value
        return np.frombuffer(data, np.uint8).reshape(shape)
    if kind is range:
        start, stop = value
        assert start >= 0
        return range(start, stop)
    if kind is Counter:
        return Counter(msgspec.convert(value, dict[int, int]))
    raise NotImplementedError(f"{kind} cannot be received")


encode = msgspec.msgpack.Encoder(enc_hook=_simplified).encode


def decoder(kinds: Any) -> Callable[[bytes], Any]:
    """Returns a function that decodes a message of these types, or raises one of `UNREADABLE`."""
    return msgspec.msgpack.Decoder(kinds, dec_hook=_restored).decode
