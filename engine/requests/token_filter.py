"""Applies a request's `allowed_token_ids` and `bad_words`, as masks like those of a grammar."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np


def only(token: int) -> bytes:
    """The mask that allows one token. The target takes the bits past a mask's end as zero."""
    return (1 << token).to_bytes(token // 8 + 1, "little")


class TokenFilter:
    """Computes one request's bitmask of allowed tokens. If `allowed` is empty, only bad words limit it."""

    def __init__(self, allowed: Collection[int], bad_words: Sequence[Sequence[int]], vocab_size: int) -> None:
        # As in vLLM, a bad word's last token is forbidden where the answer ends with the word's other tokens.
        self._last_tokens: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for *prefix, last in bad_words:
            self._last_tokens[tuple(prefix)].append(last)
        bits = np.full(vocab_size, not allowed)
        bits[list(allowed)] = True
        bits[self._last_tokens.pop((), [])] = False
        self._usual = np.packbits(bits, bitorder="little").tobytes()
        self._lengths = sorted(set(map(len, self._last_tokens)))

    def mask(self, tokens: Sequence[int], prompt_length: int, path: Sequence[int]) -> bytes:
        """Returns the bitmask of the tokens that may follow `tokens` and then the draft tokens `path`."""
        start = max(prompt_length, len(tokens) - max(self._lengths, default=0))
        ending = (*tokens[start:], *path)
        forbidden = [last for length in self._lengths for last in self._last_tokens.get(ending[-length:], ())]
        if not forbidden:
            return self._usual
        mask = bytearray(self._usual)
        for token in forbidden:
            mask[token // 8] &= ~(1 << token % 8)
        return bytes(mask)
