from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from engine.messages import Verdict
from engine.requests.request import Request
from engine.rounds.output_pacing import OutputPacer
from tests.support.engine import generation

TOKENIZER = Tokenizer(WordLevel({"a": 0}, "a"))


def rounds(pacer, requests, now, may_hold=True):
    for request in requests:
        request.commit(Verdict((0,)))
    return {request_id: len(output.tokens) for request_id, output in pacer.take(requests, now, may_hold)}


def test_one_request_gets_every_round_at_once():
    pacer, request = OutputPacer(), Request(generation([0], 9), 9, TOKENIZER)
    assert [rounds(pacer, [request], 1.0) for _ in range(3)] == [{request.id: 1}] * 3


def test_a_large_batch_gets_several_rounds_together_but_no_ending_is_held():
    pacer, (short, gone, *others) = (
        OutputPacer(),
        (Request(generation([0], n), n, TOKENIZER) for n in [3] + [9] * 31),
    )
    assert len(rounds(pacer, [short, gone, *others], 1.0)) == 32
    assert rounds(pacer, [short, gone, *others], 1.01) == {}
    assert rounds(pacer, [short, gone, *others], 1.02) == {short.id: 2}
    pacer.forget(gone.id)
    assert rounds(pacer, others[1:], 1.04) == {others[0].id: 2} | {each.id: 3 for each in others[1:]}
    assert rounds(pacer, others, 1.041, may_hold=False) == {each.id: 1 for each in others}
