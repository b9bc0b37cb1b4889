import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, normalizers
from tokenizers.models import BPE

from engine.requests.detokenizer import Detokenizer, StopStrings
from tests.support.models import byte_tokenizer

WORDS = st.sampled_from(["▁", "▁a", "b", "</s>"])


def sentencepiece_style():
    vocabulary = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    tokenizer = Tokenizer(BPE({t: i for i, t in enumerate(vocabulary)}, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.mark.parametrize("tokenizer", [byte_tokenizer(), sentencepiece_style()], ids=["bytes", "pieces"])
@given(prompt=st.text("ab 雪🦊", min_size=1), answer=st.text("ab \n雪🦊é"))
def test_the_pieces_join_to_the_answer(tokenizer, prompt, answer):
    prompt_ids, ids = tokenizer.encode(prompt + "b").ids, tokenizer.encode(prompt + "b" + answer).ids
    detokenizer = Detokenizer(tokenizer, prompt_ids, True)
    assert "".join(map(detokenizer.add, ids[len(prompt_ids) :])) == answer


@pytest.mark.parametrize("tokenizer", [byte_tokenizer(), sentencepiece_style()], ids=["bytes", "pieces"])
@given(prompt=st.text("雪🦊é", min_size=1), answer=st.text("雪🦊é"))
def test_a_prompt_that_ends_in_characters_of_several_tokens(tokenizer, prompt, answer):
    prompt_ids, ids = tokenizer.encode(prompt).ids, tokenizer.encode(prompt + answer).ids
    detokenizer = Detokenizer(tokenizer, prompt_ids, True)
    assert "".join(map(detokenizer.add, ids[len(prompt_ids) :])) == answer


@pytest.mark.parametrize("skip_special", [True, False])
@given(prompt=st.lists(WORDS, min_size=1), ends=st.integers(0, 9), answer=st.lists(WORDS))
def test_no_space_is_lost_after_special_tokens(skip_special, prompt, ends, answer):
    tokenizer = sentencepiece_style()
    tokenizer.add_special_tokens(["</s>"])
    prompt, answer = (list(map(tokenizer.token_to_id, each)) for each in (prompt + ["</s>"] * ends, answer))
    text = "".join(map(Detokenizer(tokenizer, prompt, skip_special).add, answer))
    assert tokenizer.decode(prompt, skip_special) + text == tokenizer.decode(prompt + answer, skip_special)


@pytest.mark.parametrize("skip_special", [True, False])
@given(st.lists(st.lists(WORDS | st.sampled_from(["<0xC3>", "<0xA9>", "<0x41>", "<0xFF>"]), max_size=4)))
def test_the_text_does_not_depend_on_how_the_tokens_are_grouped(skip_special, groups):
    tokenizer = sentencepiece_style()
    tokenizer.add_special_tokens(["</s>"])
    groups = [list(map(tokenizer.token_to_id, group)) for group in groups]
    singly, grouped = (Detokenizer(tokenizer, [257], skip_special) for _ in range(2))
    assert [grouped.add_all(group) for group in groups] == [
        "".join(map(singly.add, group)) for group in groups
    ]


@given(pieces=st.lists(st.text("ab", max_size=3)), stop=st.text("ab", min_size=1, max_size=4))
def test_no_part_of_a_stop_string_gets_out(pieces, stop):
    stops, sent = StopStrings([stop], include=False), ""
    for piece in pieces:
        if not stops.found:
            sent += stops.add(piece)
    text = "".join(pieces)
    assert (sent + stops.held, stops.found is not None) == (text.partition(stop)[0], stop in text)
