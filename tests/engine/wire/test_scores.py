import gc

from engine.messages import Logprobs, PackedLogprobs
from engine.requests.request import Output
from engine.wire.codec import encode
from engine.wire.protocol import Outputs, decode_from_router


def test_a_prompts_scores_cross_the_wire_without_becoming_objects():
    entries = [
        Logprobs(-place / 7, tuple((token, -token / 3) for token in range(20))) for place in range(2000)
    ]
    data = encode(Outputs([("a", Output((1,), prompt_logprobs=PackedLogprobs.of(entries)))]))
    gc.disable()
    try:
        before = gc.get_count()[0]
        ((_, output),) = decode_from_router(data).outputs
        made = gc.get_count()[0] - before
    finally:
        gc.enable()
    assert made < 500
    assert (list(output.prompt_logprobs), output.prompt_logprobs.numbers) == (entries, 2000 * 21)
