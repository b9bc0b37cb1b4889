"""`oneOf` is enforced where its branches cannot overlap, and is named as a loss anywhere else."""

import random
from typing import Annotated, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, TypeAdapter

from app.grammar.schema_rewriting import has_overlapping_one_of
from app.grammar.schema_rules import json_rule
from engine.errors import RequestError


class Cat(BaseModel):
    kind: Literal["cat", "kitten"]


class Dog(BaseModel):
    kind: Literal["dog"]
    friend: "Pet | None" = None


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


def tagged(tag, **keywords):
    return {"type": "object", "properties": {"kind": {"const": tag}}, "required": ["kind"]} | keywords


def closed(key):
    return {"type": "object", "properties": {key: {}}, "required": [key], "additionalProperties": False}


def one_of(*branches, **beside):
    return {"oneOf": [{"type": each} if isinstance(each, str) else each for each in branches], **beside}


@pytest.mark.parametrize(
    "schema",
    [
        one_of("integer", "string", "null", "boolean"),
        one_of({"const": 1}, {"const": True}, {"enum": ["a", 2.5]}, "array"),
        one_of({"maximum": 0}, {"exclusiveMinimum": 0}, type="number"),
        one_of({"const": "auto"}, {"type": "string", "minLength": 5}),
        one_of(closed("a"), closed("b")),
        one_of(*({"properties": {"kind": {"const": n}}} for n in "ab"), type="object", required=["kind"]),
        one_of(one_of("string", "null"), {"anyOf": [tagged("a"), tagged("b")]}, tagged("c")),
        one_of(*({"type": "array", "items": {"type": kind}, "minItems": 1} for kind in ("null", "string"))),
        one_of(*({"const": n} for n in range(3000))),
        one_of(*map(tagged, range(1000))),
        TypeAdapter(list[Pet]).json_schema(),
    ],
    ids=range(11),
)
def test_branches_that_cannot_overlap_are_enforced(schema):
    warnings = []
    assert (json_rule(schema, True, warnings).startswith("%json"), warnings) == (True, [])


@pytest.mark.parametrize(
    "schema",
    [
        one_of("integer", "number"),
        one_of({"const": 1}, {"const": 1.0}),
        one_of({"maximum": 0}, {"minimum": 0}, type="number"),
        one_of({"required": ["a"]}, {"required": ["b"]}, type="object"),
        one_of(tagged("a", required=[]), tagged("b", required=[])),
        one_of(*(tagged(tag, type=["object", "null"]) for tag in "ab")),
        one_of(*({"type": "array", "items": {"type": kind}} for kind in ("null", "string"))),
        one_of({"$ref": "#/properties/x"}, "null"),
    ],
    ids=range(8),
)
def test_branches_that_may_overlap_get_a_warning_or_are_refused(schema):
    warnings, schema = [], {"properties": {"x": schema}}
    json_rule(schema, False, warnings)
    assert warnings == ["In the schema, oneOf at #/properties/x is not enforced."]
    with pytest.raises(RequestError, match="oneOf at #/properties/x cannot be enforced"):
        json_rule(schema, True, [])


def test_no_value_fits_two_branches_that_were_proved_apart():
    rng, scalars = random.Random(0), [None, True, 0, 1, 1.0, 1.5, 2, "", "a", "ab"]
    values = [*scalars, [], {}, [1, "a"], {"a": 1, "b": 1}]
    values += [each for value in scalars for each in ([value], {"a": value}, {"b": value})]
    kinds = ["null", "boolean", "integer", "number", "string", "array", "object"]

    def schema(depth):
        keywords = {
            "const": lambda: rng.choice(values),
            "enum": lambda: rng.sample(values, 3),
            "required": lambda: [rng.choice("ab")],
        }
        for name in "minimum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength", "minItems":
            keywords[name] = lambda: rng.randrange(3)
        if depth:
            keywords["properties"] = lambda: {rng.choice("ab"): schema(depth - 1)}
            keywords["patternProperties"] = lambda: {"a": schema(depth - 1)}
            keywords |= dict.fromkeys(["items", "additionalProperties"], lambda: schema(depth - 1))
            for name in "anyOf", "allOf", "oneOf", "prefixItems":
                keywords[name] = lambda: [schema(depth - 1), schema(depth - 1)]
        typed = {"type": rng.sample(kinds, 3)} if rng.random() < 0.7 else {}
        return rng.random() < 0.95 and typed | {key: keywords[key]() for key in rng.sample(list(keywords), 2)}

    proved = 0
    for _ in range(1500):
        branches = [schema(1), schema(1)]
        if not has_overlapping_one_of({"oneOf": branches}):
            proved += 1
            both = Draft202012Validator({"allOf": branches})
            assert not any(map(both.is_valid, values)), branches
    assert 300 < proved < 1200
