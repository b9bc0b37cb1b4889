"""Which requests become lessons, what those hold, and that no answer changes."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from engine.errors import TargetLostError
from engine.messages import Ask, Budget
from engine.requests.request import Speculation
from engine.rounds import sample_recorder
from engine.samples import HEAD_SAMPLE_TOKENS, IMPOSSIBLE, SAMPLE_TOKENS, TOPK_LOGPROBS
from engine.sampling.topk_logprobs import pack
from tests.support import heads
from tests.support.engine import Engine, generation, run_all, speculated
from tests.support.models import WINDOW, random_prompts
from tests.support.samples import assert_is_the_targets, taught
from tests.support.scripted import gpu_pass, scripted_router
from tests.support.wire import Trainer

(LONG,) = random_prompts(1, 800, 800)


@pytest.fixture(scope="module")
def engine(tiny):
    return Engine(tiny(), {"model": tiny(noise=0.1)}).favour_speculation()


@pytest.fixture(scope="module")
def headed(tiny, tmp_path_factory):
    """A target with a head, and memory for few requests."""
    target = tiny("qwen3", **heads.TARGET, use_sliding_window=False)
    head = {"method": "mtp", "model": heads.with_mtp(target, tmp_path_factory.mktemp("head") / "mtp")}
    return target, Engine(
        target, head | {"kv_cache_tokens": 2048}, kv_cache_tokens=384, max_num_batched_tokens=48
    )


def seeded(prompts, max_tokens, depth, **sampling):
    return [
        generation(p, max_tokens, depth, temperature=0.9, seed=i, **sampling) for i, p in enumerate(prompts)
    ]


def seen(output):
    return output.tokens, output.text, output.logprobs, output.prompt_logprobs, output.ending.reason


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("depth", [0, 3, "auto"])
def test_lessons_are_the_targets_and_answers_do_not_change(engine, tiny, monkeypatch, depth, as_on_a_gpu):
    monkeypatch.setattr(engine.target.rank.decoder.sampler, "asynchronous", as_on_a_gpu)
    prompts = random_prompts(5)
    asked = [{"cache_salt": "a"}, {}, {"logprobs": 2}, {"logprobs": 0, "prompt_logprobs": 1}, {"top_k": 3}]
    generations = [
        replace(each, sampling=replace(each.sampling, **own, stop_token_ids=frozenset(range(4))))
        for each, own in zip(seeded(prompts, 30, depth, min_tokens=2), asked, strict=True)
    ]
    plain = run_all(engine.router, generations)
    outputs, samples = taught(engine.router, generations)
    assert list(map(seen, outputs)) == list(map(seen, plain))
    assert speculated(outputs) == bool(depth)
    assert {output.ending.reason for output in outputs} == {"stop", "length"}
    assert samples.keys() == {1, 2, 3, 4}
    for seed, sample in samples.items():
        assert (sample.prompt_length, sample.states) == (len(prompts[seed]), None)
        assert_is_the_targets(sample, tiny(), prompts[seed] + outputs[seed].tokens)


def test_two_ranks_record_alike(tiny, second_rank):
    engine, prompts = Engine(tiny(), {"model": tiny(noise=0.1)}, second_rank), random_prompts(1)
    outputs, samples = taught(engine.router, seeded(prompts, 20, 3))
    assert speculated(outputs)
    assert_is_the_targets(samples[0], tiny(), prompts[0] + outputs[0].tokens)


@pytest.mark.parametrize("depth", [0, 2])
def test_a_head_gets_states_through_preemption_whether_or_not_it_was_asked(headed, depth):
    target, engine = headed
    prompts, before = [LONG[:260], *random_prompts(3, 25, 30)], engine.counts.get("preemptions")
    generations = seeded(prompts, 45, depth, logit_bias=((5, 50.0), (50, 50.0)))
    outputs, samples = taught(engine.router, generations, with_states=True)
    assert engine.counts.get("preemptions") > before
    assert speculated(outputs) == bool(depth)
    assert len(samples) == 4 and len(samples[0].tokens) == HEAD_SAMPLE_TOKENS
    for seed, sample in samples.items():
        assert sample.states and len(sample.top_tokens) == 45
        assert_is_the_targets(sample, target, prompts[seed] + outputs[seed].tokens)
    assert engine.held_blocks == 0


def test_a_target_that_keeps_no_states_gives_a_head_no_lesson(engine):
    outputs, samples = taught(engine.router, seeded(random_prompts(1), 5, 0), with_states=True)
    assert len(outputs[0].tokens) == 5 and not samples


@pytest.mark.parametrize("lost_at", ["the middle", "the reading of states"])
def test_a_lost_target_leaves_right_lessons_or_none(headed, monkeypatch, lost_at):
    target, engine = headed
    router, prompts, verify, steps = engine.router, random_prompts(2), engine.target.verify, []

    def losing(step):
        steps.append(len(steps) == 5 if lost_at == "the middle" else bool(step.last_states))
        if steps[-1] and sum(steps) == 1:
            raise TargetLostError("lost")
        return verify(step)

    async def run_round(run=router.run_round):
        try:
            await run()
        except TargetLostError:
            await router._recover()

    monkeypatch.setattr(engine.target, "verify", losing)
    monkeypatch.setattr(router, "run_round", run_round)
    generations = [generation(prompts[seed], count, 0, seed=seed) for seed, count in enumerate((10, 20))]
    outputs, samples = taught(router, generations, with_states=True)
    assert any(steps) and samples.keys() == ({0, 1} if lost_at == "the middle" else {1})
    for seed, sample in samples.items():
        assert_is_the_targets(sample, target, prompts[seed] + outputs[seed].tokens)


def test_a_resumed_request_teaches_what_was_made_here(engine, tiny):
    (whole,) = seeded(random_prompts(1), 20, 3, min_tokens=12)
    tokens = run_all(engine.router, [whole])[0].tokens
    _, samples = taught(engine.router, [replace(whole, resumed=tokens[:8])])
    assert (samples[0].prompt_length, samples[0].sampling.min_tokens) == (len(whole.prompt) + 8, 4)
    assert_is_the_targets(samples[0], tiny(), whole.prompt + tokens)


@pytest.mark.parametrize(("prompt", "answer"), [(800, 40), (5, 800)])
def test_the_target_as_its_own_drafter_replays_a_cut_lesson_exactly(tiny, prompt, answer):
    """This model sees only the last few tokens, so a cut changes nothing but positions."""
    model = tiny("mistral")
    engine = Engine(model, {"model": model})
    outputs, samples = taught(engine.router, seeded([LONG[:prompt]], answer, 0))
    sample, drafter = samples[0], engine.proposers[0]
    assert len(sample.tokens) == SAMPLE_TOKENS and sample.prompt_length > 2 * WINDOW
    assert_is_the_targets(sample, model, LONG[:prompt] + outputs[0].tokens)

    def replayed(sampling):
        ask = Ask(str(sampling), 0, sample.tokens[:-8], sample.prompt_length, sampling, Budget(8))
        return tuple(drafter.propose([ask]).trees[ask.id].tokens)

    assert replayed(sample.sampling) == sample.tokens[-8:] != replayed(replace(sample.sampling, cut_tokens=0))


def test_private_requests_and_those_that_no_replay_could_judge_are_left_out(engine):
    short = LONG[:9]
    generations = [
        generation(short, 6, seed=0, repetition_penalty=1.2, presence_penalty=1.0),
        generation(LONG, 6, seed=1, frequency_penalty=1.0),  # which counts only the answer
        generation(LONG, 6, seed=2, repetition_penalty=1.2),
        replace(generation(short, 6, seed=3, presence_penalty=1.0), resumed=(1, 2)),
        generation(short, 6, seed=4, grammar="start: /[a-z]{9}/"),
        generation(short, 1, seed=5),
        generation(short, 6, seed=6, cache_salt="mine"),
        replace(generation(short, 6, seed=7), speculation=Speculation(learn=False)),
    ]
    assert taught(engine.router, generations)[1].keys() == {0, 1}


def test_few_are_recorded_at_a_time_and_a_cancelled_one_frees_its_place(engine, monkeypatch):
    monkeypatch.setattr(sample_recorder, "MOST_RECORDED", 2)

    async def cancel_one():
        async with Trainer() as trainer:
            engine.router.trainers = {"drafter": trainer.teacher}
            request = engine.router.submit(generation([1], 99))
            await engine.router.run_round()
            assert engine.target.rank.scheduler.find(request.id).recorded
            engine.router.cancel(request.id)

    asyncio.run(cancel_one())
    assert taught(engine.router, seeded(random_prompts(4), 5, 0))[1].keys() == {0, 1}


def test_a_small_vocabulary_is_recorded_as_far_as_it_goes(tiny):
    model = tiny(vocab_size=16, bos_token_id=0, eos_token_id=1, pad_token_id=1)
    outputs, samples = taught(Engine(model).router, seeded([(1, 2, 3)], 6, 0))
    assert_is_the_targets(samples[0], model, (1, 2, 3, *outputs[0].tokens), known=16)


def test_padding_ids_and_tokens_without_any_chance_are_packed_as_impossible():
    (row,) = pack(np.array([[3, 9, 1]]), np.array([[-1.0, -2.0, -np.inf]]), vocab_size=9)
    assert row["tokens"].tolist() == [3, 0, 1, *[0] * 17]
    assert row["logprobs"].tolist() == [-1.0, *[IMPOSSIBLE] * 19]


@pytest.mark.parametrize(("seconds", "all_taught"), [(0.00005, True), (0.0006, False)])
def test_recording_keeps_to_its_share_of_simulated_passes(monkeypatch, seconds, all_taught):
    monkeypatch.setattr(sample_recorder, "_SAVED_SECONDS", 0.01)
    (router, clock), spent = scripted_router(cost=gpu_pass), []

    def recording(step, verify=router.target.verify):
        result = verify(step)
        verdicts = {
            i: structs.replace(verdict, topk_logprobs=np.zeros(len(verdict.tokens), TOPK_LOGPROBS).tobytes())
            for i, verdict in result.verdicts.items()
            if router.target.scheduler.find(i).recorded
        }
        spent.append(seconds * bool(verdicts))
        clock.now += spent[-1]
        return structs.replace(result, verdicts={**result.verdicts, **verdicts}, recording_seconds=spent[-1])

    async def main():
        async with Trainer() as trainer:
            router.trainers = {"scripted": trainer.teacher}
            for first in range(80):
                router.submit(generation([first], 30, 0))
                while router.busy:
                    await router.run_round()
            await trainer.caught_up()
            return len(trainer.samples)

    router.target.verify = recording
    count = asyncio.run(main())
    assert count == 80 if all_taught else 10 <= count <= 15
    assert sum(spent) < 0.017 * clock.now
