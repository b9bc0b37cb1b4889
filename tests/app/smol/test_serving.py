import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from click.testing import CliRunner
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families

from app.cli.main import main
from engine.cache.block_table import BLOCK_TOKENS
from tests.support.models import SMOL, cycle, stock_greedy, stock_logits
from tests.support.server import accepted, joined, speculation, wait_for

GOLD = 4231
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def depth(count, **more):
    return {"speculation": {"num_speculative_tokens": count, "method": "draft_model"} | more}


def test_the_roles_are_separate_processes(server):
    actors = server.stats()["actors"]
    assert sorted(actor["role"] for actor in actors) == ["draft", "metrics", "router", "target"]
    assert len({actor["pid"] for actor in actors}) == 4


@pytest.mark.parametrize("method", ["draft_model", "ngram"])
def test_greedy_text_is_transformers(server, method):
    response = server.ask(cycle(2), max_tokens=20, return_token_ids=True, speculation={"method": method})
    choice = response["choices"][0]
    assert [tuple(choice["token_ids"])] == stock_greedy(SMOL, (tuple(choice["prompt_token_ids"]),), 20)
    assert accepted(response) > 0


def test_the_openai_client(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=server.http)
    assert [model.id for model in client.models.list()] == ["smol"]
    whole = client.chat.completions.create(model="smol", messages=CHAT, temperature=0)
    chunks = list(client.chat.completions.create(model="smol", messages=CHAT, temperature=0, stream=True))
    assert "Paris" in whole.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    with pytest.raises(openai.NotFoundError, match="'other' does not exist"):
        client.completions.create(model="other", prompt="a")


def test_responses_have_openais_types(server):
    Completion.model_validate(server.ask("a", logprobs=2), strict=True)
    ChatCompletion.model_validate(server.ask(CHAT, logprobs=True, top_logprobs=2), strict=True)
    for chunk in server.stream(CHAT, logprobs=True):
        ChatCompletionChunk.model_validate(chunk, strict=True)


def test_a_stop_token_inside_a_run(server):
    response = server.ask(cycle(4), max_tokens=30, stop_token_ids=[GOLD], logprobs=0, **depth(15))
    choice = response["choices"][0]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (
        " red green blue",
        "stop",
        GOLD,
    )
    assert response["usage"]["completion_tokens"] == len(choice["logprobs"]["tokens"]) == 4
    assert accepted(response) >= 3


def test_the_end_of_a_chat_inside_a_run(server):
    response, plain = (server.ask(CHAT, logprobs=True, **depth(count)) for count in (15, 0))
    choice, tokens = response["choices"][0], response["usage"]["completion_tokens"]
    assert (choice["message"], choice["finish_reason"]) == (plain["choices"][0]["message"], "stop")
    assert tokens == plain["usage"]["completion_tokens"] == len(choice["logprobs"]["content"]) < 15
    assert choice["logprobs"]["content"][-1]["token"] == "<|im_end|>"
    assert accepted(response) >= tokens - 1


@pytest.mark.parametrize(("stop", "text"), [("blue", " red green "), ("en blue g", " red gre")])
def test_a_stop_string_inside_a_run(server, stop, text):
    fields = {"max_tokens": 30, "stop": [stop]} | depth(15)
    response, chunks = server.ask(cycle(4), **fields), list(server.stream(cycle(4), **fields))
    assert response["choices"][0]["text"] == joined(chunks) == text
    assert response["choices"][0]["finish_reason"] == chunks[-2]["choices"][0]["finish_reason"] == "stop"
    assert accepted(response) == accepted(chunks[-1]) > 0


@pytest.mark.parametrize("count", range(1, 14))
def test_max_tokens_is_exact(server, count):
    *chunks, last = server.stream(cycle(4), max_tokens=count, ignore_eos=True, logprobs=1, **depth(5))
    entries = [token for chunk in chunks for token in chunk["choices"][0]["logprobs"]["tokens"]]
    assert len(joined(chunks).split()) == len(entries) == last["usage"]["completion_tokens"] == count
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert (accepted(last) > 0) == (count > 2)


