"""How the target's tokens and chats are put to a draft with another tokenizer. No model runs."""

import base64
import json
import pickle

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders
from tokenizers.models import WordPiece

from engine.errors import ConfigError
from engine.loader.tokenizer import load_tokenizer
from engine.model.spec import ModelSpec
from proposers.translation.vocabulary import TokenizerPair, Translator
from tests.support.models import SMOL, byte_tokenizer

# A system message that is always there and has the date in it, and a switch for thinking.
HEADERS = """{{ bos_token }}<head>system</head>Date: {{ strftime_now('%d %B %Y') }}. \
{{ messages[0].content if messages[0].role == 'system' else 'Be brief.' }}\
{{ ' No thoughts.' if enable_thinking is false }}<done>\
{% for m in messages if m.role != 'system' %}<head>{{ m.role }}</head>{{ m.content }}<done>{% endfor %}\
<head>assistant</head>{{ '<think>' if enable_thinking }}"""
NO_SYSTEM = """{{ bos_token }}{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}\
{{ '[Q]' + m.content + '[A]' if m.role == 'user' else m.content + eos_token }}{% endfor %}"""
CHAT = [
    {"role": "system", "content": "Speak French."},
    {"role": "user", "content": "Hello\n\nthere"},
    {"role": "assistant", "content": "Bonjour"},
    {"role": "user", "content": "Count to 123"},
]


def paired(target, draft, target_ends=()):
    def spec(name, tokenizer, ends):
        ends = frozenset({tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(list(ends))})
        return ModelSpec(name, "float32", len(tokenizer), 8, 1, 64, False, ends)

    pairing = TokenizerPair.of(spec("large", target, target_ends), target, spec("small", draft, ()), draft)
    return pairing, Translator(pickle.loads(pickle.dumps(pairing)))


def rendered(tokenizer, messages, **variables):
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **variables)
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module")
def smol():
    return load_tokenizer(SMOL)


@pytest.fixture(scope="module")
def headers():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<head>", "</head>", "<done>"])
    tokenizer.add_tokens(["<think>", "\n\n"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=HEADERS
    )


@pytest.fixture(scope="module")
def pieces():
    names = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        "a",
        "t",
        "at",
        "▁at",
        "é",
    ]
    tokenizer = transformers.LlamaTokenizer(
        {name: token for token, name in enumerate(names)}, [("a", "t"), ("▁", "at")], add_bos_token=True
    )
    tokenizer.add_special_tokens({"additional_special_tokens": ["[Q]", "[A]"]})
    tokenizer.chat_template = NO_SYSTEM
    return tokenizer


@pytest.fixture(scope="module")
def headers_to_smol(headers, smol):
    return paired(headers, smol, ["<done>"])


@pytest.fixture(scope="module")
def smol_to_pieces(smol, pieces):
    return paired(smol, pieces)


def test_tokens_are_compared_as_bytes(smol, pieces, smol_to_pieces):
    shared = smol_to_pieces[0].shared
    for theirs, ours in {"Ġat": "▁at", "a": "a", "Ã©": "é", "Ã": "<0xC3>", "Ċ": "<0x0A>"}.items():
        assert shared[smol.convert_tokens_to_ids(theirs)] == pieces.convert_tokens_to_ids(ours)
    assert smol.convert_tokens_to_ids("Ġcat") not in shared


def test_a_token_that_the_draft_lacks_is_spelled_with_no_space_added(smol, pieces, smol_to_pieces):
    spelled = smol_to_pieces[1].translate(smol.convert_tokens_to_ids("cat"))
    assert pieces.convert_ids_to_tokens(spelled) == ["<0x63>", "at"]


def test_a_target_guesses_a_letter_as_its_token_and_not_as_its_byte(smol, pieces):
    pairing, translator = paired(pieces, smol)
    letter, byte = pieces.convert_tokens_to_ids(["a", "<0x61>"])
    assert letter in pairing.shared and byte not in pairing.shared
    assert translator.translate(byte) == translator.translate(letter) == smol.encode("a")


