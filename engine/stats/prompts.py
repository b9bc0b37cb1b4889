"""Tells the random tokens that load generators send from text."""

from collections.abc import Sequence

TEXT, RANDOM = "text", "random"
_FEWEST, _MOST = 48, 256


def prompt_kind(prompt: Sequence[int], vocab_size: int) -> str:
    """Text repeats itself, and draws much on the frequent tokens with which a vocabulary begins."""
    tokens = prompt[-_MOST:]  # a chat template mostly comes before
    if len(tokens) < _FEWEST:
        return TEXT
    distinct_by_chance = vocab_size * (1 - (1 - 1 / vocab_size) ** len(tokens))
    frequent = sum(token < vocab_size // 20 for token in tokens) / len(tokens)
    return RANDOM if len(set(tokens)) > 0.88 * distinct_by_chance and frequent < 0.35 else TEXT
