"""Resident rounds on tiny models. With `gpu`, the CPU stands in for a device that is not waited for."""

import asyncio
import time
from dataclasses import replace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import DraftLostError
from engine.host.pauses import pause_point
from engine.messages import ProposerInfo
from engine.native.resident.run import OpenRun
from engine.native.resident.tree_lookup import TreeLookup
from engine.rounds.resident.ahead_plan import AheadCosts, AheadPlan, fastest_shape, fastest_way
from engine.rounds.resident.drafts import ResidentDrafts
from engine.tree_shape import TreeShape, best_shape
from engine.wire.worker_loop import WorkerLoop
from tests.support.engine import (
    Engine,
    Inbox,
    favour_speculation,
    generation,
    run_all,
    run_rounds,
    speculated,
)
from tests.support.models import random_prompts
from tests.support.wire import Answer, Replica, node, until

SAMPLINGS = [
    {},
    {"temperature": 0.9, "top_p": 0.9, "seed": 3, "repetition_penalty": 1.2, "frequency_penalty": 0.3},
    {"temperature": 1.0, "seed": 4, "logit_bias": ((7, 2.0),), "presence_penalty": 0.5},
]


def engine_of(tiny, gpu, **runtime):
    engine = Engine(tiny(), {"model": tiny(noise=0.1)}, **runtime).favour_speculation()
    if gpu:
        (drafter,) = engine.proposers
        engine.target.rank.decoder.sampler.asynchronous = drafter._decoder.sampler.asynchronous = True
        (session,) = engine.target.runner.sessions.values()
        session.channel.info = drafter.info = replace(drafter.info, asynchronous=True)
    return engine


@pytest.fixture(scope="module")
def plain(tiny):
    engine = Engine(tiny())
    return lambda asked: [
        output.tokens for output in run_all(engine.router, [without(each) for each in asked])
    ]


def without(asked):
    return replace(asked, speculation=replace(asked.speculation, depth=0))


@pytest.fixture
def commits():
    with patch.object(OpenRun, "commit", autospec=True, side_effect=OpenRun.commit) as spy:
        yield spy.call_args_list


def batch(depths, tokens=70):
    prompts = random_prompts(len(depths), 1, 70)
    return [
        generation(prompt, tokens + 13 * n, depth, **SAMPLINGS[n % 3])
        for n, (prompt, depth) in enumerate(zip(prompts, depths, strict=True))
    ]


@pytest.mark.parametrize(
    ("gpu", "depths"),
    [
        (False, [3]),
        (False, [3, 1, 0, 5, 3]),
        (True, [3, 1, 0, 5, 3]),
        (True, ["auto"]),
        (True, ["auto", "auto", 0, "auto", "auto"]),
    ],
)
def test_the_text_is_the_plain_one_and_each_depth_is_kept(tiny, plain, commits, gpu, depths):
    # One request with `auto` needs a long answer, since many of its first rounds time plain decoding.
    engine, asked = engine_of(tiny, gpu), batch(depths, 180 if depths == ["auto"] else 70)
    outputs = run_all(engine.router, asked)
    assert [output.tokens for output in outputs] == plain(asked)
    counts = [output.ending.acceptance for output in outputs]
    assert len(commits) > 0.7 * max(own.rounds for own, depth in zip(counts, depths, strict=True) if depth)
    for output, own, depth in zip(outputs, counts, depths, strict=True):
        assert speculated([output]) == bool(depth)
        assert depth == "auto" or max(own.proposed, default=0) == depth
    assert any(not call.args[0]._shape.is_chain for call in commits) == ("auto" in depths)
    assert engine.held_blocks == 0


@pytest.mark.parametrize("gpu", [False, True])
def test_a_resident_draft_guesses_what_the_drafter_does_round_by_round(tiny, commits, gpu):
    def accepted(resident):
        engine = engine_of(tiny, gpu)
        (session,) = engine.target.runner.sessions.values()
        session.channel.info = replace(session.channel.info, resident=resident)
        return [output.ending.acceptance.accepted_tokens for output in run_all(engine.router, batch([3] * 3))]

    by_steps = accepted(False)
    assert not commits
    assert accepted(True) == by_steps and commits


