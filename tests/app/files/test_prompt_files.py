import csv
import hashlib
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.files.prompt import Prompt, PromptError
from app.files.reading import read_prompts
from engine.errors import ConfigError

SEEDED = settings(derandomize=True, max_examples=120, deadline=None)
RECORDS = [
    {"category": "coding", "turns": ["Écris\u2028du code", "More"]},
    {"category": "qa", "prompt": "Why?"},
]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "Two?"},
]
ANSWERED = [*CHAT, {"role": "assistant", "content": "No."}]
SHAREGPT = [
    {"from": {"user": "human", "assistant": "gpt"}.get(m["role"], "system"), "value": m["content"]}
    for m in ANSWERED
]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def read(content, name="prompts"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(folder / name)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(read, encoding, newline):
    def saved(text):
        return read(text.replace("\n", newline).encode(encoding))

    expected = [Prompt("conversation", "Écris\u2028du code"), Prompt("qa", "Why?")]
    assert saved("\n" + "\n \n".join(json.dumps(each, ensure_ascii=False) for each in RECORDS)) == expected
    assert saved(json.dumps(RECORDS, indent=2)) == expected
    assert saved("\n".join(json.dumps(each, indent=2) for each in RECORDS)) == expected
    assert saved("\n{a} é \n\nb\n") == [Prompt("text", "{a} é"), Prompt("text", "b")]
    assert saved('id,prompt\n1,"a,\né"\n') == [Prompt("text", "a,\né")]


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world", "Yes, please"],
        ["Define prompt, text, question", "One, two, three"],
        ["prompt", "text"],
        ['"Quoted," she said', "a;b"],
        ['{"id": 1} in YAML, please', "[1] is a list"],
    ],
)
def test_plain_lines_stay_prompts(read, lines):
    assert [prompt.text for prompt in read("\n".join(lines), "prompts.txt")] == lines


@pytest.mark.parametrize(
    "table",
    [
        'id,prompt,category\n1,"Why, then?",qa\n',
        "Category;PROMPT;Expected answer\nqa;Why, then?;x\n;;\n",
        "sep=;\n category ; Question \nqa; Why, then? \n",
        "\tText\tcategory\n0\tWhy, then?\tqa\n",
        'Our prompts,,\n\nprompt,category,\nprompt,category\n"Why, then?",qa,\n',
    ],
)
def test_a_table_gives_only_its_prompts(read, table):
    assert read(table, "prompts.CSV") == [Prompt("qa", "Why, then?")]


def test_other_layouts_of_a_table(read):
    assert [each.text for each in read('prompt\nWhy, then?\n"a\nb"\n', "p.csv")] == ["Why, then?", "a\nb"]
    assert read("instruction,input,output\nAdd.,1 2,3\n", "p.csv")[0].text == "Add.\n\n1 2"
    assert read("System prompt,prompt\nBe brief.,One?\n", "p.csv")[0].messages == CHAT[:2]
    assert len(read(f"prompt\n{'a' * 200_000}\n", "p.csv")[0].text) == 200_000


@pytest.mark.parametrize(
    "record",
    [
        {"messages": ANSWERED},
        ANSWERED,
        {"prompt": CHAT},
        {"id": "a", "conversations": SHAREGPT},
        {"system": "Be brief.", "conversations": SHAREGPT[1:]},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]},
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": CHAT}},
        {"url": "/v1/responses", "body": {"instructions": "Be brief.", "input": CHAT[1:]}},
    ],
)
def test_a_conversation_is_kept_up_to_its_last_user_turn(read, record):
    for text in (f"{json.dumps(record)}\n" * 2, json.dumps([record] * 2, indent=1)):
        assert [prompt.messages for prompt in read(text)] == [CHAT] * 2


def test_tools_and_calls_are_kept_and_a_batch_of_completions_gives_each_prompt(read):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    tool = {"type": "function", "function": {"name": "f"}}
    turns = [CHAT[1], {"role": "assistant", "content": "", "tool_calls": [call]}]
    turns += [{"role": "tool", "content": "4", "tool_call_id": "a"}, CHAT[3]]
    (prompt,) = read(json.dumps({"messages": turns, "tools": [tool]}))
    assert (prompt.messages, prompt.tools) == (turns, (tool,))
    batch = read('{"url": "/v1/completions", "body": {"prompt": ["a", "b"]}}')
    assert batch == [Prompt("text", text, completion=True) for text in "ab"]


