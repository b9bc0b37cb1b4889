"""Counts the tokens that an answer spent on thinking."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate

from app.api.reasoning import Phase, Thinking


def count_reasoning_tokens(
    tokens: Sequence[int], spell: Callable[[int], bytes], thinking: Thinking | None, phase: Phase
) -> int:
    """Those that begin between the thinking's markers. `phase` is the one in which the answer starts."""
    if not thinking or (phase == "answering" and not thinking.anywhere):
        return 0
    spellings = list(map(spell, tokens))
    starts = list(accumulate(map(len, spellings), initial=0))[:-1]
    opening, closing = re.escape(thinking.opening), re.escape(thinking.closing)
    openings = [r"\A" if phase == "thinking" else rf"\A\s*{opening}", *[opening] * thinking.anywhere]
    thoughts = re.finditer(
        rf"(?s)(?:{'|'.join(openings)})(.*?)(?:{closing}|\Z)".encode(), b"".join(spellings)
    )
    return sum(bisect_left(starts, each.end(1)) - bisect_left(starts, each.start(1)) for each in thoughts)
