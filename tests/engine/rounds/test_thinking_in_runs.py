"""A thinking budget lets the first rank run many rounds alone, but only until a token is forced."""

from dataclasses import replace
from itertools import groupby

from engine.controller.audit import LoadAccount
from engine.requests.thinking_budget import ThinkingBudget
from tests.support.engine import generation, run_all, speculated
from tests.support.scripted import gpu_pass, scripted_router


def thinking(tokens, max_tokens):
    """The scripted model never ends its thinking by itself."""
    return replace(generation([1], max_tokens), thinking_budget=ThinkingBudget(tokens, "", "\0\0", (0,)))


def watched_router():
    """Also returns, for each verdict, the answer's length after it, its nodes, and whether it had masks."""
    router, _ = scripted_router(lambda position: 0.85, cost=gpu_pass)
    router.target.info = replace(router.target.info, vocab_size=128)
    verify, verdicts, length = router.target.verify, [], 0

    def watch(step):
        nonlocal length
        result = verify(step)
        for request_id, verdict in result.verdicts.items():
            length += len(verdict.tokens)
            verdicts.append((length, verdict.verified, bool(step.masks.indices.get(request_id))))
        return result

    router.target.verify = watch
    return router, verdicts


def time_plain_rounds_every(monkeypatch, rounds):
    monkeypatch.setattr(LoadAccount, "wants_plain_round", lambda own, _: own.rounds_since_plain >= rounds)


def test_the_first_forced_token_is_masked_even_if_a_plain_round_is_timed_just_before(monkeypatch):
    time_plain_rounds_every(monkeypatch, 2)
    for budget in range(10, 60):
        router, verdicts = watched_router()
        assert speculated(run_all(router, [thinking(budget, budget + 20)]))
        assert next(is_masked for length, _, is_masked in verdicts if length > budget), budget


def test_timing_a_plain_round_does_not_stop_the_drafts_for_long(monkeypatch):
    for interval in range(14, 20):  # One of these falls on the start of a plan.
        time_plain_rounds_every(monkeypatch, interval)
        router, verdicts = watched_router()
        assert speculated(run_all(router, [thinking(4000, 600)]))
        plain_runs = [
            len(list(run)) for nodes, run in groupby(nodes for _, nodes, _ in verdicts[1:]) if not nodes
        ]
        assert 0 < max(plain_runs, default=0) <= 4, interval
