"""Checks that the values in a message from the wire are in range. Decoding has checked only their types.

The kernels index memory by token ids. These limits are wider than those that the HTTP API applies.
"""

from collections.abc import Collection

from engine.messages import Budget, HiddenStates, Sampling, Step
from engine.samples import SAMPLE_TOKENS, TOP_TOKENS, TrainingSample
from engine.tree import MAX_DEPTH

_LARGEST = 1 << 31
_NUMBER_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}


def valid_tokens(tokens: Collection[int], vocab_size: int = _LARGEST) -> bool:
    return not tokens or (min(tokens) >= 0 and max(tokens) < vocab_size)


def valid_sampling(s: Sampling) -> bool:
    amounts = s.temperature, s.top_p, s.top_k, s.min_p, s.presence_penalty, s.frequency_penalty
    return (
        all(abs(amount) < _LARGEST for amount in (*amounts, *(bias for _, bias in s.logit_bias)))
        and s.min_p >= 0
        and 0 < s.repetition_penalty < _LARGEST
        and valid_tokens([*s.stop_token_ids, *(token for token, _ in s.logit_bias)])
        and valid_tokens([s.logprobs or 0, s.prompt_logprobs or 0])
    )


def valid_budget(budget: Budget) -> bool:
    return 0 <= budget.depth <= MAX_DEPTH and 0 <= budget.rate <= 1


def valid_step(step: Step, vocab_size: int) -> bool:
    return valid_tokens([token for tree in step.trees.values() for token in tree.tokens], vocab_size) and all(
        0 < added.prompt_length <= len(added.tokens)
        and valid_tokens(added.tokens, vocab_size)
        and valid_sampling(added.sampling)
        for added in step.added
    )


def valid_sample(sample: TrainingSample, vocab_size: int, width: int | None) -> bool:
    """If `width` is given, the sample must have hidden states of that width."""
    length, states = len(sample.tokens), sample.states
    size = 4 * TOP_TOKENS * (length - sample.prompt_length)
    return (
        0 < sample.prompt_length < length <= SAMPLE_TOKENS
        and len(sample.packed_tokens) == len(sample.packed_logprobs) == size
        and valid_tokens([*sample.tokens, sample.top_tokens.min(), sample.top_tokens.max()], vocab_size)
        and bool(((sample.top_logprobs > -_LARGEST) & (sample.top_logprobs < 0.01)).all())
        and valid_sampling(sample.sampling)
        and sample.sampling.cut_tokens >= 0
        and sample.sampling.grammar is None
        and (_valid_states(states, length - 1, width) if states else width is None)
    )


def _valid_states(states: HiddenStates, rows: int, width: int | None) -> bool:
    size = _NUMBER_BYTES.get(states.dtype)
    if size is None or states.data is None or list(states.lengths.values()) != [rows]:
        return False
    return states.data.shape == (rows, size * (width or max(1, states.data.size // rows // size)))
