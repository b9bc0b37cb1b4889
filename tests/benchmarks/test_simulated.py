"""The simulated GPU stands in for a decoder, so it has to follow every change to that interface."""

from tests.benchmarks.simulated import SAMPLING, simulated
from tests.benchmarks.streams import wave
from tests.support.models import random_prompts


def test_a_server_on_simulated_gpus_accepts_and_rejects_drafts():
    with simulated(0.75, "outrider", colocate=True) as server:
        streams = wave(server, random_prompts(2), 60, 3, **SAMPLING)
    assert all(each.tokens == 60 and 0 < each.accepted < 2.5 * each.drafts for each in streams)
