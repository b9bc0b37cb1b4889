"""Tools, thinking and structured output over HTTP. Grammars make a random model write them."""

import json
import shutil

import pytest
import transformers
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.chats import chat_format, markers
from tests.support.engine import Engine
from tests.support.local import LocalServer
from tests.support.scripted_server import script_answer
from tests.support.server import accepted
from tests.support.templates import template

CHAT = [{"role": "user", "content": "Weather?"}]
CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
CITY |= {"additionalProperties": False, "$defs": {"city": {"enum": ["Oslo", "Lima"]}}}
TOOLS = [
    {"type": "function", "function": f} for f in ({"name": "weather", "parameters": CITY}, {"name": "time"})
]
PLAIN = {"speculation": {"num_speculative_tokens": 0}}
THINKING = "{% for m in messages %}{{ m.content }}{% endfor %}{{ '' if think else '<think></think>' }}"


@pytest.fixture(scope="module", params=["hermes", "llama3_json"])
def server(tiny, request):
    engine = Engine(tiny(), {"model": tiny(noise=0.1)}).favour_speculation()
    with LocalServer(engine, tool_call_parser=request.param) as server:
        yield server


def calls(message):
    return [
        (call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in message["tool_calls"]
    ]


def test_a_named_tool_is_called_once(server):
    fields = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    response = server.ask(CHAT, **fields)
    ChatCompletion.model_validate(response, strict=True)
    (choice,) = response["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert calls(choice["message"]) in ([("weather", {"city": "Oslo"})], [("weather", {"city": "Lima"})])
    assert calls(choice["message"]) == calls(server.ask(CHAT, **fields, **PLAIN)["choices"][0]["message"])
    assert accepted(response) > 20


def test_several_calls_stream_through_the_openai_client(server):
    """A bias against ending makes it go on calling. Long accepted runs close one call and open the next."""
    fields = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 200, "logit_bias": {"257": -100}}
    whole = server.ask(CHAT, **fields, **PLAIN)["choices"][0]
    chunks = list(server.stream(CHAT, **fields))
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk, strict=True))
    streamed = state.current_completion_snapshot.choices[0].message.tool_calls
    expected = [(c["function"]["name"], c["function"]["arguments"]) for c in whole["message"]["tool_calls"]]
    assert [(call.function.name, call.function.arguments) for call in streamed] == expected
    assert (len(expected) >= 2, whole["finish_reason"]) == (True, "length")
    assert accepted(chunks[-1]) > 100
    assert (
        len(server.ask(CHAT, **fields, parallel_tool_calls=False)["choices"][0]["message"]["tool_calls"]) == 1
    )


def test_a_template_without_tools_is_told_of_them_and_of_earlier_calls(server):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    history = [
        *CHAT,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "-3"},
    ]
    choice = server.ask(history, tools=TOOLS, tool_choice="none", max_tokens=1, return_token_ids=True)[
        "choices"
    ][0]
    prompt = server.engine.tokenizer.decode(choice["prompt_token_ids"])
    assert '"name": "time"' in prompt
    assert '{"city": "Oslo"}}' in prompt
    assert "user: <tool_response>\n-3\n" in prompt


def test_a_call_that_the_model_makes_of_itself_is_found(tiny):
    engine = Engine(tiny(), {"method": "ngram", "num_speculative_tokens": 8})
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    script_answer(engine, engine.tokenizer.encode(f"One moment.\n{call}</s>"))
    with LocalServer(engine) as server:
        response = server.ask(CHAT, tools=TOOLS)
        ignored = server.ask(CHAT, tools=TOOLS, tool_choice="none")["choices"][0]
    (choice,) = response["choices"]
    assert (choice["message"]["content"], calls(choice["message"])) == (
        "One moment.",
        [("weather", {"city": "Oslo"})],
    )
    assert (choice["finish_reason"], ignored["finish_reason"]) == ("tool_calls", "stop")
    assert ignored["message"]["content"].endswith(call)
    assert accepted(response) > 10


