"""Finds the tokens that two vocabularies share, and translates target tokens to draft tokens. No torch."""

import functools
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from engine.errors import ConfigError
from engine.model.spec import ModelSpec
from proposers.translation import templates


def same_tokenizer(target: Any, draft: Any) -> bool:
    """A draft may lack or add special tokens, but every other id must mean the same."""
    theirs, ours = target.get_vocab(), draft.get_vocab()
    special = target.get_added_vocab().keys() | draft.get_added_vocab().keys()
    return all(ours.get(token) == theirs.get(token) for token in (ours.keys() | theirs.keys()) - special)


@dataclass(frozen=True, slots=True)
class TokenizerPair:
    """The mapping between two tokenizers, as plain data for a worker that has neither's files."""

    pieces: Sequence[bytes]  # the text of each of the target's tokens
    shared: Mapping[int, int]  # target id to draft id, for the tokens that the draft may propose
    ends: Mapping[int, int]  # target id to draft id, for EOS tokens
    rewrites: Sequence[templates.Rewrite]
    target_start: int | None  # the BOS token, if there is one
    draft_start: int | None
    draft_size: int
    packed_tokenizer: bytes  # the draft's tokenizer, compressed

    @classmethod
    def of(cls, target: ModelSpec, theirs: Any, draft: ModelSpec, ours: Any) -> "TokenizerPair":
        definition = _for_fragments(ours.backend_tokenizer)
        pieces = _pieces(target, theirs.backend_tokenizer.to_str())
        # SentencePiece lists a letter as a byte and later as the token really used, so the last id wins.
        their_ids, our_ids = (
            {piece: token for token, piece in enumerate(each)}
            for each in (pieces, _pieces(draft, definition))
        )
        shared = {token: our_ids[piece] for piece, token in their_ids.items() if piece in our_ids}
        if not shared:
            raise ConfigError(f"The draft {draft.name!r} has no token in common with {target.name!r}.")
        their_end = templates.end_of_turn(theirs, target)
        our_end = templates.end_of_turn(ours, draft)
        ends = {}
        if their_end is not None and our_end is not None:
            ends = {token: our_end for token in target.eos_token_ids if token < target.vocab_size}
            shared = {token: own for token, own in shared.items() if own != our_end} | {their_end: our_end}
        return cls(
            pieces,
            shared,
            ends,
            templates.rewrites(theirs, ours),
            templates.start_of_text(theirs),
            templates.start_of_text(ours),
            draft.vocab_size,
            zlib.compress(definition.encode(), 1),
        )


def _for_fragments(tokenizer: Tokenizer) -> str:
    """The tokenizer's JSON, with truncation, padding and the prefix space turned off."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return str(tokenizer.to_str()).replace('"add_prefix_space":true', '"add_prefix_space":false')


def _pieces(model: ModelSpec, definition: str) -> list[bytes]:
    try:
        tokenizer = LLTokenizer(definition, slices=[])
    except ValueError as error:
        raise ConfigError(
            "A draft and a target with different tokenizers must each have byte-level BPE or SentencePiece "
            f"with byte fallback, and {model.name!r} has neither ({error})."
        ) from None
    # llguidance keeps the byte 0xFF as its mark for special tokens, and so decodes it as nothing.
    return [tokenizer.decode_bytes([token]) or b"\xff" for token in range(model.vocab_size)]


class Translator:
    """Turns the target's token ids into the draft's, for a prompt and for each output token."""

    def __init__(self, pairing: TokenizerPair) -> None:
        self._pairing = pairing
        self._tokenizer = LLTokenizer(zlib.decompress(pairing.packed_tokenizer).decode(), slices=[])
        decode = self._tokenizer.decode_bytes
        ends = [(re.escape(pairing.pieces[token]), decode([own])) for token, own in pairing.ends.items()]
        rewrites = [(pattern.encode(), text.encode()) for pattern, text in pairing.rewrites] + ends
        groups = [b"(?P<g%d>%s)" % (index, pattern) for index, (pattern, _) in enumerate(rewrites)]
        self._markup = re.compile(b"|".join(groups) or b"(?!)")
        self._replacements = {f"g{index}": text for index, (_, text) in enumerate(rewrites)}
        self.translate = functools.cache(self._translate)

    def prompt(self, tokens: Sequence[int]) -> list[int]:
        """Rewrites the target's prompt in the draft's own chat template and tokenisation."""
        pairing = self._pairing
        text = b"".join([pairing.pieces[token] for token in tokens[tokens[0] == pairing.target_start :]])
        own = self._encode(self._markup.sub(lambda match: self._replacements[str(match.lastgroup)], text))
        return own if pairing.draft_start in (None, own[0]) else [pairing.draft_start, *own]

    def _translate(self, token: int) -> Sequence[int]:
        """Translates one output token regardless of its neighbours, so that cached KV stays valid."""
        own = self._pairing.shared.get(token, self._pairing.ends.get(token))
        return self._encode(self._pairing.pieces[token]) if own is None else [own]

    def _encode(self, text: bytes) -> list[int]:
        """Returns at least one token, since the draft predicts from its last input token."""
        tokens = self._tokenizer.tokenize_bytes(text) or self._tokenizer.tokenize_bytes(b"\n") or [0]
        return [min(token, self._pairing.draft_size - 1) for token in tokens]
