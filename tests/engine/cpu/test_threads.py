"""With more threads than cores, most threads of a pass come late or stop halfway. That must change no bit."""

from dataclasses import replace

import pytest
import torch

from engine.cache.batch import Span
from engine.cpu.decoder import FusedDecoder
from engine.device.parallel import Shard
from engine.model.spec import Runtime
from engine.native.loading import load_target
from engine.native.target import NativeTarget
from tests.support.adapters import load_adapters, trained_adapter
from tests.support.engine import Engine, generation, run_all, speculated
from tests.support.models import random_prompts, spec_of

PROMPTS = random_prompts(3, 40, 120)
THREADS = (2, 3, 9)


def with_threads(threads, spec, runtime, ranks=1):
    """A decoder keeps the number of threads that it was loaded with."""
    torch.set_num_threads(threads)
    try:
        decoder = load_target(spec, runtime, Shard(0, ranks))
    finally:
        torch.set_num_threads(1)
    assert isinstance(decoder, FusedDecoder)
    return decoder


@pytest.mark.parametrize(
    ("options", "ranks"), [({}, 1), ({"quantization": "int8"}, 1), ({"dtype": "bfloat16"}, 2)], ids=str
)
def test_logprobs_with_adapters_and_drafts_are_those_of_one_thread(
    tiny, tmp_path, second_rank, options, ranks
):
    adapters = {"tuned": trained_adapter(tiny(), tmp_path, 0)}

    def logprobs(threads):
        engine = Engine(
            tiny(),
            {"model": tiny(noise=0.05), "num_speculative_tokens": 3},
            second_rank=second_rank if ranks == 2 else None,
            load=lambda spec, runtime: NativeTarget(with_threads(threads, spec, runtime, ranks), runtime),
            max_loras=1,
            **options,
        )
        load_adapters(engine, adapters)
        asked = [generation(prompt, 40, temperature=0.6, seed=1, logprobs=2) for prompt in PROMPTS]
        outputs = run_all(engine.router, [*asked[1:], replace(asked[0], adapter_name="tuned")])
        assert speculated(outputs)
        return [output.logprobs for output in outputs]

    expected = logprobs(1)
    assert all(logprobs(threads) == expected for threads in THREADS)


def test_hidden_states_for_a_head_are_those_of_one_thread(tiny):
    span = Span(PROMPTS[0], range(8), 0, len(PROMPTS[0]), num_logits=1)

    def passes(threads, count):
        decoder = with_threads(threads, spec_of(tiny()), Runtime(aux_layers=(0, 1)))
        outputs = [decoder.run(decoder.embed([span]), [span]) for _ in range(count)]
        return [torch.cat([each.flatten() for each in (out.logits, *out.aux_states)]) for out in outputs]

    (expected,) = passes(1, 1)
    assert all(values.equal(expected) for threads in THREADS for values in passes(threads, 50))
