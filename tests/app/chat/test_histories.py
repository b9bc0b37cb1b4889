"""Every history that a client may send is rendered by the makers' templates. No model is needed."""

import json
import random
import re
from types import SimpleNamespace

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from app.chat import prompt_rendering as history
from app.chat.reasoning_effort import LEVELS
from app.parsers.tools import recognise
from app.protocol.requests import ChatBody
from engine.errors import RequestError
from tests.support.templates import template

FAMILIES = [
    *("llama3", "llama3_1", "llama3_2", "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder"),
    *("mistral", "mistral_v2", "mistral_v3", "mistral_medium_3_5", "mistral_medium_3_5_v2"),
    *("mistral_large_4", "glm4moe", "glm4_7"),
    *("deepseekv3", "deepseekv3_v3", "deepseekv3_v4", "deepseekv3_v5", "gptoss"),
    *("gemma", "gemma3", "gemma4", "gemma4_v5", "phi3", "phi4", "phi4_mini", "smollm2"),
]
# The demands of Mistral 7B v0.3 and Nemo, whose templates trl lacks.
DEMANDING = """
{%- set talk = messages | rejectattr("role", "in", ["system", "tool"]) | rejectattr("tool_calls") | list %}
{%- for each in talk %}
  {%- if each.role != loop.cycle("user", "assistant") %}{{ raise_exception("Take turns.") }}{% endif %}
{%- endfor %}
{{- tools | tojson }}
{%- for each in messages %}
  {%- for id in (each.tool_calls or []) | map(attribute="id") | list + [each.tool_call_id] | select | list %}
    {%- if id | length != 9 or not id.isalnum() %}{{ raise_exception("Nine characters.") }}{% endif %}
  {%- endfor %}
  {%- if each.tool_calls %}[CALLS]{{ each.tool_calls | tojson }}
  {%- elif each.role == "tool" %}[RESULT {{ each.tool_call_id }}]{{ each.content }}
  {%- elif each.role != "system" or (loop.first and messages[-1].role == "user") %}
    {{- each.role }}: {{ each.content }}
  {%- endif %}
{%- endfor %}"""
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks.", "parameters": CITY}}]


def source(family):
    return DEMANDING if family == "demanding" else template(family)


def render(family, messages, warnings=None, **fields):
    body = ChatBody.model_validate({"messages": messages, **fields})
    return render_body(family, body, [] if warnings is None else warnings)


def render_body(family, body, warnings):
    files = SimpleNamespace(
        templates={"default": source(family)}, special_tokens=TOKENS, tools=recognise(source(family), "auto")
    )
    return history.as_text(body, files, lambda name, arguments: json.dumps({name: arguments}), warnings)


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(id, arguments='{"city": "Lyon"}'):
    return {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


def exchange(*calls, text=None, **fields):
    results = [say("tool", f"result of {each['id']}", tool_call_id=each["id"]) for each in calls]
    return [say("user", "Hello"), say("assistant", text, tool_calls=list(calls), **fields), *results]


def in_order(prompt, *texts):
    return bool(re.search(".*".join(map(re.escape, texts)), prompt, re.DOTALL))


def random_history(rng):
    """Messages and tools, with a word of its own in every place that the model must see."""
    words = (f"word{number}x" for number in range(1000))

    def content(role):
        kinds = [next(words), [{"type": "text", "text": next(words)}], "", None]
        refusal = [{"type": "refusal", "refusal": next(words)}]
        return rng.choices([*kinds, refusal], [8, 2, 1, 1, role == "assistant"])[0]

    def arguments():
        word = next(words)
        whole = {"city": word, "more": [1, None, {"deep": True}], "none": None}
        return rng.choice([json.dumps(whole), whole, "", f'{{"city": "{word}', f'["{word}"]', word, None])

    messages = []
    for _ in range(rng.randint(1, 7)):
        role = rng.choice(["system", "developer", "user", "user", "assistant", "calls", "calls", "stray"])
        thought = {rng.choice(["reasoning_content", "reasoning", "thinking", "unknown"]): "Hm."}
        if role == "calls":
            ids = [
                rng.choice([f"call_{n}", f"abcdefgh{n}", f"toolu_{n:024}"]) for n in range(rng.randint(1, 3))
            ]
            calls = [call(id, arguments()) for id in ids]
            messages.append(say("assistant", rng.choice([None, next(words)]), tool_calls=calls, **thought))
            messages += [say("tool", content("tool"), tool_call_id=id) for id in rng.sample(ids, len(ids))]
        elif role == "stray":
            messages.append(say("tool", next(words), tool_call_id="call_that_was_trimmed"))
        else:
            messages.append(say(role, content(role), **(thought if role == "assistant" else {})))
    odd = {"type": "object", "properties": {"a": True, "b": {"type": ["array", "null"]}, "c": {"$ref": "#"}}}
    shapes = [{}, {"description": "Looks."}, {"parameters": {}}, {"parameters": CITY}, {"parameters": odd}]
    return messages, [
        {"function": {"name": next(words)} | rng.choice(shapes)} for _ in range(rng.randrange(3))
    ]


@pytest.mark.parametrize("family", [*FAMILIES, "demanding"])
def test_every_text_call_result_and_tool_is_in_the_prompt(family):
    for seed in range(40):
        messages, tools = random_history(random.Random(seed))
        prompt = render(family, messages, tools=tools)
        missing = [word for word in re.findall(r"word\d+x", str([messages, tools])) if word not in prompt]
        assert not missing, (seed, messages, prompt)
        assert '\\"more' not in prompt


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "qwen3_5_think", "glm4moe", "llama3_1", "gemma4_v5"])
def test_a_history_that_fits_is_left_as_it_is(family):
    messages = [say("system", "Be brief."), *exchange(call("a", {"city": "Lyon"}), text="")]
    messages += [say("assistant", "Sunny."), say("user", "Thanks."), say("user", "And now?")]
    (expected,), _ = render_jinja_template(
        [messages], TOOLS, chat_template=template(family), add_generation_prompt=True, **TOKENS
    )
    assert render(family, messages, tools=TOOLS) == expected


