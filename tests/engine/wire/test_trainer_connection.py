"""The wire to a trainer, which may be slow, stalled or dead."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from engine.messages import HiddenStates, Sampling
from engine.model.spec import FINAL
from engine.samples import TOP_TOKENS, TrainingSample
from engine.wire import trainer_connection
from engine.wire.protocol import Activity, Received, decode_to_trainer
from engine.wire.sockets import Listener
from engine.wire.trainer_connection import MOST_BYTES, MOST_MESSAGES, RemoteTrainer
from tests.support.engine import Engine, generation, speculated
from tests.support.samples import assert_is_the_targets
from tests.support.wire import Answer, Replica, Trainer, node, until

SAMPLING = {"temperature": 0.9, "seed": 2**64 - 1}


def row(value, dtype):
    return np.full(TOP_TOKENS, value, dtype).tobytes()


def states(rows=2, size=16, dtype="float32"):
    return HiddenStates({"": rows}, dtype, np.zeros((rows, size), np.uint8))


SAMPLE = TrainingSample((1, 2, 3), 2, Sampling(), row(1, np.int32), row(-3, np.float32), states())


@pytest.fixture(scope="module")
def engine(tiny):
    engine = Engine(tiny(), {"model": tiny(noise=0.1)})
    runtime = replace(engine.runtime, aux_layers=(FINAL,))
    engine.target = type(engine.target)(engine.spec, runtime)
    return engine


@pytest.fixture(scope="module")
def expected(tiny):
    return Engine(tiny()).tokens([[1]], 60, **SAMPLING)[0]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(trainer_connection, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(trainer_connection, "_SWEEP_SECONDS", 0.01)


@pytest.mark.parametrize("depth", [0, 3])
def test_a_replica_teaches_a_draft_and_a_head_on_other_nodes(engine, expected, tiny, depth):
    async def main():
        async with (
            Replica(engine) as replica,
            Trainer(apart=True, vocab_size=258) as draft,
            Trainer(with_states=True, apart=True, width=64) as head,
        ):
            replica.router.trainers = {"draft": draft.teacher, "head": head.teacher}
            output = await Answer(await replica.ingress(), generation([1], 60, depth, **SAMPLING)).whole()
            assert output.tokens == expected and speculated([output]) == bool(depth)
            await until(lambda: draft.samples and head.samples)
            await replica.idle()
            return *draft.samples, *head.samples

    plain, with_states = asyncio.run(main())
    assert with_states.states and not plain.states
    for sample in (plain, with_states):
        assert_is_the_targets(sample, tiny(), (1, *expected))


def test_a_trainer_is_idle_only_while_no_connected_router_has_a_request(engine):
    async def main():
        async with Replica(engine) as replica, Trainer() as trainer:
            router, idle_seconds = replica.router, trainer.classroom.idle_seconds
            other = RemoteTrainer(trainer.classroom.address, "here", False)
            assert idle_seconds() > 0
            private = router.submit(generation([1], 1000, cache_salt="private"))
            router.trainers = {"draft": trainer.teacher}
            await until(lambda: idle_seconds() == 0)
            router.cancel(private.id)
            await until(lambda: idle_seconds() > 0)
            other.set_busy(True)
            await until(lambda: idle_seconds() == 0)
            router.cancel(router.submit(generation([1], 1000)).id)
            await trainer.caught_up()
            assert idle_seconds() == 0
            other.close()
            await until(lambda: idle_seconds() > 0)
            router.submit(generation([1], 1000))
            await until(lambda: idle_seconds() == 0)
            router.cancel(*router.requests)
            await replica.idle()
            assert not trainer.samples

    asyncio.run(main())


def test_a_dead_trainer_harms_no_request_and_nothing_is_recorded_for_it(engine, expected):
    async def main():
        async with Replica(engine) as replica, Trainer(with_states=True) as trainer:
            client, replica.router.trainers = await replica.ingress(), {"draft": trainer.teacher}
            for recorded in (True, False):
                answer = Answer(client, generation([1], 60, **SAMPLING))
                await until(lambda answer=answer: answer.tokens)
                assert bool(replica.router._samples._recordings) == recorded
                trainer.classroom.close()
                await until(lambda: not trainer.teacher.ready)
                output = await answer.whole()
                assert output.tokens == expected and speculated([output])
            await replica.idle()

    asyncio.run(main())


@pytest.mark.parametrize(("size", "most"), [(16, MOST_MESSAGES), (MOST_BYTES // 8, 4)])
def test_a_stalled_trainer_is_sent_little_and_is_taught_again_when_it_answers(engine, expected, size, most):
    async def main(here):
        stalled, heard = Listener(here, decode_to_trainer), []
        teacher = RemoteTrainer(stalled.address, here.id, True)
        peer, _ = stalled.receive(10)
        stalled.send(peer, Received())
        await until(lambda: teacher.ready)
        for _ in range(1000):
            teacher.send_sample(structs.replace(SAMPLE, states=states(size=size)))
        for turn in range(1000):
            teacher.set_busy(turn % 2 == 0)
        async with Replica(engine) as replica:
            replica.router.trainers = {"draft": teacher}
            output = await Answer(await replica.ingress(), generation([1], 60, **SAMPLING)).whole()
            assert output.tokens == expected and speculated([output])
            await replica.idle()
        assert not teacher.ready
        teacher.set_busy(True)
        stalled.listen(lambda peer, message: (heard.append(message), stalled.send(peer, Received())))
        await until(lambda: not teacher._in_flight)
        assert teacher.ready and heard[-1] == Activity(True) and len(heard) <= 2 * MOST_MESSAGES + 1
        assert sum(isinstance(message, TrainingSample) for message in heard) == most
        teacher.close()
        stalled.close()

    with node() as here:
        asyncio.run(main(here))


def test_a_broken_connection_is_made_again():
    async def main():
        async with Trainer() as trainer:
            trainer.teacher.set_busy(True)
            trainer.teacher.send_sample(structs.replace(SAMPLE, tokens="which the trainer cannot read"))
            await until(lambda: not trainer.teacher.ready)
            await until(lambda: trainer.teacher.ready)
            trainer.teacher.send_sample(SAMPLE)
            await trainer.caught_up()
            assert len(trainer.samples) == 1 and trainer.classroom.idle_seconds() == 0

    asyncio.run(main())


def test_a_bad_lesson_is_dropped():
    faults = [
        *({"tokens": each} for each in [(), (1, 2), (1, 2, 9), (1, -1, 3), (1, 2, 3, 4)]),
        *({"prompt_length": each} for each in (-1, 0, 1, 3)),
        *({"packed_tokens": each} for each in (b"", b"abc", row(9, np.int32), row(-1, np.int32))),
        *({"packed_logprobs": row(each, np.float32)} for each in (np.nan, -np.inf, 1.0)),
        *({"sampling": Sampling(**each)} for each in ({"cut_tokens": -1}, {"min_p": -1.0}, {"grammar": "a"})),
        *(
            {"states": each}
            for each in (None, HiddenStates({"": 2}), states(3), states(size=8), states(dtype="Tensor"))
        ),
    ]

    async def main():
        async with Trainer(vocab_size=9, width=4) as trainer:
            for fault in (*faults, {"sampling": Sampling(seed=7)}):
                trainer.teacher.send_sample(structs.replace(SAMPLE, **fault))
            await trainer.caught_up()
            assert [sample.sampling.seed for sample in trainer.samples] == [7]

    asyncio.run(main())
