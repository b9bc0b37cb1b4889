"""Turns a request's fields into the engine's sampling parameters, and checks that they are consistent."""

from typing import Any

from app.chat.prompt_tokenizer import PromptTokenizer
from app.protocol.requests import MAX_TOKEN_IDS, GenerationBody
from engine.errors import RequestError
from engine.messages import Sampling

_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_SUPPRESSING_BIAS = -1e9  # No temperature, penalty or noise makes up for it.


def sampling_of(body: GenerationBody, prompts: PromptTokenizer, grammar: str | None) -> Sampling:
    """Merges the request's parameters over the model's defaults. The caller sets the seed."""
    spec, given = prompts.spec, body.model_dump(include=set(_DEFAULTS), exclude_none=True)
    chosen: dict[str, Any] = _DEFAULTS | dict(prompts.format.sampling_defaults) | given
    chosen["top_k"] = min(chosen["top_k"], spec.vocab_size)
    if not chosen["top_p"]:  # A top_p of 0 leaves only the most likely token.
        chosen |= {"temperature": 0.0, "top_p": 1.0}
    bias = body.logit_bias | dict.fromkeys(spec.suppress_token_ids, _SUPPRESSING_BIAS)
    if body.logit_bias and len(bias) > MAX_TOKEN_IDS:
        raise RequestError(
            f"logit_bias and the tokens that this model suppresses may have {MAX_TOKEN_IDS} ids together.",
            param="logit_bias",
        )
    ends = () if body.ignore_eos and not grammar else spec.eos_token_ids
    return Sampling(
        **chosen,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=tuple(bias.items()),
        min_tokens=body.min_tokens,
        stop_token_ids=frozenset(body.stop_token_ids).union(ends),
        logprobs=body.num_logprobs,
        prompt_logprobs=body.num_prompt_logprobs,
        cache_salt=body.cache_salt,
        grammar=grammar,
    )


def bad_word_tokens(body: GenerationBody, prompts: PromptTokenizer) -> tuple[tuple[int, ...], ...]:
    """Tokenises each bad word twice: as at the start of a text, and after a space."""
    if not all(map(str.strip, body.bad_words)):
        raise RequestError("bad_words has a word that is blank.", param="bad_words")
    spellings = (space + word.lstrip() for word in body.bad_words for space in ("", " "))
    return tuple(dict.fromkeys(filter(None, map(prompts.encode_fragment, spellings))))


def check_constraints(
    body: GenerationBody, sampling: Sampling, bad_words: tuple[tuple[int, ...], ...]
) -> None:
    """Refuses constraints that together could leave no token to pick."""
    if sampling.grammar:
        for name in ("min_tokens", "allowed_token_ids", "bad_words"):
            if getattr(body, name):
                raise RequestError(f"{name} cannot be combined with structured output.", param=name)
    held_back = sampling.stop_token_ids if body.min_tokens else ()
    if body.allowed_token_ids and not set(body.allowed_token_ids).difference(
        held_back, (word[-1] for word in bad_words)
    ):
        raise RequestError(
            "allowed_token_ids must have a token that neither bad_words nor min_tokens can rule out.",
            param="allowed_token_ids",
        )
