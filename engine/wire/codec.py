"""Messages as bytes. Only the listed types can be decoded, so a peer cannot make a reader run code."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Generic, TypeVar, get_origin

import msgspec
import numpy as np

T = TypeVar("T")

# An AssertionError comes from a tree or another value whose own invariants do not hold, a ValueError
# from a string that is not UTF-8, and a RecursionError from deep nesting.
UNREADABLE = (msgspec.DecodeError, AssertionError, ValueError, OverflowError, RecursionError)
# A number of more than 64 bits, a string with a lone surrogate, or a value of a type that is not listed.
UNWRITABLE = (OverflowError, ValueError, TypeError, NotImplementedError)


def _simplified(value: Any) -> Any:
    match value:
        case np.ndarray():
            return value.shape, np.ascontiguousarray(value, np.uint8).data.cast("B") if value.size else b""
        case np.generic():  # a proposer may well put these in a tree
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


class Reader(Generic[T]):
    def __init__(self, kinds: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(kinds, dec_hook=_restored)

    def __call__(self, data: bytes) -> T:
        message: T = self._decoder.decode(data)
        return message
