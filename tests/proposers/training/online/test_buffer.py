from concurrent.futures import ThreadPoolExecutor

from msgspec import structs

from proposers.training.online.buffer import (
    MAX_NEAR_DUPLICATES,
    MAX_REPEATS,
    PROMPTS_ACROSS_UPDATES,
    SampleBuffer,
)
from proposers.training.online.split import HeldOutSplit
from tests.support.learning import plain_sample


def firsts(buffer):
    return [buffered.sample.tokens[0] for buffered in buffer.buffered()]


def test_the_oldest_go_first():
    buffer = SampleBuffer(max_samples=3)
    for token in range(5):
        buffer.add(plain_sample([token]))
    assert firsts(buffer) == [2, 3, 4]


def test_states_count_towards_the_bytes_and_a_lesson_that_is_too_large_evicts_nothing():
    buffer = SampleBuffer(max_bytes=250_000)
    for token, size in enumerate([100_000, 100_000, 100_000, 300_000]):
        buffer.add(plain_sample([token], states=size))
    assert firsts(buffer) == [1, 2] and 200_000 < buffer.bytes < 250_000


def test_a_repeated_prompt_cannot_crowd_out_the_rest():
    buffer = SampleBuffer(max_samples=10)
    for seed, token in enumerate([1, 2, 3, *[7] * 100]):
        buffer.add(plain_sample([token], seed=seed))
    assert firsts(buffer) == [1, 2, 3, *[7] * MAX_REPEATS]
    assert buffer.buffered()[-1].sample.sampling.seed == 102


def test_only_the_latest_variants_of_one_request_are_kept():
    buffer = SampleBuffer()
    buffer.add(plain_sample([5000]))
    for stamp in range(30):
        buffer.add(plain_sample([stamp, *range(100, 140)], [1, 2, 3, 4]))
    for buffered, prompt in zip(
        buffer.buffered(), HeldOutSplit().assign([h.sample for h in buffer.buffered()]), strict=True
    ):
        buffered.prompt = prompt
    buffer.drop_near_duplicates()
    assert firsts(buffer) == [5000, *range(30 - MAX_NEAR_DUPLICATES, 30)]


def test_samples_of_earlier_weights_give_way_once_enough_prompts_have_come_since():
    buffer, updated_at = SampleBuffer(), 2 * PROMPTS_ACROSS_UPDATES
    kept = []
    for token in range(2 * updated_at):
        buffer.add(structs.replace(plain_sample([token]), fingerprint="old" if token < updated_at else "new"))
        kept.append(firsts(buffer))
    assert kept[updated_at - 1] == list(range(updated_at))
    assert kept[updated_at] == list(range(updated_at + 1 - PROMPTS_ACROSS_UPDATES, updated_at + 1))
    assert kept[-1] == list(range(updated_at, 2 * updated_at))


def test_threads_may_add_at_once():
    buffer, one = SampleBuffer(max_samples=50), SampleBuffer()
    one.add(plain_sample([0]))
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda token: (buffer.add(plain_sample([token])), buffer.drop_near_duplicates()), range(500)
            )
        )
    assert (buffer.arrived, len(buffer.buffered()), buffer.bytes) == (500, 50, 50 * one.bytes)