@pytest.mark.parametrize("count", [16, 13])
def test_characters_of_several_tokens_stream_whole(server, count):
    prompt = " 🦊🌙雪" * 6
    response = server.ask(prompt, max_tokens=count, **depth(4))
    text = response["choices"][0]["text"]
    assert joined(server.stream(prompt, max_tokens=count, **depth(4))) == text
    assert len(text) > 3
    assert prompt.startswith(text)
    assert accepted(response) > 0


@pytest.mark.parametrize(
    "fields",
    [
        {"frequency_penalty": 2},
        {"presence_penalty": 2},
        {"repetition_penalty": 1.8},
        {"min_tokens": 9, "stop_token_ids": [GOLD]},
    ],
)
def test_penalties_see_the_draft_tokens_before_them(server, fields):
    response = server.ask(cycle(4), max_tokens=24, **fields)
    assert response["choices"][0]["text"] == server.plain(cycle(4), max_tokens=24, **fields)
    assert accepted(response) > 0


def test_logprobs_are_the_targets_for_accepted_and_bonus_tokens(server):
    response, plain = (server.ask("My cat", max_tokens=12, logprobs=3, **depth(count)) for count in (4, 0))
    ours, theirs = (each["choices"][0]["logprobs"] for each in (response, plain))
    assert ours["token_logprobs"] == pytest.approx(theirs["token_logprobs"], abs=1e-3)
    assert ours["top_logprobs"] == [pytest.approx(top, abs=1e-3) for top in theirs["top_logprobs"]]
    assert [len(top) for top in ours["top_logprobs"]] == [3] * 12
    assert speculation(response)["acceptance_histogram"][4] == 2


def test_echo_gives_the_prompt_and_its_logprobs(server):
    prompt = cycle(12)
    fields = {"echo": True, "logprobs": 1, "return_token_ids": True}
    alone, longer = (server.ask(prompt, max_tokens=count, **fields) for count in (0, 6))
    choice, tokens = alone["choices"][0], alone["choices"][0]["prompt_token_ids"]
    expected = stock_logits(SMOL, tokens)[:-1].log_softmax(1)[range(len(tokens) - 1), tokens[1:]].tolist()
    assert (choice["text"], alone["usage"]["completion_tokens"]) == (prompt, 0)
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([None, *expected], abs=1e-3)
    assert "".join(longer["choices"][0]["logprobs"]["tokens"]) == longer["choices"][0]["text"] == cycle(13)
    assert joined(server.stream(tokens, max_tokens=6, echo=True)) == cycle(13)
    assert accepted(longer) > 0


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object"}, "max_tokens": 8}, r'(?s)\{\s*".*'),
        ({"structured_outputs": {"regex": r"The answer is \w{3,8}\."}}, r"The answer is \w{3,8}\."),
        (
            {"guided_choice": ['It is "Paris", of course', "It is Zürich"]},
            'It is ("Paris", of course|Zürich)',
        ),
    ],
)
def test_structured_output_is_what_plain_decoding_gives(server, fields, pattern):
    response, plain = (server.ask(CHAT, **fields, **depth(count)) for count in (4, 0))
    assert response["choices"] == plain["choices"]
    assert re.fullmatch(pattern, response["choices"][0]["message"]["content"])
    assert accepted(response) > 0


def test_check_passes(server):
    result = CliRunner().invoke(
        main, ["check", "--url", server.url, "--num-prompts", "1", "--max-tokens", "12"]
    )
    assert (result.exit_code, "4 answers were the same" in result.output) == (0, True)


def test_a_seed_decides_the_text(server):
    fields = {"temperature": 0.9, "top_p": 0.95, "max_tokens": 16, "ignore_eos": True}
    response = server.ask("Once", seed=1, n=2, **fields)
    first, second = (choice["text"] for choice in response["choices"])
    assert first == server.plain("Once", seed=1, **fields) != second
    assert server.text("Once", **fields) != server.text("Once", **fields)


