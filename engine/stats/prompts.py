"""Detects the prompts of random tokens that load generators send, on which no drafter can do well."""

from collections.abc import Sequence

TEXT, RANDOM = "text", "random"
_FEWEST, _MOST = 48, 256


def prompt_kind(prompt: Sequence[int], vocab_size: int) -> str:
    """Real text repeats tokens, and uses many of the frequent tokens at the start of a vocabulary."""
    tokens = prompt[-_MOST:]  # A chat template's tokens are mostly at the start.
    if len(tokens) < _FEWEST:
        return TEXT
    distinct_by_chance = vocab_size * (1 - (1 - 1 / vocab_size) ** len(tokens))
    frequent = sum(token < vocab_size // 20 for token in tokens) / len(tokens)
    return RANDOM if len(set(tokens)) > 0.88 * distinct_by_chance and frequent < 0.35 else TEXT
