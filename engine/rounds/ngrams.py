"""An n-gram index for prompt lookup. It finds where the last few tokens of a text occurred before."""

import hashlib
from bisect import bisect_left
from collections.abc import Sequence
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

_BULK_TOKENS = 256  # This many new tokens or more are indexed as a sorted array, which is much cheaper.
_MIXER, _WORD = 0x9E3779B97F4A7C15, (1 << 64) - 1
_PLACE_BITS = 24  # An array entry's low bits are a position, and its other bits are the n-gram's hash.
_PLACE = (1 << _PLACE_BITS) - 1

# The sorted arrays, by a digest of their tokens, so that the choices of one prompt share an index.
_shared: WeakValueDictionary[bytes, NDArray[np.uint64]] = WeakValueDictionary()


class NgramIndex:
    """A text's tokens and, for each n-gram of the given lengths, the latest positions that follow it."""

    def __init__(self, lengths: Sequence[int], places: int, salt: str = "") -> None:
        """Keeps `places` positions per n-gram. Only texts with the same `salt` share sorted arrays."""
        self.tokens: list[int] = []
        self.indexed = 0  # tokens
        self._lengths, self._most, self._salt = tuple(sorted(lengths)), places, salt
        self._places: dict[int, tuple[int, ...]] = {}
        self._arrays: list[tuple[int, memoryview]] = []  # each array's offset, and its sorted entries

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        if _BULK_TOKENS <= len(self.tokens) - self.indexed < _PLACE // 2:
            self._index_in_bulk()
        else:
            self.catch_up(len(self.tokens))

    def catch_up(self, most: int) -> int:
        """Indexes up to `most` of the tokens that were appended to `tokens`, and returns how many."""
        start, tokens, places = self.indexed, self.tokens, self._places
        self.indexed = min(len(tokens), start + most)
        for end in range(start, self.indexed):
            for length in self._lengths:
                if length <= end:
                    key = hash(tuple(tokens[end - length : end]))
                    places[key] = (end, *places.get(key, ())[: self._most - 1])
        return self.indexed - start

    def forget(self, most: int) -> bool:
        """Frees up to `most` entries, since freeing millions at once is slow. False once none is left."""
        for _ in range(min(most, len(self._places))):
            self._places.popitem()
        return bool(self._places)

    def places(self, text: list[int], length: int) -> Sequence[int]:
        """Returns the positions after `text`'s last n-gram, latest first. Hash collisions add rare errors."""
        if length > len(text):
            return ()
        run = text[-length:]
        recent = self._places.get(hash(tuple(run)), ())
        if not self._arrays:
            return recent
        key, found = 0, list(recent)
        for token in reversed(run):
            key = (key + token + 1) * _MIXER & _WORD
        key >>= _PLACE_BITS
        for start, entries in self._arrays:
            at = bisect_left(entries, (key + 1) << _PLACE_BITS)
            if at and entries[at - 1] >> _PLACE_BITS == key:
                latest = entries[max(0, at - self._most) : at]
                found += [start + (entry & _PLACE) for entry in latest if entry >> _PLACE_BITS == key]
        return sorted(found, reverse=True)[: self._most]

    def _index_in_bulk(self) -> None:
        start = max(0, self.indexed - self._lengths[-1])
        tokens, first = np.array(self.tokens[start:], np.int64).view(np.uint64), self.indexed - start
        name = hashlib.sha256(repr((self._salt, self._lengths, first)).encode() + tokens.tobytes()).digest()
        if (entries := _shared.get(name)) is None:
            ends, keys, parts = np.arange(len(tokens), dtype=np.uint64), np.zeros_like(tokens), []
            for length in range(1, self._lengths[-1] + 1):
                keys[length:] = (keys[length:] + tokens[:-length] + np.uint64(1)) * np.uint64(_MIXER)
                if length in self._lengths:
                    parts.append((keys & np.uint64(_WORD - _PLACE) | ends)[max(first, length) :])
            entries = _shared[name] = np.sort(np.concatenate(parts))
        self._arrays.append((start, entries.data))
        self.indexed = len(self.tokens)