def test_a_repeated_prompt_is_cached_on_target_and_draft(server):
    first, second = (server.ask(cycle(100), max_tokens=16, cache_salt="twice", **depth(4)) for _ in range(2))
    assert (first["choices"], speculation(first)) == (second["choices"], speculation(second))
    assert speculation(first)["acceptance_histogram"] == [0, 0, 0, 0, 3]
    assert first["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert (
        second["usage"]["prompt_tokens_details"]["cached_tokens"]
        >= second["usage"]["prompt_tokens"] - BLOCK_TOKENS
    )


def test_a_stream_flows_while_another_prompt_is_read_in_chunks(server):
    flowing = server.stream(cycle(2), max_tokens=900, ignore_eos=True, **depth(0))
    next(flowing)
    with ThreadPoolExecutor(1) as pool:
        first_token, tokens = threading.Event(), 0

        def long_prompt():
            chunks = server.stream(cycle(50), max_tokens=16, cache_salt="chunked", **depth(4))
            first = next(chunks)
            first_token.set()
            return [first, *chunks]

        answer = pool.submit(long_prompt)
        while not first_token.is_set():
            tokens += len(joined([next(flowing)]).split())
        chunks = answer.result()
    flowing.close()
    assert tokens >= 300 // 32 - 2  # a token for each chunk of the prompt
    assert joined(chunks) == server.plain(cycle(50), max_tokens=16)
    assert speculation(chunks[-1])["acceptance_histogram"] == [0, 0, 0, 0, 3]


