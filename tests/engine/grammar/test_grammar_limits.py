"""What one request's grammar can do to other requests."""

import asyncio
import gc
import itertools
import json
import random
import string
import threading
import weakref

import pytest
from llguidance import LLMatcher, LLParserLimits

from app.chat import output_grammar
from app.grammar import schema_rules
from app.protocol.structured_outputs import StructuredOutputs
from engine.errors import RequestError
from engine.grammar.matcher import GrammarCompiler
from tests.support.models import byte_tokenizer

VOWEL = ".*[aeiou].{30}"  # its lexer has a state for each arrangement of vowels
TOKENIZER = byte_tokenizer()


def grammar(**structure):
    return output_grammar.grammar(schema_rules.structure_rules(StructuredOutputs(**structure), []))


def tokens(text):
    return TOKENIZER.encode(text).ids


def letters(count, seed=0):
    return tokens("".join(random.Random(seed).choices("ab", k=count)))


def writes(matcher, answer):
    for at, token in enumerate(answer):
        matcher.follow(answer[:at])
        if not ((mask := matcher.mask()) and mask[token // 8] >> token % 8 & 1):
            return False
    return True


@pytest.fixture
def grammars():
    return GrammarCompiler(TOKENIZER, TOKENIZER.get_vocab_size(), [TOKENIZER.token_to_id("</s>")])


@pytest.fixture
def compilations(monkeypatch):
    """The thread of each."""
    threads = []

    def counting(*arguments, **options):
        threads.append(threading.current_thread())
        return compile(*arguments, **options)

    compile = GrammarCompiler._compile
    monkeypatch.setattr(GrammarCompiler, "_compile", counting)
    return threads


@pytest.fixture
def few_states(monkeypatch):
    monkeypatch.setattr(
        "engine.grammar.matcher._LIMITS", LLParserLimits(max_lexer_states=1500, verbose_errors=False)
    )
    monkeypatch.setattr("engine.grammar.matcher._RENEW_SECONDS", 60)


@pytest.fixture
def cost(monkeypatch):
    """Sets the CPU time that each mask seems to take. Nothing else takes any."""
    now, each, compute = [0.0], [0.0], LLMatcher.compute_bitmask

    class Matcher:
        __new__ = staticmethod(lambda _, *arguments, **options: LLMatcher(*arguments, **options))
        compute_ff_tokens, is_accepting = LLMatcher.compute_ff_tokens, LLMatcher.is_accepting

        def compute_bitmask(matcher):
            now[0] += each[0]
            return compute(matcher)

    monkeypatch.setattr("engine.grammar.matcher.LLMatcher", Matcher)
    monkeypatch.setattr("engine.grammar.mask_time_budget.thread_time", lambda: now[0])
    return lambda seconds: each.__setitem__(0, seconds)


def rounds(matchers, count):
    for length in range(count):
        for matcher in matchers:
            matcher.follow(tokens("a" * length))
            matcher.mask()


def test_a_request_that_exhausts_its_lexer_spoils_no_other(grammars, few_states):
    bystander, spoiler = (grammars.matcher(grammar(regex=VOWEL)) for _ in range(2))
    assert not writes(spoiler, letters(2000))
    assert "too many states" in spoiler.error
    assert writes(bystander, letters(20))
    assert writes(grammars.matcher(grammar(regex=VOWEL)), letters(20))


def test_choices_that_exhaust_their_lexer_together_all_go_on(grammars, few_states, cost, compilations):
    text = grammar(regex=VOWEL)
    choices = [grammars.matcher(text) for _ in range(60)]
    assert all(writes(matcher, letters(25, seed)) for seed, matcher in enumerate(choices))
    assert 1 < len(compilations) < 30


def test_a_guess_that_exhausts_the_lexer_does_not_end_its_request(grammars, few_states):
    matcher = grammars.matcher(grammar(regex=VOWEL))
    assert matcher.mask(letters(5000)) is None
    assert writes(matcher, letters(20))


def test_choices_wait_for_one_compilation_beside_the_loop(grammars, compilations):
    text = grammar(regex="a+")

    async def admit():
        await grammars.prepare(text)
        return grammars.matcher(text)

    async def admit_all():
        tasks = [asyncio.create_task(admit()) for _ in range(128)]
        await asyncio.sleep(0)
        tasks.pop(0).cancel()
        return await asyncio.gather(*tasks)

    assert all(writes(matcher, tokens("aa")) for matcher in asyncio.run(admit_all()))
    assert [thread is threading.current_thread() for thread in compilations] == [False]


def test_nothing_is_kept_after_a_request(grammars):
    text = grammar(regex="a+")
    matcher = grammars.matcher(text)
    compiled = weakref.ref(grammars.compiled(text).result())
    grammars._compilers.shutdown()
    assert compiled()
    del matcher
    gc.collect()
    assert compiled() is None


def test_one_slow_mask_ends_nothing(grammars, cost):
    matcher = grammars.matcher(grammar(regex="a+"))
    for length, seconds in enumerate([0.4, 0, 0, 0.4, 0.2, 0.2, 0]):
        cost(seconds)
        matcher.follow(tokens("a" * length))
        assert matcher.mask()


@pytest.mark.parametrize(("seconds", "served"), [(0.002, True), (0.1, False)])
def test_the_choices_of_a_request_share_one_allowance(grammars, cost, seconds, served):
    text = grammar(regex="a+")
    choices, other = [grammars.matcher(text) for _ in range(128)], grammars.matcher(grammar(regex="a+"))
    cost(seconds)
    rounds([*choices, other], 8)
    assert {matcher.error for matcher in choices} == {None if served else "its tokens take too long to check"}
    assert other.error is None


def test_costly_masks_are_cut_off_within_a_second(grammars, cost):
    text = grammar(regex="a+")
    choices = [grammars.matcher(text) for _ in range(128)]
    cost(0.1)
    assert 0 < sum(matcher.mask() is not None for matcher in choices) < 10


def test_costly_requests_share_a_round_and_leave_cheap_ones_alone(grammars, cost):
    cheap, *costly = [grammars.matcher(grammar(regex="a+")) for _ in range(21)]
    for length in range(8):
        for matcher in (*costly, cheap):
            cost(0.001 if matcher is cheap else 0.1)
            matcher.follow(tokens("a" * length))
            matcher.mask()
    assert sum(matcher.error is None for matcher in costly) <= 5
    assert cheap.error is None


def test_a_costly_grammar_gets_no_guesses_until_it_is_cheap_again(grammars, cost):
    matcher, allowed = grammars.matcher(grammar(regex="a+")), []
    for length, seconds in enumerate([0, 0.1, 0.1, 0]):
        cost(seconds)
        matcher.follow(tokens("a" * length))
        matcher.mask()
        allowed.append(matcher.allows(tokens("a")))
    assert allowed == [True, True, False, True]


def wide(count, required):
    names = ["".join(name) for name in itertools.product(string.ascii_lowercase, repeat=3)][:count]
    return {"properties": {name: {"type": "integer"} for name in names}, "required": names * required}, names


@pytest.mark.parametrize(("count", "required"), [(520, False), (600, False), (1000, True)])
def test_a_wide_object_is_served(grammars, cost, count, required):
    schema, names = wide(count, required)
    answer = json.dumps(dict.fromkeys(names if required else [*names[:2], names[-1]], 1))
    assert writes(grammars.matcher(grammar(json=schema)), tokens(answer))


@pytest.mark.parametrize("count", [100, 256, 520])
def test_a_wide_object_may_be_indented_with_a_vocabulary_full_of_white_space(cost, count):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"\n{space * length}" for space in " \t" for length in range(1, 33)])
    grammars = GrammarCompiler(tokenizer, tokenizer.get_vocab_size(), [tokenizer.token_to_id("</s>")])
    answer = json.dumps({"aaa": 1, "aac": 2}, indent=2)
    assert writes(grammars.matcher(grammar(json=wide(count, False)[0])), tokenizer.encode(answer).ids)


def test_a_wider_one_is_refused_wherever_it_is():
    with pytest.raises(RequestError, match="601 optional properties in a row, from 'aaa'"):
        grammar(json={"properties": {"late": {"items": wide(601, False)[0]}}})
