"""Schemas as zod and pydantic write them, and clients' own grammars, against llguidance itself."""

import collections
import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field, TypeAdapter
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from app.grammar import schema_rules
from app.protocol.structured_outputs import StructuredOutputs
from engine.errors import RequestError
from engine.grammar.matcher import GrammarCompiler
from tests.app.chat.test_chat import CHAT, TOOLS, calls, script_answer
from tests.support.engine import Engine
from tests.support.local import LocalServer
from tests.support.templates import template


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    tags: set[str]


class Dog(BaseModel):
    kind: Literal["dog"]
    puppies: list["Dog"] = []


def of(annotation):
    return TypeAdapter(annotation).json_schema()


def text(**keywords):
    return {"type": "string", **keywords}


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "number"}}


def fields(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


UUID = "123e4567-e89b-42d3-a456-426614174000"
SAFE = 2**53 - 1
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
BASE64 = "^$|^(?:[0-9a-zA-Z+/]{4})*(?:(?:[0-9a-zA-Z+/]{2}==)|(?:[0-9a-zA-Z+/]{3}=))?$"
LOOKALIKE = {"not": {"uniqueItems": True}, "format": "path"}
PET = Annotated[Cat | Dog, Field(discriminator="kind")]

# A schema, a value that fits, one that does not, and what cannot be enforced.
ORDINARY = {
    "z.record": (record(text()), {"a": 1}, {"a": "b"}, None),
    "z.record of an enum": (record(text(enum=["a", "b"])), {"b": 1}, {"c": 1}, None),
    "z.record of a literal": (record(text(const="a")), {"a": 1}, {"a": "b"}, None),
    "z.record of a regex": (record(text(pattern="^x")), {"xa": 1}, {"a": 1}, None),
    "z.record of long keys": (record(text(minLength=2)), {"ab": 1}, {"ab": ""}, "propertyNames at #"),
    "z.email": (text(format="email", pattern=EMAIL), "a@b.org", "a", "look-around in the pattern at #"),
    "z.url": (text(format="uri"), "https://a.org/b", "a b", None),
    "z.base64": (text(format="base64", pattern=BASE64), "YQ==", "a", "format base64"),
    "z.cuid": (text(format="cuid", pattern=r"^[cC][^\s-]{8,}$"), "c12345678", "d", "format cuid"),
    "z.startsWith": (text(format="starts_with", pattern=r"^a\/.*"), "a/b", "b", "format starts_with"),
    "z.regex with braces": (text(pattern=r"^{[^][[\]]}$"), "{a[}", "{ab}", None),
    "z.regex with a word": (text(pattern=r"^\bcat\b"), "cat nap", "dog", "word boundary"),
    "z.regex that repeats": (text(pattern=r"^(a|b)\1$"), "aa", 1, "back-reference"),
    "z.int": ({"type": "integer", "minimum": -SAFE, "maximum": SAFE}, -5, 0.5, None),
    "z.int64": ({"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63}, -5, "", None),
    "z.float64": ({"type": "number", "minimum": -1.79e308, "maximum": 1.79e308}, 0.5, "", None),
    "z.multipleOf": ({"type": "number", "multipleOf": 1e-12}, 0.5, "", "multipleOf"),
    "z.optional": ({"anyOf": [{"not": {}}, text()]}, "a", 1, None),
    "z.tuple": ({"type": "array", "items": [text(), {"type": "null"}]}, ["a", None], [None], None),
    "z.intersection": ({"allOf": [record(text()), {"required": ["a"]}]}, {"a": 1}, {}, None),
    "z.lazy": (fields(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}), {"next": {"next": None}}, {}, None),
    "set": (of(set[int]), [1, 2], ["a"], "uniqueItems at #"),
    "dict of an enum": (of(dict[Colour, int]), {"red": 1}, {"green": 1}, None),
    "dict of a literal": (of(dict[Literal["a", "b"], int]), {"a": 1}, {"c": 1}, None),
    "dict of dates": (of(dict[datetime.date, int]), {"2020-01-01": 1}, [], "propertyNames"),
    "dict with a size": (of(Annotated[dict[str, int], Field(min_length=1)]), {"a": 1}, {}, None),
    "Counter": (of(collections.Counter[str]), {"a": 1}, {"a": ""}, None),
    "Path": (of(pathlib.Path), "/a", 1, "format path"),
    "bytes": (of(bytes), "a", 1, None),
    "SecretStr": (of(pydantic.SecretStr), "a", 1, None),
    "UUID4": (of(pydantic.UUID4), UUID, UUID.replace("-42", "-12"), None),
    "IPv4Network": (of(ipaddress.IPv4Network), "10.0.0.0/8", 1, "format ipv4network"),
    "datetime": (of(datetime.datetime), "2020-01-01T00:00:00Z", "today", None),
    "tuple": (of(tuple[int, str]), [1, "a"], [1], None),
    "union": (of(PET), {"kind": "dog"}, {"kind": "cow"}, "uniqueItems at #/$defs/Cat/properties/tags"),
    "names like keywords": (fields(**{"not": text(), "if": text()}), {"not": "", "if": ""}, {"if": ""}, None),
    "values like schemas": ({"enum": [LOOKALIKE], "default": LOOKALIKE}, LOOKALIKE, {}, None),
    "a constant": ({"const": LOOKALIKE}, LOOKALIKE, {}, None),
    "unused definitions": (text(**{"$defs": {"a": LOOKALIKE}}), "a", 1, None),
    "a count": ({"properties": {"a": text()}, "minProperties": 1}, {"a": ""}, {"a": 1}, "minProperties"),
}


@pytest.fixture(scope="module")
def allows():
    """Whether rules allow a whole text, which is given to them byte by byte."""
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    grammars = GrammarCompiler(tokenizer, 257, [256])

    def check(rules, answer):
        matcher, tokens = grammars.matcher("\n".join(["start: answer", *rules])), tokenizer.encode(answer).ids
        matcher.mask(tokens[:-1])  # a guess, which has to be taken back
        assert not matcher.error
        return matcher.allows([*tokens, 256])

    return check


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_schema_is_enforced_or_its_losses_are_named(allows, name):
    schema, good, bad, lost = ORDINARY[name]
    before, warnings = json.dumps(schema), []
    rules = [f"answer: {schema_rules.json_rule(schema, False, warnings)}"]
    assert (allows(rules, json.dumps(good)), allows(rules, json.dumps(bad))) == (True, False)
    assert json.dumps(schema) == before
    assert [lost in warning for warning in warnings] == [True] * bool(lost)
    if lost:
        with pytest.raises(RequestError) as refusal:
            schema_rules.json_rule(schema, True, [])
        assert lost in str(refusal.value)
    else:
        assert rules == [f"answer: {schema_rules.json_rule(schema, True, [])}"]


def test_a_decimal_is_a_number_or_a_string(allows):
    rules = schema_rules.structure_rules(StructuredOutputs(json=of(decimal.Decimal)), [])
    assert [allows(rules, answer) for answer in ("1.5", '"1.5"', "[]")] == [True, True, False]


def test_the_warnings_of_a_large_schema_are_few_and_short():
    warnings = []
    schema_rules.json_rule(
        fields(**{"a" * 10_000: fields(**{str(n): of(set) for n in range(100)})}), False, warnings
    )
    assert (len(warnings), max(map(len, warnings)) < 300) == (65, True)


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "{" root "}" | number # a brace }\nnumber ::= [0-9]+',
        'start: "{" start "}" | answer\nanswer: /[0-9]+/ // a brace }',
    ],
    ids=["GBNF", "Lark"],
)
def test_a_grammar_is_one_rule_among_others(allows, grammar):
    (rule,) = schema_rules.structure_rules(StructuredOutputs(grammar=grammar), [])
    rules = ['answer: "call" | "so " other', rule.replace("answer", "other", 1)]
    answers = ["call", "so {{12}}", "so {12", "{12}"]
    assert [allows(rules, answer) for answer in answers] == [True, True, False, False]


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("", "root"),
        ("root ::= missing", "'missing' not found"),
        ('root ::= "a', "read as GBNF"),
        ("root ::= " + "(" * 5000, "read as GBNF"),
        ('root ::= "\ud83d"', "cannot be used"),
        ("start: missing", "missing"),
        ('start: "a"\n}\nother: %lark {\nstart: "b"', "expecting rule"),
        ('start: a "b"\na[stop="c"]: /.*/', "stop"),
        ('start: a "b"\na[max_tokens=3]: /.*/', "max_tokens"),
    ],
    ids=range(9),
)
def test_a_bad_grammar_is_refused_with_its_cause(allows, grammar, cause):
    with pytest.raises(RequestError, match=cause):
        allows(schema_rules.structure_rules(StructuredOutputs.model_construct(grammar=grammar), []), "aab")


