"""Planned rounds: the first rank drafts and verifies by itself, and the router's plans only steer it."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.controller.proposer_handle import HandleOptions, ProposerHandle
from engine.plans import NextRound
from proposers.ngram import NgramProposer
from tests.support.engine import Inbox, generation, link, proposer_of, run_all, run_rounds, speculated
from tests.support.scripted import ScriptedProposer, gpu_pass, scripted_router, truth

GPU = {"cost": gpu_pass, "slowness": 1 / 6, "trip": 0.001}


def expected(first, prompt_length, count):
    return tuple(truth(first, prompt_length + place) for place in range(count))


def record(owner, method):
    calls, original = [], getattr(owner, method)
    setattr(owner, method, lambda argument: calls.append(argument) or original(argument))
    return calls


def rounds(router, count):
    for _ in range(count):
        asyncio.run(router.run_round())


def add_lookup(router, depth="auto"):
    router.handles.append(ProposerHandle(HandleOptions("ngram", "ngram", depth), NgramProposer(range(2, 5))))


@pytest.mark.parametrize("depth", [3, "auto"])
def test_the_rank_waits_for_the_router_only_at_the_start_and_the_end(depth):
    router, _ = scripted_router(**GPU)
    plans = record(router.target, "send")
    outputs = run_all(router, [generation([n], 100 + 80 * n, depth) for n in range(5)])
    assert [output.tokens for output in outputs] == [expected(n, 1, 100 + 80 * n) for n in range(5)]
    assert speculated(outputs)
    assert sum(not plan.revises for plan in plans) == 3
    assert sum(len(plan.step.dropped) for plan in plans if plan.revises) == 4


def test_no_round_is_run_for_a_request_that_has_reached_its_end():
    router, _ = scripted_router(**GPU)
    steps = record(router.target, "verify")
    short, _ = run_all(router, [generation([1], 20, 3), generation([2], 200, 3)])
    name = steps[0].added[0].id
    assert sum(name in step.trees for step in steps) == short.ending.acceptance.rounds


@pytest.mark.parametrize("lookup", [False, True])
@pytest.mark.parametrize("depth", [0, 3, "auto"])
@pytest.mark.parametrize("before", [3, 4, 11])
def test_a_cancellation_or_a_new_request_is_acted_on_within_two_rounds(before, depth, lookup):
    router, _ = scripted_router(**GPU)
    if lookup:
        add_lookup(router)
    _, leaving = (router.submit(generation([n], 500, depth)) for n in (1, 2))
    rounds(router, before)
    steps = record(router.target, "verify")
    router.cancel(leaving.id)
    rounds(router, 2)
    assert leaving.id in [i for step in steps for i in step.dropped]
    newcomer = router.submit(generation([3], 500, depth))
    rounds(router, 2)
    assert newcomer.decoding


def test_a_lookup_that_finds_nothing_is_not_waited_for_and_one_that_finds_the_answer_is():
    def serve(prompt):
        router, _ = scripted_router(lambda _: 0.5, **GPU)
        add_lookup(router)
        plans = record(router.target, "send")
        (output,) = run_all(router, [generation(prompt, 600)])
        assert output.tokens == expected(1, len(prompt), 600)
        counts = output.ending.acceptance
        return sum(plan.has_first_trees for plan in plans) / counts.rounds, counts.tokens / counts.rounds

    waits, gain = serve([1] * 601)
    assert waits < 0.3 and 1.3 < gain < 2.5
    waits, gain = serve([1, *expected(1, 601, 600)])
    assert waits > 0.8 and gain > 5


def test_while_the_router_chooses_the_rank_drafts_without_being_asked():
    router, _ = scripted_router(**GPU)
    add_lookup(router, 2)
    plans = record(router.target, "send")
    (output,) = run_all(router, [generation([1], 300)])
    assert output.tokens == expected(1, 1, 300) and speculated([output])
    # The rank also has no trees after a plan without orders, with which the router times a plain round.
    checks = sum(not plan.orders for plan in plans[:-1])
    assert sum(not plan.has_first_trees for plan in plans) <= 2 + checks < 0.05 * len(plans)


def test_two_drafts_for_one_request_are_merged_by_the_router():
    router, clock = scripted_router(lambda _: 0.6, **GPU)
    rival = ScriptedProposer(clock, lambda _: 0.9, lambda rows: 0.001)
    router.handles.append(link(router.target, HandleOptions("rival", "scripted"), rival))
    (output,) = run_all(router, [generation([1], 300, 3)])
    assert output.tokens == expected(1, 1, 300) and speculated([output])
    own = [router.recorder.counts.slices["proposer", name].accepted_tokens for name in ("scripted", "rival")]
    assert 0 < own[0] < own[1]


EVENTS = st.one_of(
    st.tuples(
        st.just("submit"), st.sampled_from([0, 2, "auto"]), st.integers(1, 60), st.sampled_from([1, 600])
    ),
    st.tuples(st.just("cancel"), st.integers(0, 5)),
    st.tuples(st.just("rounds"), st.integers(1, 12)),
    st.tuples(st.just("draft")),
)


@settings(max_examples=60)
@given(st.lists(EVENTS, max_size=14), st.booleans())
def test_any_order_of_events_changes_no_text_and_leaks_nothing(events, lookup):
    router, _ = scripted_router(**GPU, max_running=3, blocks=44)
    if lookup:
        add_lookup(router)
    inbox, requests, cancelled = Inbox(router), [], set()
    for kind, *values in events:
        if kind == "submit":
            depth, tokens, prompt = values
            requests.append(router.submit(generation([len(requests)] * prompt, tokens, depth)))
        elif kind == "cancel" and values[0] < len(requests):
            cancelled.add(requests[values[0]])
            router.cancel(requests[values[0]].id)
        elif kind == "rounds":
            for _ in range(values[0]):
                rounds(router, router.busy)
        elif kind == "draft":
            router.target.down ^= {"scripted"}
    run_rounds(router)
    for request in set(requests) - cancelled:
        tokens = inbox.whole(request).tokens
        assert (
            tokens == expected(request.tokens[0], request.prompt_length, len(tokens))
            and not request.remaining
        )
    assert router._plans.next is NextRound.WAITS and not router.target.runner._requests
    assert not (
        router.target.scheduler.pool.held or proposer_of(router)._first or router.handles[0]._progress
    )