def test_ids_get_the_shape_that_is_demanded_and_still_match():
    messages = exchange(call("call_7f3a9c21d4e8b605"), call("call_2"), call("abcDEF123"))
    prompt = render("demanding", messages, tools=TOOLS)
    ids = re.findall(r'"id": "(\w+)"', prompt)
    assert (len(set(ids)), ids[2]) == (3, "abcDEF123")
    assert f"[RESULT {ids[0]}]result of call_7f3a9c21d4e8b605[RESULT {ids[1]}]result of call_2" in prompt
    assert "result of call_7f3a9c21d4e8b605" in render("mistral_medium_3_5", messages, tools=TOOLS)


@pytest.mark.parametrize("family", ["llama3_1", "gptoss"])
def test_where_a_turn_has_one_call_each_is_followed_by_its_result(family):
    user, calls, first, second = exchange(call("a"), call("b", '{"city": "Oslo"}'))
    prompt = render(family, [user, calls, second, first], tools=TOOLS)
    assert in_order(prompt, '{"city": "Lyon"}', "result of a", '{"city": "Oslo"}', "result of b")


@pytest.mark.parametrize("family", ["qwen3", "smollm2"])
def test_results_take_the_order_of_their_calls(family):
    user, calls, first, second = exchange(call("a"), call("b"))
    assert render(family, [user, calls, second, first]) == render(family, [user, calls, first, second])


def test_results_without_ids_answer_the_calls_in_turn():
    messages = exchange(call("a"), call("b"))
    bare = [{key: value for key, value in each.items() if key != "tool_call_id"} for each in messages]
    assert render("gemma4_v5", bare) == render("gemma4_v5", messages)


@pytest.mark.parametrize("family", ["deepseekv3", "deepseekv3_v3", "deepseekv3_v4", "deepseekv3_v5"])
@pytest.mark.parametrize("arguments", ['{"city": "Lyon"}', {"city": "Lyon"}, json.dumps('{"city": "Lyon"}')])
def test_arguments_are_a_string_where_they_are_joined_as_one(family, arguments):
    prompt = render(family, exchange(call("a", arguments)), tools=TOOLS)
    assert in_order(prompt, "Looks.", "Hello", "tool▁sep", '{"city": "Lyon"}', "tool▁output", "result of a")
    assert prompt.count("Lyon") == 1


@pytest.mark.parametrize(
    ("family", "arguments", "shown"),
    [
        ("qwen3_5_think", "", "<function=weather>\n</function>"),
        ("qwen3_5_think", '{"city": "Ly', '<parameter=unfinished_arguments>\n{"city": "Ly\n'),
        ("llama3_1", "", '"parameters": {}'),
        ("llama3_1", '{"city": "Ly', r'"parameters": {"unfinished_arguments": "{\"city\": \"Ly"}'),
        ("llama3_1", "[1]", '"parameters": {"input": "[1]"}'),
        ("qwen3", '{"city": "Ly', r'"arguments": {"unfinished_arguments": "{\"city\": \"Ly"}'),
        ("qwen3", '{"days": 1', r'"arguments": {"unfinished_arguments": "{\"days\": 1"}'),
        ("qwen3", "[1]", '"arguments": [1]'),
    ],
)
def test_bad_arguments_do_not_end_the_conversation(family, arguments, shown):
    assert shown in render(family, exchange(call("a", arguments)), tools=TOOLS)


def test_a_developer_message_joins_the_system_message_only_where_it_must():
    messages = [say("system", "One."), say("developer", "Two."), say("user", "Hello")]
    assert "system\nOne.\n\nTwo.<|im_end|>" in render("qwen3_5_think", messages)
    assert "One.<|im_end|>\n<|im_start|>system\nTwo." in render("qwen3", messages)


@pytest.mark.parametrize("family", ["qwen3", "glm4moe", "gptoss", "gemma4_v5", "mistral_medium_3_5"])
@pytest.mark.parametrize("name", ["reasoning_content", "reasoning", "thinking"])
def test_the_reasoning_before_a_call_is_shown_under_any_name(family, name):
    prompt = render(family, exchange(call("a"), text="One moment.", **{name: "I must look."}), tools=TOOLS)
    assert in_order(prompt, "I must look.", "One moment.")


