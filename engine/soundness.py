"""Checks that the values in a message from the wire are in range. Decoding has checked only their types.

The kernels index memory by token ids. These limits are wider than those that the HTTP API applies.
"""

from collections.abc import Collection

from engine.lessons import LESSON_TOKENS, TOP_TOKENS, Lesson
from engine.messages import Budget, Sampling, States, Step
from engine.tree import MAX_DEPTH

_LARGEST = 1 << 31
_NUMBER_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}


def sound_tokens(tokens: Collection[int], vocab_size: int = _LARGEST) -> bool:
    return not tokens or (min(tokens) >= 0 and max(tokens) < vocab_size)


def sound_sampling(s: Sampling) -> bool:
    amounts = s.temperature, s.top_p, s.top_k, s.min_p, s.presence_penalty, s.frequency_penalty
    return (
        all(abs(amount) < _LARGEST for amount in (*amounts, *(bias for _, bias in s.logit_bias)))
        and s.min_p >= 0
        and 0 < s.repetition_penalty < _LARGEST
        and sound_tokens([*s.stop_token_ids, *(token for token, _ in s.logit_bias)])
        and sound_tokens([s.logprobs or 0, s.prompt_logprobs or 0])
    )


def sound_budget(budget: Budget) -> bool:
    return 0 <= budget.depth <= MAX_DEPTH and 0 <= budget.rate <= 1


def sound_step(step: Step, vocab_size: int) -> bool:
    return sound_tokens([token for tree in step.trees.values() for token in tree.tokens], vocab_size) and all(
        0 < added.prompt_length <= len(added.tokens)
        and sound_tokens(added.tokens, vocab_size)
        and sound_sampling(added.sampling)
        for added in step.added
    )


def sound_lesson(lesson: Lesson, vocab_size: int, width: int | None) -> bool:
    """If `width` is given, the sample must have hidden states of that width."""
    length, states = len(lesson.tokens), lesson.states
    size = 4 * TOP_TOKENS * (length - lesson.prompt_length)
    return (
        0 < lesson.prompt_length < length <= LESSON_TOKENS
        and len(lesson.packed_tokens) == len(lesson.packed_logprobs) == size
        and sound_tokens([*lesson.tokens, lesson.top_tokens.min(), lesson.top_tokens.max()], vocab_size)
        and bool(((lesson.top_logprobs > -_LARGEST) & (lesson.top_logprobs < 0.01)).all())
        and sound_sampling(lesson.sampling)
        and lesson.sampling.cut_tokens >= 0
        and lesson.sampling.grammar is None
        and (_sound_states(states, length - 1, width) if states else width is None)
    )


def _sound_states(states: States, rows: int, width: int | None) -> bool:
    size = _NUMBER_BYTES.get(states.dtype)
    if size is None or states.data is None or list(states.lengths.values()) != [rows]:
        return False
    return states.data.shape == (rows, size * (width or max(1, states.data.size // rows // size)))
