"""The reference is the tokenizer that a file was made from."""

import json
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from engine.loader.gguf import settings
from engine.loader.gguf.model import find_gguf
from engine.loader.gguf.vocabulary import tokenizer_of
from engine.loader.tokenizer import load_tokenizer
from proposers.translation.vocabulary import same_tokenizer
from tests.support.folders import MISTRAL_DATA
from tests.support.gguf_files import byte_vocabulary, vocabulary, write_raw
from tests.support.models import SMOL, downloaded

TEXTS = [
    "Hello world",
    "  two  spaces   12345 and\t\ttabs\n\n 7",
    "I'LL don't",
    "naïve 你好 🦙",
    Path(settings.__file__).read_text("utf-8"),
]


def model_with(tmp_path, metadata):
    return find_gguf(write_raw(tmp_path / "vocabulary.gguf", "llama", metadata))


def with_added(*added, **stated):
    """The byte vocabulary, and more tokens with their types."""
    own = byte_vocabulary()
    tokens, types = zip(*added, strict=True)
    own["tokenizer.ggml.tokens"] += tokens
    own["tokenizer.ggml.token_type"] += types
    return own | vocabulary(**stated)


def test_byte_level_bpe_gives_the_ids_of_the_original(tmp_path):
    original = Tokenizer.from_file(f"{downloaded(SMOL)}/tokenizer.json")
    ids, added = original.get_vocab(), original.get_added_tokens_decoder()
    stated = vocabulary(
        model="gpt2",
        pre="smollm",
        tokens=[*sorted(ids, key=ids.get), f"[PAD{len(ids)}]"],
        token_type=[*(3 if index in added else 1 for index in range(len(ids))), 5],
        merges=[" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]],
        bos_token_id=1,
    )
    ours = tokenizer_of(model_with(tmp_path, stated))
    for text in [*TEXTS, "<|im_start|>user\n 1<|im_end|>"]:
        assert ours.encode(text) == original.encode(text).ids
        assert ours.decode(ours.encode(text)) == text
    assert same_tokenizer(ours, load_tokenizer(SMOL))


def test_sentencepiece_gives_the_ids_of_the_original(tmp_path):
    original = SentencePieceProcessor(str(MISTRAL_DATA / "tokenizer.model.v1"))
    ids = list(range(original.vocab_size()))
    types = [2, 3, 3, *(6 if original.is_byte(index) else 1 for index in ids[3:])]
    stated = {"tokens": original.id_to_piece(ids), "scores": original.get_score(ids), "token_type": types}
    ours = tokenizer_of(model_with(tmp_path, vocabulary(model="llama", bos_token_id=1, **stated)))
    for text in TEXTS:
        assert ours.encode(text) == original.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text


def test_gemmas_runs_of_spaces_are_whole_tokens(tmp_path):
    stated = {"tokens": ["<unk>", "a", "\u2581", "\u2581a", "  "], "token_type": [2, 1, 1, 1, 4]}
    stated |= {"model": "llama", "scores": [0.0] * 5, "add_space_prefix": False}
    ours = tokenizer_of(model_with(tmp_path, vocabulary(**stated)))
    assert ours.encode("a a  a") == [1, 3, 4, 1]
    assert ours.decode([1, 3, 4, 1]) == "a a  a"


@pytest.mark.parametrize(
    ("stated", "start"),
    [({}, []), ({"add_bos_token": True}, [256]), ({"pre": "llama-bpe"}, [256])]
    + [({"pre": "llama-bpe", "add_bos_token": False}, [])],
)
def test_added_tokens_stay_whole_and_only_control_tokens_are_hidden(tmp_path, stated, start):
    ours = tokenizer_of(model_with(tmp_path, with_added(("<think>", 4), ("<|user|>", 3), **stated)))
    assert ours.backend_tokenizer.encode("<|user|><think>").ids == [*start, 259, 258]
    assert ours.decode([259, 258], skip_special_tokens=True) == "<think>"


@pytest.mark.parametrize(
    ("added", "stops"),
    [(["<|user|>", "<|end|>"], {257, 258, 259}), (["<|user|>", "<|end|>", "<|return|>"], {257, 258, 260})],
)
def test_stop_tokens_are_those_stated_and_those_known_by_name(tmp_path, added, stops):
    model = model_with(tmp_path, with_added(*((token, 3) for token in added), eot_token_id=258))
    assert settings.stop_tokens(model, tokenizer_of(model).get_added_vocab()) == stops


@pytest.mark.parametrize("kind", [1, 4, 5], ids=["normal", "user-defined", "unused"])
def test_a_stop_token_of_the_wrong_type_stops_and_is_one_hidden_token(tmp_path, kind):
    ours = tokenizer_of(model := model_with(tmp_path, with_added(("<|im_end|>", kind), eot_token_id=-1)))
    assert settings.stop_tokens(model, ours.get_added_vocab()) == {257, 258}
    assert ours.encode("<|im_end|>") == [258] and ours.decode([258], skip_special_tokens=True) == ""


@pytest.mark.parametrize(
    "stated", [{"model": "gemma4", "add_bos_token": False, "bos_token_id": 1}, {"model": "llama"}]
)
def test_a_completion_begins_with_bos_where_llama_cpp_overrules_or_completes_the_file(tmp_path, stated):
    pieces = {"tokens": ["<unk>", "<s>", "</s>", "a"], "token_type": [2, 3, 3, 1], "scores": [0.0] * 4}
    ours = tokenizer_of(model_with(tmp_path, vocabulary(**pieces, **stated, add_space_prefix=False)))
    assert ours.backend_tokenizer.encode("a").ids == [1, 3]


@pytest.mark.parametrize("adds", [True, False])
@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[0].content }}",
        "\n  {% if true %}\n{{ messages[0].content }}{% endif %}\n\n",
        "  {% if true %}{{ messages[0].content }}\n{% endif %}  ",
        "{{- bos_token }}{{ messages[0].content }}",
        "<s>{{ messages[0].content }}\n",
        "  {% macro say(m) %}{{ m.content }}{% endmacro %}{{ bos_token + say(messages[0]) }}\n  ",
        "{% if messages[0].role == 'system' %}{{ bos_token }}{% endif %}{{ messages[0].content }}\n\n",
    ],
)
def test_a_chat_has_one_bos_and_is_otherwise_what_the_template_writes(tmp_path, template, adds):
    stated = byte_vocabulary() | vocabulary(add_bos_token=adds) | {"tokenizer.chat_template": template}
    ours = tokenizer_of(model_with(tmp_path, stated))
    for role in ("user", "system"):
        chat = [{"role": role, "content": "Hi"}]
        written = ours.apply_chat_template(chat, chat_template=template, tokenize=False)
        expected = "<s>" + written.removeprefix("<s>") if adds else written
        assert ours.apply_chat_template(chat, tokenize=False) == expected