def test_a_prompt_has_the_digest_that_version_1_reports_hold_and_a_conversation_has_its_own(read):
    records = [{"prompt": ["Two?"]}, {"messages": CHAT[3:]}, {"messages": CHAT}, {"messages": CHAT[1:]}]
    keys = [prompt.key for prompt in read(json.dumps(records))]
    assert keys[:2] == [hashlib.sha256(b"Two?").hexdigest()[:12]] * 2 and len(set(keys)) == 3


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p", "\n\n", "no prompts"),
        ("p", '{"prompt": "a"},\n{"prompt": "b"}', "line 1: this is not a JSON object"),
        ("p.txt", "prompt,id\na\nb,1", "line 2: this row has 1 cells"),
        ("p.json", "[]", "no prompts"),
        ("p.csv", "id,prompt\n", "no prompts"),
        ("p", '{"prompt": "a"}\n\n{"prompt": ', "line 3: this is not a JSON object"),
        ("p", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "delimiter at line 3"),
        ("p", '{"prompt": "a"}\n{"question": "b"}', 'line 2: expected a prompt in "turns"'),
        ("p", '{"prompt": "a"}\n{"prompt": ["a", "b"]}', 'line 2: "prompt" is a list of 2'),
        ("p", '{"messages": [{"role": "system", "content": "a"}]}', "line 1: .* no user turn"),
        ("p", '[{"conversations": [{"from": "cat", "value": "a"}]}]', "entry 1: .* the role 'cat'"),
        ("p", '{"messages": [{"role": "user", "content": [{"image_url": "a"}]}]}', "not text"),
        ("p", '{"url": "/v1/embeddings", "body": {"input": "a"}}', "line 1: .*/v1/embeddings"),
        ("p.json", "[" * 100_000, "nested too deeply"),
        ("p.csv", "Why?,text\nHow?,text\n", "line 1: expected a header"),
        ("p.csv", "text,question\na,b\n", "line 1: any of the columns"),
        ("p.csv", 'id,prompt\n1,"a\nb"\n2,c, d\n', "line 4: this row has 3 cells"),
        ("p.csv", "id,prompt\n1,a\nb\n", "line 3: this row has 1 cells"),
        ("p.csv", 'id,prompt\n1,"a\n2,b\n', "line 2: a quoted cell is not closed"),
        ("p.csv", "id,prompt\n1,\n", 'line 2: the column "prompt" is empty'),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_refused_with_its_line(read, name, content, cause):
    with pytest.raises(PromptError, match=cause):
        read(content, name)


TEXTS = st.text("ab é你,;|\t\n\"'{[", min_size=1).map(str.strip).filter(bool)


@SEEDED
@given(
    st.lists(TEXTS, min_size=1, max_size=4), st.sampled_from(",;\t|"), st.permutations(["Prompt", "id", "x"])
)
def test_any_table_that_is_written_is_read_back(read, texts, separator, names):
    writer = csv.DictWriter(saved := io.StringIO(), names, delimiter=separator)
    writer.writeheader()
    writer.writerows({"Prompt": text, "id": number} for number, text in enumerate(texts))
    for name in ("p.csv", "p"):
        assert [prompt.text for prompt in read(saved.getvalue(), name)] == texts


WORDS = st.sampled_from(
    ["prompt", "turns", "messages", "conversations", "role", "content", "from", "value", "user", "text"]
    + ["body", "url", "input", "/v1/responses", "tools", "function", "system", "category", "\ud800", ""]
)
VALUES = st.recursive(
    WORDS | st.sampled_from([None, 1, True, CHAT, CHAT[1]]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)
SAMPLES = st.sampled_from([json.dumps({"messages": CHAT}).encode(), b'id;prompt\n1;"a\nb"\n2;c\n'])
DAMAGED = st.builds(
    lambda whole, at, junk: whole[:at] + junk + whole[at + 1 :],
    SAMPLES,
    st.integers(0, 60),
    st.binary(max_size=3),
)


@settings(SEEDED, max_examples=400)
@given(VALUES.map(json.dumps) | DAMAGED | st.binary(), st.sampled_from(["p", "p.csv", "p.jsonl"]))
def test_any_file_gives_prompts_that_can_be_sent_or_is_refused_by_name(read, content, name):
    try:
        prompts = read(content, name)
    except ConfigError as error:
        assert f"/{name}" in str(error)
    else:
        assert prompts and all(prompt.text.strip() and prompt.key for prompt in prompts)
        json.dumps([prompt.messages for prompt in prompts], ensure_ascii=False).encode()