def test_keys_that_many_objects_share_are_listed_once():
    shared = fields(**{str(n): record({"$ref": "#/$defs/keys"}) for n in range(20)})
    rule = schema_rules.json_rule(shared | {"$defs": {"keys": text(enum=["the key"])}}, True, [])
    assert rule.count('"the key":') == 1


@pytest.fixture(scope="module")
def server(tiny):
    with LocalServer(Engine(tiny(), {"method": "ngram"}), chat_template=template("qwen3")) as server:
        yield server


def answer_with(server, said, **fields):
    script_answer(server.engine, server.engine.tokenizer.encode(said))
    return server.ask(CHAT, max_tokens=120, **fields)


def test_a_response_names_what_was_not_enforced_and_strict_refuses_it(server):
    named = {"name": "tags", "schema": of(set[Literal["a"]]) | {"maxItems": 1}}
    response = answer_with(server, '["a"]</s>', response_format={"type": "json_schema", "json_schema": named})
    assert response["choices"][0]["message"]["content"] == '["a"]'
    assert response["warnings"] == ["In the schema, uniqueItems at # is not enforced."]
    refusal = server.post(
        CHAT, response_format={"type": "json_schema", "json_schema": named | {"strict": True}}
    )
    assert (refusal.status_code, "uniqueItems at #" in refusal.text) == (400, True)


@pytest.mark.parametrize("grammar", ['root ::= "yes" | "yeah"', 'start: "yes" | "yeah"'])
def test_a_grammar_holds_after_thinking_and_beside_calls(server, grammar):
    message = answer_with(server, "<think>Hm</think>yet", grammar=grammar)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"] in ("yes", "yeah")) == ("Hm", True)
    call = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call></s>'
    response = answer_with(server, call, structured_outputs={"grammar": grammar}, tools=TOOLS)
    assert calls(response["choices"][0]["message"]) == [("time", {})]
    refusal = server.post(CHAT, grammar=grammar + " missing")
    assert (refusal.status_code, "missing" in refusal.text) == (400, True)