def test_counts_reach_stats_metrics_and_the_console(server):
    def counts():
        stats = server.stats()["speculation"]
        return stats["num_drafts"], stats["num_draft_tokens"], stats["num_accepted_tokens"]

    wait_for(lambda: not server.stats()["requests"]["running"])
    before = counts()
    own = speculation(server.ask(cycle(3), max_tokens=21, **depth(4, tag="<b>colours")))
    assert [after - was for after, was in zip(counts(), before, strict=True)] == [4, 16, 16]
    assert own == {
        "mean_acceptance_length": 5,
        "draft_acceptance_rate": 1,
        "acceptance_histogram": [0, 0, 0, 0, 4],
        "num_spec_steps": 4,
        "num_draft_tokens": 16,
        "num_accepted_draft_tokens": 16,
        "num_spec_tokens": 4,
    }
    stats = server.stats()
    assert stats["breakdowns"]["tag"]["<b>colours"]["num_drafts"] == 4
    assert stats["speculation"]["speedup"] > 0
    assert min(stats["time"]["phase_seconds"].values()) > 0

    samples = [
        s
        for family in text_string_to_metric_families(server.http.get("/metrics").text)
        for s in family.samples
    ]
    labels = {"model_name": "smol", "engine": "0"}
    values = {s.name: s.value for s in samples if s.labels in (labels, labels | {"position": "0"})}
    names = ("num_drafts", "num_draft_tokens", "num_accepted_tokens", "num_accepted_tokens_per_pos")
    first_position = stats["speculation"]["num_accepted_tokens_per_pos"][0]
    assert [values[f"vllm:spec_decode_{name}_total"] for name in names] == [*counts(), first_position]
    assert values["vllm:time_to_first_token_seconds_count"] > 0
    assert {s.labels["phase"] for s in samples if "phase" in s.labels} == set(stats["time"]["phase_seconds"])
    wait_for(
        lambda: re.search(
            r"SpecDecoding metrics: .* Drafts: [1-9]\d*, System efficiency: .*, Speedup: \d", server.console
        )
    )
    assert "Colours" not in server.console


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
        (b'{"prompt": ' + b"[" * 9999 + b"]" * 9999 + b"}", 400, "recursion"),
        (b'{"prompt": "' + b"a" * (9 << 20) + b'"}', 413, "8 MiB"),
        ({"prompt": None}, 400, "prompt"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": [49152]}, 400, "49152"),
        ({"prompt": ["a", "b " * 2000]}, 400, "1024"),
        ({"prompt": "b " * 2_000_000}, 400, "1024"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"max_tokens": 10**30}, 400, "1024"),
        ({"temperature": -1}, 400, "temperature"),
        ({"top_p": -0.1}, 400, "top_p"),
        ({"seed": 2**70}, 400, "seed"),
        ({"n": 1025}, 400, "n"),
        ({"stop": ["a"] * 65}, 400, "stop"),
        ({"stop_token_ids": [-1]}, 400, "stop_token_ids"),
        ({"logit_bias": {"99999": 1}}, 400, "logit_bias"),
        ({"best_of": 3}, 400, "best_of"),
        ({"speculation": {"num_speculative_tokens": -1}}, 400, "num_speculative_tokens"),
        ({"speculation": {"depth": 3}}, 400, "speculation.depth"),
        ({"speculation": {"method": "medusa"}, "stream": True}, 400, "medusa"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_openais_error_naming_the_cause(server, body, status, cause):
    content = {"content": body} if isinstance(body, bytes) else {"json": {"prompt": "a"} | body}
    response = server.http.post("/v1/completions", **content)
    assert (response.status_code, set(response.json()["error"])) == (
        status,
        {"message", "type", "param", "code"},
    )
    assert cause in response.json()["error"]["message"]


def test_bad_chats_and_routes_disturb_no_stream(server):
    stream = server.stream(cycle(4), max_tokens=60)
    first = next(stream)
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
    for fields in (
        {"messages": []},
        {"messages": [image]},
        {"messages": [{"role": "cat"}]},
        {"chat_template_kwargs": {"chat_template": "x"}},
    ):
        assert server.post(CHAT, **fields).status_code == 400
    assert server.http.get("/nothing").json()["error"]["code"] == "not_found"
    assert server.http.get("/v1/completions").status_code == 405
    assert joined([first, *stream]) == server.plain(cycle(4), max_tokens=60)


def test_a_client_that_never_reads_holds_up_nobody(server):
    body = b'{"prompt": "a", "max_tokens": 60, "ignore_eos": true, "stream": true, "logprobs": 20, "n": 4}'
    finished = server.stats()["requests"]["finished"].get("length", 0)
    with socket.socket() as slow:
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        slow.connect(("127.0.0.1", server.port))
        slow.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        assert server.text(cycle(4), max_tokens=3) == " red green blue"
        wait_for(lambda: server.stats()["requests"]["finished"]["length"] == finished + 5)


def test_bench(server, tmp_path):
    def bench(*args):
        result = CliRunner().invoke(main, ["bench", "--max-tokens", "8", *map(str, args)])
        assert result.exit_code == 0, result.output
        return result

    (tmp_path / "prompts.txt").write_text(
        "Count to ten.\r\n\r\nName three colours.\r\n", encoding="utf-8-sig"
    )
    result = bench(
        "--url",
        server.url,
        "--peer",
        f"other={server.url}/v1",
        "--prompts",
        tmp_path / "prompts.txt",
        "--json",
    )
    overall = json.loads(result.stdout)["summary"]["overall"]
    assert list(overall) == ["plain", "speculative", "other"]
    assert overall["speculative"]["same_text_as_plain"] == 2
    assert overall["speculative"]["mean_acceptance_length"] > 2
    assert overall["plain"]["mean_acceptance_length"] is None
    assert "6/6 requests" in result.stderr

    (tmp_path / "report.json").write_text(result.stdout, encoding="utf-16")
    table = bench("--merge", tmp_path / "report.json", "--plot", tmp_path / "plot.png").stdout
    assert f"{overall['speculative']['speedup']:.2f}x" in table
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_http_port_is_bound_to_loopback(server):
    listening = [
        c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr.port == server.port
    ]
    assert set(listening) == {"127.0.0.1"}
