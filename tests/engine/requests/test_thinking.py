"""Stop strings apply to the answer, and not to the thinking before it."""

import random
from itertools import pairwise

import pytest
from tokenizers import Tokenizer, decoders, models

from engine.messages import Sampling, Verdict
from engine.requests.request import Generation, Request

TAGS, INSIDE = ("<think>", "</think>"), ("", "</think>")


def run(pieces, stop, thinking, min_tokens=0, resumed=0):
    """The text of each token of an answer made of `pieces`, and what stopped it."""
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(["?", *pieces]))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "?"))
    tokenizer.decoder = decoders.Fuse()
    tokens = tuple(vocabulary[piece] for piece in pieces)
    sampling = Sampling(min_tokens=min_tokens)
    generation = Generation("a", (0,), sampling, stop=(stop,), thinking=thinking, resumed=tokens[:resumed])
    request, texts = Request(generation, len(tokens), tokenizer), []
    while not request.ending:
        request.commit(Verdict((tokens[resumed + len(texts)],)))
        texts.append(request.output().text)
    return texts, request.ending.stop


@pytest.mark.parametrize(
    ("kept", "rest", "stop", "thinking"),
    [
        ("<think>Seen: x</think>Yes. ", "Seen: y", "Seen:", TAGS),
        ("\n <think>\na\n</think>b", "\nc", "\n", TAGS),
        ("<think>a</think>b", "<c", "<", TAGS),
        ("<think>a</think>b c", ">b", ">b", TAGS),
        ("<think></think>", "Seen: y", "Seen:", TAGS),
        ("<think>Seen: it never closes", "", "Seen:", TAGS),
        ("Seen: x</think>Yes. ", "Seen: y", "Seen:", INSIDE),
        ("No <think>", "Seen: x</think>", "Seen:", TAGS),
        ("<think>a</think><think>", "Seen: x</think>", "Seen:", TAGS),
        (" ", "<thing>", "<th", TAGS),
        ("", "<thi", "<th", TAGS),
        ("<think>", "Seen: x</think>", "Seen:", None),
    ],
)
def test_stops_count_only_in_the_answer_at_any_boundaries_and_after_resuming(kept, rest, stop, thinking):
    text, rng = kept + rest, random.Random(0)
    for count in range(len(text)):
        cuts = [0, *sorted(rng.sample(range(1, len(text)), count)), None]
        pieces = [text[start:end] for start, end in pairwise(cuts)]
        texts, found = run(pieces, stop, thinking)
        assert ("".join(texts), found) == (kept, stop if rest else None)
        resumed = rng.randrange(len(texts))
        assert run(pieces, stop, thinking, resumed=resumed) == (texts[resumed:], found)


@pytest.mark.parametrize("min_tokens", range(8))
def test_markers_count_before_min_tokens(min_tokens):
    pieces = ["<th", "ink>", "X", "</th", "ink>", "a", "X", "b", "X", "c"]
    texts, found = run(pieces, "X", TAGS, min_tokens)
    assert ("".join(texts), found) == ("<think>X</think>a" + "Xb" * (min_tokens == 7), "X")
