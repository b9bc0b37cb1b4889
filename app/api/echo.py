"""A prompt as a completion repeats it."""

from dataclasses import dataclass
from itertools import accumulate

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from app.api.requests import CompletionBody


@dataclass(frozen=True, slots=True)
class Echo:
    text: str
    offsets: list[int]  # where each token begins in the text; one that the tokenizer added takes no room


def echo(prompt: str | list[int], body: CompletionBody, tokenizer: Tokenizer) -> Echo:
    if isinstance(prompt, list):
        stream = DecodeStream(skip_special_tokens=False)
        lengths = [len(stream.step(tokenizer, token) or "") for token in prompt]
        return Echo(tokenizer.decode(prompt, skip_special_tokens=False), [0, *accumulate(lengths)][:-1])
    (encoding,) = tokenizer.encode_batch([prompt], add_special_tokens=body.add_special_tokens)
    offsets, reached = [], 0
    for (start, end), added in zip(encoding.offsets, encoding.special_tokens_mask, strict=True):
        offsets.append(reached if added else min(start, reached))  # a span may leave out the token's space
        reached = max(reached, end)
    return Echo(prompt, offsets)