def test_a_tekken_vocabulary_drafts_and_is_drafted_for(smol, tiny, tmp_path):
    words = [bytes([byte]) for byte in range(256)] + [b"at", b" at"]
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(word).decode(), "token_str": None}
        for rank, word in enumerate(words)
    ]
    config = {"pattern": r" ?\w+|\W", "num_vocab_tokens": 258, "version": "v3"}
    config |= {"default_vocab_size": 358, "default_num_special_tokens": 100}
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))
    transformers.MistralConfig(vocab_size=358).save_pretrained(tmp_path)
    tekken, (word,) = load_tokenizer(str(tmp_path)), smol.encode(" at")
    assert paired(tekken, smol)[0].shared[357] == word
    assert paired(smol, tekken)[1].prompt(smol.encode("x at")) == [1, 100 + ord("x"), 357]


@given(st.lists(st.integers(17, 49151) | st.integers(17, 300), min_size=1, max_size=12))
def test_no_byte_of_any_tokens_is_lost(smol_to_pieces, pieces, tokens):
    pairing, translator = smol_to_pieces

    def text(own):
        names = pieces.convert_ids_to_tokens(own)
        return b"".join(
            bytes.fromhex(name[3:5]) if name.startswith("<0x") else name.replace("▁", " ").encode()
            for name in names
        )

    expected = b"".join(pairing.pieces[token] for token in tokens)
    assert text(translator.prompt(tokens)[1:]) == expected
    assert text([own for token in tokens for own in translator.translate(token)]) == expected


def test_every_token_gives_the_draft_something_to_read(headers, headers_to_smol):
    """SmolLM2 has no token for some bytes."""
    translator = headers_to_smol[1]
    assert all(translator.translate(token) and translator.prompt([token]) for token in range(len(headers)))


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
@pytest.mark.parametrize("messages", [CHAT, CHAT[1:], CHAT[:2], CHAT[3:]])
def test_a_chat_is_put_in_the_drafts_own_template(headers, smol, headers_to_smol, messages, variables):
    assert headers_to_smol[1].prompt(rendered(headers, messages, **variables)) == rendered(smol, messages)


def test_a_chat_from_another_day_is_recognised(headers, smol, headers_to_smol):
    template = HEADERS.replace("strftime_now('%d %B %Y')", "'1 May 1999'")
    prompt = rendered(headers, CHAT, chat_template=template)
    assert headers_to_smol[1].prompt(prompt) == rendered(smol, CHAT)


def test_a_thought_that_the_prompt_opens_is_kept(headers, smol, headers_to_smol):
    own = headers_to_smol[1].prompt(rendered(headers, CHAT, enable_thinking=True))
    assert smol.decode(own) == smol.decode(rendered(smol, CHAT)) + "<think>"


def test_a_draft_with_no_system_role_reads_that_message_as_the_users(smol, pieces, smol_to_pieces):
    own = smol_to_pieces[1].prompt(rendered(smol, CHAT))
    assert pieces.decode(own) == "<s>[Q]Speak French.</s>[Q]Hello\n\nthere[A]Bonjour</s>[Q]Count to 123[A]"


def test_a_draft_with_no_template_reads_a_transcript(headers):
    draft = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), eos_token="</s>")
    own = paired(headers, draft)[1].prompt(rendered(headers, CHAT[2:]))
    assert draft.decode(own).endswith("Bonjour\n\nUser: Count to 123\n\nAssistant:\n")


def test_plain_text_is_only_tokenised_again(headers, smol, headers_to_smol):
    text = "User: a photosynthesis\n\nassistant 2024"
    assert headers_to_smol[1].prompt(headers.encode("<s>" + text)) == smol.encode(text)


def test_the_drafts_end_is_a_guess_at_the_end_of_the_targets_turn(headers, smol, headers_to_smol):
    (pairing, translator), end = headers_to_smol, smol.eos_token_id
    turn, text = headers.convert_tokens_to_ids(["<done>", "</s>"])
    assert [token for token, own in pairing.shared.items() if own == end] == [turn]
    assert translator.translate(turn) == translator.translate(text) == [end]


def test_a_tokenizer_that_does_not_keep_bytes_is_refused_by_name(smol):
    tokenizer = Tokenizer(WordPiece({"[UNK]": 0, "a": 1, "##a": 2}))
    tokenizer.decoder = decoders.WordPiece()
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="[UNK]")
    with pytest.raises(ConfigError, match=r"byte-level BPE or SentencePiece.*'small' has neither"):
        paired(smol, words)