def test_on_a_gpu_a_colocated_round_is_one_graph_that_is_queued_before_the_last_one_ends(tiny, commits):
    engine, queued, replays = engine_of(tiny, gpu=True), [], []
    decoder = engine.target.rank.decoder
    decoder.replayable = lambda work: lambda: replays.append(work())
    wait = OpenRun.wait
    with patch.object(OpenRun, "wait", lambda run: queued.append(len(run._launched)) or wait(run)):
        assert speculated(run_all(engine.router, batch([3], 300)))
    assert len(replays) - 1 <= len(commits) and len(commits) > 60  # A last round may be queued in vain.
    assert queued.count(2) > 0.7 * len(queued)


@pytest.mark.parametrize("gpu", [False, True])
def test_stop_tokens_the_end_of_the_context_and_a_small_cache(tiny, plain, commits, gpu):
    asked = batch(["auto" if gpu else 3] * 4, 60)
    stop = frozenset({plain(asked)[0][30]})
    asked[0] = replace(asked[0], sampling=replace(asked[0].sampling, stop_token_ids=stop))
    asked[3] = replace(asked[3], max_tokens=192 - len(asked[3].prompt))
    engine = engine_of(tiny, gpu, kv_cache_tokens=384, max_model_len=192, max_num_seqs=3)
    outputs = run_all(engine.router, asked)
    assert [output.tokens for output in outputs] == plain(asked)
    assert speculated(outputs) and commits and engine.held_blocks == 0


@pytest.fixture(scope="module")
def small(tiny):
    return engine_of(tiny, gpu=True, kv_cache_tokens=640, max_num_seqs=3)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from([0, 2, "auto", "auto", None]), st.integers(0, 6)), max_size=7))
def test_requests_may_come_and_go_at_any_round(small, plain, events):
    router, inbox, asked, requests = small.router, Inbox(small.router), batch([d for d, _ in events], 30), []
    for each, (depth, rounds) in zip(asked, events, strict=True):
        if depth is not None:
            requests.append((each, router.submit(each)))
        elif requests:
            router.cancel(requests.pop(0)[0].id)
        for _ in range(rounds):
            if router.busy:
                asyncio.run(router.run_round())
    run_rounds(router)
    assert [inbox.whole(request).tokens for _, request in requests] == plain([each for each, _ in requests])
    assert small.held_blocks == 0


@pytest.mark.parametrize("colocated", [False, True])
@pytest.mark.parametrize("gpu", [False, True])
def test_over_the_wire(tiny, plain, commits, gpu, colocated):
    engine, asked = engine_of(tiny, gpu), batch([3, 3, 2, 0, 3])

    async def main():
        async with Replica(engine, colocated=colocated) as replica:
            client = await replica.ingress()
            outputs = [await answer.whole() for answer in [Answer(client, each) for each in asked]]
            await replica.idle()
            assert not replica.router.recorder.counts.get("fallbacks", "draft_lost")
            return outputs

    outputs = asyncio.run(main())
    assert [output.tokens for output in outputs] == plain(asked)
    assert speculated(outputs) and len(commits) > 20


def test_no_draft_runs_beside_the_plain_rounds_that_are_timed(tiny, plain, commits):
    engine, asked = engine_of(tiny, gpu=False), generation(range(1, 9), 300)
    is_plain, was_drafting, close = [], [], ResidentDrafts.close

    async def main():
        async with Replica(engine) as replica:
            replica.router.controller.time_round = lambda _, measured: is_plain.append(measured.is_plain)
            output = await Answer(await replica.ingress(), asked).whole()
            await replica.idle()
            return output

    def closing(drafts):
        if len(drafts.requests) == 1:
            was_drafting.append(drafts.plan.session.channel._is_drafting)
        close(drafts)

    with patch.object(ResidentDrafts, "close", closing):
        output = asyncio.run(main())
    assert [output.tokens] == plain([asked]) and speculated([output]) and len(commits) > 40
    assert 0 < sum(is_plain) < len(is_plain) / 4 and was_drafting and not any(was_drafting)