@pytest.mark.parametrize("added", [False, True], ids=["tags as text", "tags as special tokens"])
def test_thinking_is_free_and_the_answer_after_it_is_constrained(tiny, tmp_path, added):
    model = shutil.copytree(tiny(vocab_size=260), tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    if added:
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
        tokenizer.save_pretrained(model)
    engine = Engine(str(model), {"model": str(model)}).favour_speculation()
    with LocalServer(engine, chat_template=THINKING) as server:
        fields = {"guided_choice": ["yes", "no"], "max_tokens": 60}
        assert server.ask(CHAT, **fields)["choices"][0]["message"]["content"] in ("yes", "no")
        script_answer(engine, tokenizer.encode("<think>Hm</think>"))
        fields["chat_template_kwargs"] = {"think": True}
        chat = [{"role": "user", "content": "?"}]
        response, chunks = server.ask(chat, **fields), list(server.stream(chat, **fields))
    message, deltas = response["choices"][0]["message"], [c["choices"][0]["delta"] for c in chunks[:-1]]
    assert (message["reasoning_content"], message["content"] in ("yes", "no")) == ("Hm", True)
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Hm"
    assert "".join(delta["content"] or "" for delta in deltas) == message["content"]
    assert accepted(response) > 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "not in tools"),
        ({"tools": [{"type": "function"}]}, "tools.0"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "not in tools"),
        ({"response_format": {"type": "json_schema"}}, "json_schema is missing"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "only one of"),
        ({"guided_regex": "a", "min_tokens": 3}, "min_tokens"),
        ({"guided_regex": "[a"}, "cannot be used"),
        ({"guided_choice": ["a" * 300_000]}, "256 KiB"),
        ({"echo": True}, "echo"),
    ],
)
def test_what_cannot_be_honoured_is_named(server, fields, cause):
    response = server.post(CHAT, **fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_grammar_that_would_crash_or_stall_is_refused_while_a_stream_flows(tiny):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(7000)}
    deep = {"$ref": "#/$defs/0", "$defs": links | {"7000": {"type": "string"}}}
    with LocalServer(Engine(tiny(), {"method": "suffix"})) as server:
        stream = server.stream("a", max_tokens=1000, ignore_eos=True)
        next(stream)
        for fields, cause in [
            ({"guided_json": deep}, "nested too deeply"),
            ({"guided_regex": "a?" * 100_000}, "to compile"),
        ]:
            response = server.post(CHAT, **fields)
            assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True)
        assert list(stream)[-1]["usage"]["completion_tokens"] == 1000
        assert server.text("a", guided_choice=["yes"]) == "yes"


def test_a_stop_string_applies_to_the_answer_only(tiny):
    engine = Engine(tiny(), {"method": "ngram"})
    script_answer(engine, engine.tokenizer.encode("<think>Observation: none</think>Act. Observation: x</s>"))
    with LocalServer(engine, chat_template=template("qwen3")) as server:
        (choice,) = server.ask(CHAT, stop=["Observation:"], max_tokens=80)["choices"]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == (
        "Observation: none",
        "Act. ",
    )
    assert choice["stop_reason"] == "Observation:"


@pytest.mark.parametrize(
    ("family", "answer"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary"
            ' to=functions.weather <|constrain|>json<|message|>{"city": "CITY"}<|call|>',
        ),
        (
            "gemma4",
            '<|channel>thought\nHm<channel|><|tool_call>call:weather{city:<|"|>CITY<|"|>}<tool_call|><|tool_response>',
        ),
        (
            "glm4_7",
            "Hm</think><tool_call>weather<arg_key>city</arg_key><arg_value>CITY</arg_value></tool_call><|observation|>",
        ),
    ],
    ids=["gptoss", "gemma4", "glm4_7"],
)
def test_a_call_in_special_tokens_ends_at_its_own_token_and_strict_mends_it(tiny, tmp_path, family, answer):
    model = shutil.copytree(tiny(vocab_size=272), tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(markers(chat_format(template(family))), special_tokens=True)
    tokenizer.save_pretrained(model)
    engine = Engine(str(model), {"method": "ngram"})
    script_answer(engine, tokenizer.encode(answer.replace("CITY", "Lisa") + "and on"))
    # The template's own prompt is too long for the tiny model, and only its ending matters here.
    brief = "{% if false %}" + template(family) + "{% endif %}?" + "<think>" * (family == "glm4_7")
    with LocalServer(engine, chat_template=brief) as server:
        for strict, choice, city in (
            (False, "auto", "Lisa"),
            (True, "auto", "Lima"),
            (False, "required", "Lima"),
        ):
            tools = [{"function": {"name": "weather", "parameters": CITY, "strict": strict}}]
            (found,) = server.ask(CHAT, tools=tools, tool_choice=choice, max_tokens=120)["choices"]
            message = found["message"]
            assert (found["finish_reason"], calls(message)) == ("tool_calls", [("weather", {"city": city})])
            assert (message["reasoning_content"], message["content"]) == ("Hm", None)
