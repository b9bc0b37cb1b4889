"""A GBNF grammar allows exactly the texts that it does in llama.cpp, whatever becomes a lexeme."""

import itertools
import random

import pytest

from engine.errors import RequestError
from engine.grammar import gbnf
from engine.grammar.matcher import GrammarCompiler, nested
from tests.support.models import byte_tokenizer

TOKENIZER = byte_tokenizer()
TOKENIZER.add_special_tokens(["<think>"])
END, THINK = map(TOKENIZER.token_to_id, ["</s>", "<think>"])
GRAMMARS = GrammarCompiler(TOKENIZER, TOKENIZER.get_vocab_size(), [END])

JSON = r"""
root ::= object
value ::= object | list | text | [0-9]+ ("." [0-9]+)? ws | "null" ws
object ::= "{" ws (text ":" ws value (SEPARATOR text ":" ws value)*)? "}" ws
list ::= "[" ws (value (SEPARATOR value)*)? "]" ws
text ::= "\"" ([^"\\] | "\\" ["\\n])* "\"" ws
"""


def matcher(grammar):
    return GRAMMARS.matcher(f"start: answer\nanswer: {nested(grammar)}")


def allows(matcher, text):
    """Token by token, through the masks that the target would get."""
    tokens = [*TOKENIZER.encode(text).ids, END]
    masks = ((matcher.mask(tokens[:at]), token) for at, token in enumerate(tokens))
    return all(mask and mask[token // 8] >> token % 8 & 1 for mask, token in masks)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["cat", "s"]),
        ('root ::= word "s" | "(" root ")"\nword ::= [a-z]+', ["cats", "((cats))"], ["(cat)", "(cats"]),
        ('root ::= ("ab" | "abcd") tail\ntail ::= "ce" | "(" tail ")"', ["abce", "abcd(ce)"], ["abcd"]),
        ('root ::= .* "END" inner\ninner ::= "(" inner? ")"', ["a\nEND END(())"], ["END(()"]),
        ('root ::= "é"+ more\nmore ::= "è" | "(" more ")"', ["ééè"], ["éé"]),
        ("root ::= . .", ["a\n", "雪🙂"], ["a"]),
        (r'root ::= "\x41\u00e9\U0001F642\t\[\-"', ["Aé🙂\t[-"], ["A"]),
        (r"root ::= [a&&b~~[:^/-]+ [\]\-] [^\x00-\uffff]", ["&~[:^/-a]🙂", "b-🙂"], ["c]🙂", "a]雪"]),
        ('root ::= start Start\nstart ::= "a"\nStart ::= "b"', ["ab"], ["aa", "a"]),
        ('root ::= 1-a a-b a_b\n1-a ::= "1"\na-b ::= "2"\na_b ::= "3"', ["123"], ["122"]),
        ('root ::= "ab"{2}? "c"{0} "d"{ 1, } "e"{1,2}', ["ababde", "ddee"], ["abde", "cde", "deee"]),
        ('# A list.\r\nroot ::= ( # Of two.\r\n "a"\r\n | "b" ) |\r\n "#"\r\n', ["a", "b", "#"], ["ab"]),
        ('root ::= "a"\nroot ::= | "b"', ["", "b"], ["a"]),
        ('root ::= "a" | "b" [z-a]', ["a"], ["b", "bz"]),
        (f'root ::= <think> !<think>* <[{THINK}]> "a"', ["<think>xy<think>a"], ["<think>a", "a"]),
    ],
)
def test_a_grammar_means_what_it_does_in_llama_cpp(grammar, good, bad):
    compiled = matcher(grammar)
    assert [text for text in good + bad if allows(compiled, text)] == good


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('root ::= "a"\nother ::= "\\d"', "known escape or a closing mark in line 2"),
        ('root ::= "a"{3,2}', "second number"),
        ("root ::= <nothing>", "<nothing> is not one of the model's tokens"),
        ('root ::= ("a"', "closing parenthesis"),
        ('root ::= * "a"', "end of the line"),
    ],
)
def test_a_mistake_is_named(grammar, cause):
    with pytest.raises(RequestError, match=cause):
        matcher(grammar)