def test_a_draft_may_be_lost_just_as_a_plain_round_is_to_be_timed(tiny, plain, monkeypatch):
    """That draft began under the last plan, and the new plan has no order for it."""
    engine = Engine(tiny(), {"model": tiny(noise=0.1), "num_speculative_tokens": 2})
    receive, losses = ResidentDrafts.receive, []

    def lost_without_an_order(drafts, *args):
        if not engine.target.runner._plan.orders:
            losses.append(drafts)
            raise DraftLostError
        return receive(drafts, *args)

    monkeypatch.setattr(ResidentDrafts, "receive", lost_without_an_order)
    asked = batch([None, None])
    outputs = run_all(engine.router, asked)
    assert losses and [output.tokens for output in outputs] == plain(asked) and speculated(outputs)


def drafted_ahead(tiny, asked, shape, plan):
    """Returns the outputs, and the hits and tries of a draft worker that follows this `AheadPlan`."""

    async def main():
        async with Replica(engine_of(tiny, gpu=True), ahead=True) as replica:
            favour_speculation(replica.router)
            client = await replica.ingress()
            outputs = [await answer.whole() for answer in [Answer(client, each) for each in asked]]
            await replica.idle()
            return outputs, *(replica.router.recorder.counts.get(f"ahead_{n}") for n in ("hits", "tries"))

    choices = {"fastest_shape": lambda *_: shape, "fastest_way": lambda *_: (1.0, plan)}
    # How many rounds a plain check takes depends on timing, and they would differ from run to run.
    no_checks = patch("engine.controller.audit.LoadAccount.wants_plain_round", return_value=False)
    with patch.multiple("engine.rounds.resident.batch_plan", **choices), no_checks:
        return asyncio.run(main())


@pytest.mark.parametrize("depth", [2, "auto"])
def test_trees_that_were_drafted_ahead_are_those_that_would_be_drafted_in_turn(tiny, plain, commits, depth):
    shape, asked = TreeShape((-1, -1, 0, 0, 1), (0, 1, 0, 1, 0)), batch([depth] * 2, 200)[1:]
    ((in_turn,), *unused), ((ahead,), hits, tries) = (
        drafted_ahead(tiny, asked, shape, AheadPlan(guesses)) for guesses in (0, 12)
    )
    assert [in_turn.tokens] == [ahead.tokens] == plain(asked) and speculated([ahead])
    assert unused == [0, 0] and 0.4 * tries < hits < tries and len(commits) > tries
    assert in_turn.ending.acceptance.rounds == ahead.ending.acceptance.rounds


@pytest.mark.parametrize("logprobs", [None, 0], ids=["on the device", "by steps"])
def test_a_request_whose_verdict_was_not_guessed_goes_without_a_tree_and_gets_one_again(
    tiny, plain, logprobs
):
    asked = [
        replace(each, sampling=replace(each.sampling, logprobs=logprobs)) for each in batch(["auto"] * 5)
    ]
    with patch.object(TreeLookup, "__call__", autospec=True, side_effect=TreeLookup.__call__) as lookups:
        outputs, hits, tries = drafted_ahead(tiny, asked, TreeShape.chain(3), AheadPlan(8, waits=False))
    assert [output.tokens for output in outputs] == plain(asked) and speculated(outputs)
    assert 0.5 * tries < hits < tries and (lookups.call_count > 20) == (logprobs is None)
    counts = [output.ending.acceptance for output in outputs]
    assert all(0.5 * own.rounds < own.drafts for own in counts) and any(
        own.drafts < own.rounds - 3 for own in counts
    )


