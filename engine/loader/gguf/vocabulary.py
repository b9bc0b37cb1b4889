"""Rebuilds the original model's tokenizer from a GGUF file's metadata.

transformers' own conversion falls back to GPT-2's pre-tokenizer for any it does not know, such as SmolLM2's.
"""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import TokenizersBackend

from engine.errors import ConfigError
from engine.loader.gguf.architectures import architecture_of
from engine.loader.gguf.chat_templates import templates_of
from engine.loader.gguf.model import GgufModel
from engine.loader.gguf.stop_names import STOP_NAMES

# GGUF names each kind of tokenizer after the first model that had it.
_BYTE_PAIRS, _SCORED_PIECES, _MERGED_PIECES = "gpt2", "llama", "gemma4"

_SPACE = "\u2581"  # as SentencePiece spells it
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_KEEP_SPACE = ("<unk>", "<s>", "<|endoftext|>")  # These never strip the white space after them.
_ADDED = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)

_SHORTENED = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_SHORTENED}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


@dataclass(frozen=True, slots=True)
class _Splitting:
    """The pre-tokenizer that a file's `tokenizer.ggml.pre` names."""

    names: tuple[str, ...]
    patterns: tuple[str, ...]
    whole_words: bool = False  # whether a word that is a token skips the merges
    composed: bool = False  # whether text is brought to NFC
    begins: bool = False  # whether a text begins with BOS, where the file does not say


_SPLITTINGS = (
    _Splitting(("gpt-2", "phi-2"), (_GPT2,)),
    _Splitting(("smollm", "starcoder", "refact"), (_DIGIT, _GPT2)),
    _Splitting(("llama-bpe", "llama3", "llama-v3"), (_by_words(_DIGITS),), whole_words=True, begins=True),
    _Splitting(("smaug-bpe", "glm4"), (_by_words(_DIGITS),), whole_words=True),
    _Splitting(("dbrx",), (_by_words(_DIGITS),)),
    _Splitting(("qwen2", "deepseek-r1-qwen"), (_by_words(_DIGIT),), composed=True),
    _Splitting(("qwen35",), (_by_words(_DIGIT, r"\p{L}\p{M}"),), composed=True),
    _Splitting(("tekken", "pixtral"), (_by_case(_DIGIT),), whole_words=True, begins=True),
    _Splitting(("gpt-4o",), (_by_case(_DIGITS, f"{_SHORTENED}?"),), whole_words=True),
)


def tokenizer_of(model: GgufModel) -> Any:
    stated = model.vocabulary()
    if (kind := stated.get("model")) not in (_BYTE_PAIRS, _SCORED_PIECES, _MERGED_PIECES):
        raise ConfigError(f"Model {model.name!r} has a tokenizer of the unknown kind {kind}.")
    tokens = [token if kind == _BYTE_PAIRS else token.replace(" ", _SPACE) for token in stated["tokens"]]
    # The converter makes up a token for each row of the embedding that has none.
    ids = {token: index for index, token in enumerate(tokens) if token != f"[PAD{index}]"}
    if kind == _BYTE_PAIRS:
        splitting = _splitting(model.name, stated.get("pre"))
        backend, begins = _byte_level(ids, stated, splitting), splitting.begins
    else:
        backend, begins = _sentence_piece(ids, stated), True
    # As in llama.cpp, a stop token that is known by its name is a control token, whatever the file says.
    types = dict(zip(tokens, stated.get("token_type", ()), strict=False))
    types |= {token: TokenType.CONTROL for token in STOP_NAMES if token in ids}
    added = [(token, own) for token, own in types.items() if own in _ADDED and token in ids]
    backend.add_tokens([_added(model, stated, token, own) for token, own in added])
    named = {ours: at for ours, theirs in _SPECIAL.items() if (at := model.token_id(theirs)) is not None}
    special = {ours: tokens[at] for ours, at in named.items() if at < len(tokens) and tokens[at] in ids}
    if kind == _SCORED_PIECES and "<s>" in ids:  # SentencePiece's default BOS, which a file may omit
        special.setdefault("bos_token", "<s>")
    # Early files of Gemma 4 wrongly say that it needs no BOS, and llama.cpp overrules them too.
    begins = bool(stated.get("add_bos_token", begins)) or kind == _MERGED_PIECES
    bos = special.get("bos_token") if begins else None
    tokenizer = TokenizersBackend(
        tokenizer_object=backend, chat_template=templates_of(stated, bos), **special
    )
    tokenizer.add_bos_token = bos is not None
    tokenizer.add_eos_token = stated.get("add_eos_token", False) and "eos_token" in special
    return tokenizer


def _splitting(name: str, stated: str | None) -> _Splitting:
    if found := next((each for each in _SPLITTINGS if stated in each.names), None):
        return found
    known = ", ".join(sorted(own for each in _SPLITTINGS for own in each.names))
    cause = f"the unknown pre-tokenizer {stated}" if stated else "no pre-tokenizer"
    raise ConfigError(
        f"Model {name!r} states {cause} (tokenizer.ggml.pre), so its text cannot be split as in training. "
        f"These are known: {known}."
    )


def _byte_level(ids: dict[str, int], stated: dict[str, Any], splitting: _Splitting) -> Tokenizer:
    tokenizer = Tokenizer(BPE(ids, _stated_merges(stated), ignore_merges=splitting.whole_words))
    if splitting.composed:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_piece(ids: dict[str, int], stated: dict[str, Any]) -> Tokenizer:
    merges = _stated_merges(stated) if stated["model"] == _MERGED_PIECES else _implied_merges(ids, stated)
    unknown = "<unk>" if "<unk>" in ids else None
    tokenizer = Tokenizer(BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if _has_prefix(stated):
        encoding, decoding = [normalizers.Prepend(_SPACE), *encoding], [*decoding, decoders.Strip(" ", 1)]
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return tokenizer


def _has_prefix(stated: dict[str, Any]) -> bool:
    return bool(stated.get("add_space_prefix", stated["model"] == _SCORED_PIECES))


def _stated_merges(stated: dict[str, Any]) -> list[tuple[str, str]]:
    return [(left, right) for left, _, right in (merge.partition(" ") for merge in stated.get("merges", ()))]


def _implied_merges(ids: dict[str, int], stated: dict[str, Any]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score."""
    scores, types = stated["scores"], stated["token_type"]
    ordinary = [token for token, index in ids.items() if types[index] == TokenType.NORMAL]
    return [
        (token[:cut], token[cut:])
        for token in sorted(ordinary, key=lambda token: -scores[ids[token]])
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]


def _added(model: GgufModel, stated: dict[str, Any], token: str, kind: int) -> AddedToken:
    pieces = stated["model"] != _BYTE_PAIRS
    swallows = pieces and architecture_of(model).swallows_space and token not in _KEEP_SPACE
    # Gemma's tokens for runs of spaces match only after the normalizer has replaced spaces with `_SPACE`.
    respelled = pieces and _SPACE in token and not _has_prefix(stated)
    return AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=respelled, rstrip=swallows)
