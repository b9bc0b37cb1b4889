"""A model whose only tokenizer file is SentencePiece's, over HTTP."""

import shutil
from itertools import pairwise

import pytest
import sentencepiece

from outrider import SamplingParams
from tests.support.engine import Engine
from tests.support.folders import MISTRAL_DATA
from tests.support.local import LocalServer, attached_llm

PROMPT = "The capital of Peru is"
OWN = sentencepiece.SentencePieceProcessor(model_file=str(MISTRAL_DATA / "tokenizer.model.v1"))
WORD = {"logit_bias": {OWN.piece_to_id("▁Paris"): 100}, "max_tokens": 3, "return_token_ids": True}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("pieces"), tiny(vocab_size=32000, eos_token_id=2)
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("tokenizer*"), dirs_exist_ok=True)
    shutil.copy(MISTRAL_DATA / "tokenizer.model.v1", folder / "tokenizer.model")
    with LocalServer(Engine(str(folder))) as server:
        yield server


@pytest.mark.parametrize("prompt", [PROMPT, OWN.encode(PROMPT, add_bos=True) + [OWN.eos_id()] * 5])
def test_a_completion_begins_with_its_space(server, prompt):
    (choice,) = server.ask(prompt, **WORD)["choices"]
    assert choice["text"] == " Paris" * 3
    assert PROMPT + choice["text"] == OWN.decode(choice["prompt_token_ids"] + choice["token_ids"])
    pieces = [each["text"] for chunk in server.stream(prompt, **WORD) for each in chunk["choices"]]
    assert "".join(pieces) == choice["text"]


def test_so_do_its_tokens_and_its_echo(server):
    (choice,) = server.ask(PROMPT, echo=True, logprobs=0, **WORD)["choices"]
    assert choice["text"] == PROMPT + " Paris" * 3
    assert choice["logprobs"]["tokens"][-3:] == [" Paris"] * 3


@pytest.mark.parametrize("prompt", [PROMPT, "<s> Perú 🦙  is", OWN.encode(PROMPT, add_bos=True)])
def test_each_offset_is_its_tokens_place_in_the_text(server, prompt):
    fields = {"echo": True, "logprobs": 0, **WORD}
    (choice,) = server.ask(prompt, **fields)["choices"]
    text, offsets = choice["text"], choice["logprobs"]["text_offset"]
    spans = [text[start:end] for start, end in pairwise([*offsets, len(text)])]
    assert ("".join(spans), spans[-4:]) == (text, [" is", " Paris", " Paris", " Paris"])
    if prompt == PROMPT:
        assert spans[:3] == ["", "The", " capital"]
    chunks = [each for chunk in server.stream(prompt, **fields) for each in chunk["choices"]]
    assert [offset for each in chunks for offset in each["logprobs"]["text_offset"]] == offsets


@pytest.mark.parametrize("text", ["Lima", " Lima"])
def test_a_constrained_completion_has_the_space_only_if_it_is_asked_for(server, text):
    assert server.ask(PROMPT, guided_regex=text, max_tokens=8)["choices"][0]["text"] == text


def test_the_python_api_spells_a_token_with_its_space(server):
    params = SamplingParams(logit_bias=WORD["logit_bias"], max_tokens=1, logprobs=0, prompt_logprobs=0)
    (reply,) = attached_llm(server).generate(PROMPT, params)
    places = [*reply.prompt_logprobs[-1:], *reply.outputs[0].logprobs]
    assert [entry.decoded_token for place in places for entry in place.values()] == [" is", " Paris"]