def test_a_few_requests_wait_for_their_trees_and_many_do_not():
    def best(requests, draft_seconds=0.001):
        info = ProposerInfo(max_rows=8192, pass_seconds={1: draft_seconds, 512: 1.2 * draft_seconds})
        costs = AheadCosts.of(requests, 0.75, (0.006 + 2e-5 * requests, 2e-5 * requests, 0.0005), info)
        return (shape := fastest_shape(costs, 31, 16)), fastest_way(costs, shape)[1]

    (wide, alone), (narrow, many) = best(1), best(32)
    assert alone.guesses and alone.waits and len(wide) > 2 * wide.depth
    assert many.guesses and not many.waits and narrow.is_chain
    assert not best(32, draft_seconds=0.00005)[1].guesses and not best(256)[1].guesses


def test_requests_leave_an_open_batch_and_a_prefill_round_keeps_the_drafter_on_the_device(tiny, plain):
    engine, asked = engine_of(tiny, gpu=True), batch([3] * 8, 30)
    router, inbox, (drafter,) = engine.router, Inbox(engine.router), engine.proposers
    requests = [router.submit(each) for each in asked[:7]]
    for _ in range(3):
        asyncio.run(router.run_round())
    with (
        patch.object(drafter, "propose", side_effect=drafter.propose) as proposals,
        patch.object(drafter, "open_resident", side_effect=drafter.open_resident) as openings,
    ):
        requests.append(router.submit(asked[7]))
        run_rounds(router)
    assert [inbox.whole(request).tokens for request in requests] == plain(asked) and speculated(requests)
    assert not proposals.called and 1 <= openings.call_count < 7 and engine.held_blocks == 0


def test_a_second_rank_repeats_every_call_of_a_run(tiny, plain, commits):
    """Each rank has the whole model here, so they need no collectives."""
    engine, follower, asked = engine_of(tiny, gpu=True), engine_of(tiny, gpu=True).target.rank, batch([3] * 4)

    async def main():
        with node() as here:
            loop = WorkerLoop(here)
            loop.rank_server.follow(follower)
            async with Replica(engine, colocated=True, followers=[loop.address]) as replica:
                client = await replica.ingress()
                outputs = [await answer.whole() for answer in [Answer(client, each) for each in asked]]
                await replica.idle()
                await until(lambda: not follower.scheduler.pool.held)
            loop.close()
            return outputs

    outputs = asyncio.run(main())
    assert [output.tokens for output in outputs] == plain(asked) and speculated(outputs)
    own = [call for call in commits if call.args[0]._scheduler is follower.scheduler]
    assert 2 * len(own) == len(commits) > 40
    assert follower.scheduler.pool._block_of == engine.target.rank.scheduler.pool._block_of != {}


def test_requests_go_on_while_a_colocated_drafter_is_replaced(tiny, plain):
    engine, asked = engine_of(tiny, gpu=True), batch([3], 400)

    async def main():
        async with Replica(engine, colocated=True, slow=True) as replica:
            answer, rank = Answer(await replica.ingress(), asked[0]), replica.rank
            await until(lambda: len(answer.tokens) > 20)

            def load():
                rank.rank_server.unload("draft")
                before = len(answer.tokens)
                while len(answer.tokens) < before + 30:
                    assert not answer.items[-1].ending
                    time.sleep(0.06)
                    pause_point()

            await asyncio.wrap_future(rank.call_while_serving(load))
            return await answer.whole()

    output = asyncio.run(main())
    assert [output.tokens] == plain(asked) and speculated([output]) and engine.proposers[0].held_blocks == 0


def test_cheap_rows_buy_a_wide_tree_and_dear_rows_a_chain():
    wide, narrow = (best_shape(0.75, [price] * 31, 0.3, 16) for price in (0.02, 0.2))
    assert wide.depth >= 3 and len(wide) > 3 * wide.depth
    assert narrow == TreeShape.chain(narrow.depth) and narrow.depth > 1
    assert best_shape(0.1, [0.5], 0.3, 16) == TreeShape.chain(1)