@pytest.mark.parametrize("family", FAMILIES)
def test_unfinished_thinking_is_continued(family):
    messages = [say("user", "Hello"), say("assistant", "<think>\nFirst I")]
    answer = render(family, messages, continue_final_message=True).partition("Hello")[2]
    assert answer.endswith("<think>\nFirst I")
    assert answer.count("think>") == 1
    messages[1]["content"] += " look.\n</think>\n\nIt is"
    assert render(family, messages, continue_final_message=True).endswith("It is")


@pytest.mark.parametrize(
    ("family", "switch"),
    [("qwen3", "enable_thinking"), ("qwen3_8", "enable_thinking"), ("deepseekv3_v5", "thinking")],
)
def test_no_effort_turns_thinking_off_unless_the_variable_is_given(family, switch):
    messages = [say("user", "Hello")]
    off, on = (render(family, messages, chat_template_kwargs={switch: value}) for value in (False, True))
    assert render(family, messages, reasoning_effort="none") == off != on
    assert render(family, messages, reasoning_effort="none", chat_template_kwargs={switch: True}) == on


def test_a_variable_that_the_template_refuses_is_named():
    with pytest.raises(RequestError, match="reasoning_effort must be"):
        render("mistral_medium_3_5", [say("user", "Hello")], tools=TOOLS, reasoning_effort="most")


@pytest.mark.parametrize(
    ("family", "asked", "given"),
    [
        ("qwen3_8", "high", "xhigh"),
        ("qwen3_8", "max", "xhigh"),
        ("qwen3_8", "minimal", "low"),
        ("qwen3_8", "medium", "medium"),
        ("gptoss", "xhigh", "high"),
        ("gptoss", "none", "low"),
        ("gptoss", "low", "low"),
        ("glm5_3", "minimal", "low"),  # The template itself would fall back on its highest.
        ("glm5_3", "medium", "high"),
        ("glm5_3", "max", "max"),
        ("mistral_medium_3_5", "minimal", "high"),  # Its other level turns the thinking off.
        ("mistral_medium_3_5", "none", "none"),
        ("deepseekv4_1_flash", "xhigh", "max"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(family, asked, given):
    messages, warnings, switch = [say("user", "Hello")], [], {"thinking": True}
    prompt = render(family, messages, warnings, reasoning_effort=asked, chat_template_kwargs=switch)
    assert prompt == render(family, messages, chat_template_kwargs=switch | {"reasoning_effort": given})
    assert [repr(asked) in each and repr(given) in each for each in warnings] == [True] * (asked != given)


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_8", "muse_spark", "inkling"])
def test_no_effort_is_refused(family):
    for effort in LEVELS:
        assert "Hello" in render(family, [say("user", "Hello")], tools=TOOLS, reasoning_effort=effort)


def test_a_model_without_efforts_says_so():
    messages, warnings = [say("user", "Hello")], []
    assert render("qwen3", messages, warnings, reasoning_effort="high") == render("qwen3", messages)
    assert "ignored" in warnings[0]


# Mistral's older templates are left out, since they write the tools before the user's last message.
@pytest.mark.parametrize(
    "family",
    ["qwen3", "qwen3_5_think", "qwen3_8", "gptoss", "deepseekv3_v4", "deepseekv3_v5", "deepseekv4_1_flash"]
    + ["gemma3", "gemma4_v5", "glm4_7", "llama3_1", "mistral_medium_3_5", "phi4_mini", "smollm2"],
)
def test_a_reminder_after_each_turn_leaves_the_earlier_turns_as_they_were(family):
    history = [say("system", "Be brief."), say("user", "Hello"), say("system", "Reminder 0.")]
    for turn in range(1, 4):
        before = render(family, history, tools=TOOLS)
        calls = exchange(call(f"call{turn}"), reasoning_content=f"Thought {turn}.")[1:]
        history += [*calls, say("system", f"Reminder {turn}.")]
        after, last = render(family, history, tools=TOOLS), f"Reminder {turn - 1}."
        assert after.startswith(before[: before.index(last) + len(last)])
        assert in_order(after, "Hello", last, f"result of call{turn}", f"Reminder {turn}.")


def test_a_reminder_after_a_result_keeps_the_reasoning_that_led_to_it():
    history = [*exchange(call("a"), reasoning_content="I must look."), say("system", "Hurry.")]
    assert in_order(render("qwen3_5_think", history, tools=TOOLS), "I must look.", "result of a", "Hurry.")


def test_gpt_oss_keeps_its_namespace_beside_an_odd_tool_and_sees_the_response_schema():
    level = {"type": "integer", "enum": [1, 2], "default": 1}
    odd = {"function": {"name": "odd", "parameters": {"type": "object", "properties": {"level": level}}}}
    prompt = render("gptoss", [say("user", "Hello")], tools=[*TOOLS, odd], guided_json={"enum": [7]})
    assert in_order(
        prompt, "developer", "namespace functions", "type weather", "type odd", '{"enum":[7]}', "Hello"
    )