LETTERS, LONGEST = "abc", 5
TEXTS = ["".join(each) for length in range(LONGEST + 1) for each in itertools.product(LETTERS, repeat=length)]
COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1), "{2}": (2, 2), "{1,2}": (1, 2), "{2,}": (2, None)}


def joined(firsts, seconds):
    return {first + second for first in firsts for second in seconds if len(first + second) <= LONGEST}


def random_expression(rng, names, depth):
    """Its GBNF, and a function from the short texts of each rule to its own short texts."""
    kind = rng.choice(["text", "set", "rule", *["series", "either", "repeat"] * depth])
    if kind == "text":
        text = "".join(rng.choices(LETTERS, k=rng.randrange(4)))
        return f'"{text}"', lambda _: {text}
    if kind == "set":
        letters = rng.sample(LETTERS, 2)
        return f"[{''.join(letters)}]", lambda _: set(letters)
    if kind == "rule":
        name = rng.choice(names)
        return name, lambda texts: texts[name]
    (first, of_first), (second, of_second) = (random_expression(rng, names, depth - 1) for _ in range(2))
    if kind == "series":
        return f"({first} {second})", lambda texts: joined(of_first(texts), of_second(texts))
    if kind == "either":
        return f"({first} | {second})", lambda texts: of_first(texts) | of_second(texts)
    sign = rng.choice(list(COUNTS))
    least, most = COUNTS[sign]

    def repeated(texts):
        once, powers = of_first(texts), [{""}]
        for _ in range(most or LONGEST):
            powers.append(joined(powers[-1], once))
        return set().union(*powers[least:])

    return first + sign, repeated


def check_random_grammars(seeds):
    for seed in seeds:
        rng, names, lines, meanings = random.Random(seed), ["root", "x", "y"], [], {}
        for name in names:  # Each has a way out, so that every rule allows some text.
            (body, meaning), way_out = random_expression(rng, names, 3), rng.choice([*LETTERS, "ab"])
            sign = rng.choice(["", "", "+"])
            lines.append(f'{name} ::= {body} | "{way_out}"{sign}')
            meanings[name] = meaning, {way_out * n for n in range(1, LONGEST + 1 if sign else 2)} & {*TEXTS}
        texts, before = {name: set() for name in names}, None
        while texts != before:
            before, texts = texts, {name: of(texts) | others for name, (of, others) in meanings.items()}
        compiled = matcher("\n".join(lines))
        allowed = {text for text in TEXTS if compiled._matcher.validate_tokens(IDS[text]) == len(IDS[text])}
        assert allowed == texts["root"], lines


IDS = {text: [*TOKENIZER.encode(text).ids, END] for text in TEXTS}


def test_random_grammars_allow_their_own_texts_and_no_others():
    check_random_grammars(range(300))


def test_a_grammar_too_intricate_to_search_keeps_its_meaning(monkeypatch):
    monkeypatch.setattr("engine.grammar.gbnf.lexemes._MOST_STEPS", 0)
    check_random_grammars(range(300, 350))


@pytest.mark.parametrize(
    "grammar",
    [
        JSON.replace("SEPARATOR", '"," ws') + 'ws ::= | " " | "\\n" [ \\t]{0,20}',
        JSON.replace("SEPARATOR", '"," ws') + "ws ::= ([ \\n] ws)?",
        JSON.replace("SEPARATOR", 'ws "," ws') + "ws ::= [ \\n]*",
        'root ::= ([^{}]+ | "{" root "}")*',
        'root ::= node*\nnode ::= text | "{" node* "}"\ntext ::= [^{}]+',
    ],
    ids=["JSON", "recursive space", "space twice over", "text in braces", "nodes"],
)
def test_free_text_in_a_usual_grammar_stays_one_lexeme(grammar):
    """A lexeme for each character would make every mask about a hundred times slower."""
    lark = gbnf.to_lark(grammar, TOKENIZER.token_to_id, [END])
    wide = [line for line in lark.splitlines() if "10ffff" in line]
    assert {(line[0].isupper(), ",})" in line.partition("10ffff")[2]) for line in wide} == {(True, True)}
    assert allows(matcher(grammar), '{"a": {"b c": [1.5 , null]}}')
