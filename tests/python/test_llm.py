"""`LLM`'s results, on a server in this process."""

import asyncio
import dataclasses
import time

import numpy as np
import pytest
import torch

from outrider import LLM, BatchError, SamplingParams, StructuredOutputsParams
from outrider.metrics import Gauge, Histogram
from tests.support.engine import Engine
from tests.support.local import LocalServer, attached_llm

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def server(tiny):
    engine = Engine(tiny(), {"model": tiny(noise=0.1)}, max_model_len=128).favour_speculation()
    with LocalServer(engine) as server:
        yield server


@pytest.fixture
def llm(server):
    return attached_llm(server)


def test_results_come_in_order_with_a_bar(llm, server, capsys):
    prompts = [f"Prompt {n}" for n in range(12)]
    params = [SamplingParams(temperature=0, max_tokens=30 - n, ignore_eos=True) for n in range(12)]
    replies = llm.generate(prompts, params)
    assert "12/12" in capsys.readouterr().err
    assert [reply.prompt for reply in replies] == prompts
    assert [len(reply.outputs[0].token_ids) for reply in replies] == list(range(30, 18, -1))
    assert replies[3].outputs[0].text == server.plain(prompts[3], max_tokens=27, ignore_eos=True)
    counts = [reply.speculative_decoding for reply in replies]
    assert (
        0 < sum(c["num_accepted_draft_tokens"] for c in counts) < sum(c["num_draft_tokens"] for c in counts)
    )


def test_every_form_of_a_prompt_gives_the_same_answer(llm):
    (first,) = llm.generate("Hello", GREEDY, use_tqdm=False)
    ids = first.prompt_token_ids
    for prompt in ({"prompt": "Hello"}, {"prompt_token_ids": ids}, ids, [ids]):
        assert [reply.outputs for reply in llm.generate(prompt, GREEDY)] == [first.outputs]
    assert llm.generate([]) == []


def test_chats_use_the_template_also_inside_a_running_loop(llm, server):
    async def notebook():
        return llm.chat([CHAT, CHAT], GREEDY)

    expected = server.ask(CHAT, max_tokens=12, ignore_eos=True, return_token_ids=True)["choices"][0]
    for reply in (*asyncio.run(notebook()), *llm.chat(CHAT, GREEDY)):
        assert reply.prompt_token_ids == expected["prompt_token_ids"] and "Hello" in reply.prompt
        assert reply.outputs[0].token_ids == expected["token_ids"]


def test_logprobs_are_by_token_id(llm):
    (reply,) = llm.generate(
        "Hi there", SamplingParams(n=2, seed=1, max_tokens=4, logprobs=2, prompt_logprobs=1)
    )
    assert [output.index for output in reply.outputs] == [0, 1]
    for output in reply.outputs:
        own = [place[token].logprob for token, place in zip(output.token_ids, output.logprobs, strict=True)]
        assert output.cumulative_logprob == pytest.approx(sum(own))
        first, second, *_ = output.logprobs[0].values()
        assert (first.rank, second.rank) == (1, 2) and first.logprob >= second.logprob
    first, *rest = zip(reply.prompt_token_ids, reply.prompt_logprobs, strict=True)
    assert first[1] is None and "".join(place[token].decoded_token for token, place in rest).endswith(
        "i there"
    )


@pytest.mark.parametrize("limit", [None, 1000])
def test_an_answer_ends_with_the_context(llm, limit):
    (reply,) = llm.generate([[5] * 100], SamplingParams(max_tokens=limit, ignore_eos=True))
    assert (len(reply.outputs[0].token_ids), reply.outputs[0].finish_reason) == (28, "length")


def test_structured_output_and_a_prediction(llm):
    params = SamplingParams(
        structured_outputs=StructuredOutputsParams(choice=["yes", "no"]), prediction="yes"
    )
    assert llm.generate("Well?", params)[0].outputs[0].text in ("yes", "no")


def test_a_bad_prompt_loses_no_other(llm):
    with pytest.raises(BatchError, match=r"1 of 3 prompts failed\. Prompt 1: .*context length") as failure:
        llm.generate(["One", "x" * 200, "Three"], GREEDY)
    assert [reply and reply.prompt for reply in failure.value.outputs] == ["One", None, "Three"]


@pytest.mark.parametrize(
    ("prompts", "params", "cause"),
    [
        ("Hi", SamplingParams(top_p=2), "top_p"),
        (["a", "b"], [GREEDY], "2 prompts, but 1"),
        ({"prompt": "a", "multi_modal_data": {}}, None, "multi_modal_data"),
    ],
)
def test_a_mistake_is_named(llm, prompts, params, cause):
    with pytest.raises(ValueError, match=cause):
        llm.generate(prompts, params)


def test_a_model_that_cannot_start_raises_its_cause(tiny):
    with pytest.raises(ValueError, match="tensor_paralel_size"):
        LLM(tiny(), tensor_paralel_size=2)


def test_no_kind_of_bad_prompt_loses_a_result(llm):
    prompts = [float("nan"), "One", None, b"bytes", [1.5], {"text": "a"}, object(), "\ud800", "Two"]
    with pytest.raises(
        BatchError, match="Prompt 0: A prompt is a text or a list of token ids, not nan"
    ) as failure:
        llm.generate(prompts, GREEDY)
    assert [reply.prompt for reply in failure.value.outputs if reply] == ["One", "Two"]
    with pytest.raises(BatchError) as failure:
        llm.generate(["One", "Two"], [SamplingParams(seed=object()), GREEDY])
    assert list(failure.value.errors) == [0] and failure.value.outputs[1].prompt == "Two"


def test_numpys_numbers_and_arrays_are_taken(llm):
    usual = SamplingParams(seed=3, temperature=0.5, max_tokens=6, logit_bias={7: 2}, stop_token_ids=[9])
    numpys = SamplingParams(
        seed=np.int64(3),
        temperature=np.float32(0.5),
        max_tokens=np.int32(6),
        logit_bias={np.int64(7): np.float32(2)},
        stop_token_ids=np.array([9]),
    )
    (expected,) = llm.generate([5, 6, 7], usual)
    for prompts in (np.array([5, 6, 7]), np.array([[5, 6, 7]]), torch.tensor([5, 6, 7])):
        assert [reply.outputs for reply in llm.generate(prompts, numpys)] == [expected.outputs]
    assert [reply.prompt for reply in llm.generate(np.array(["a", "b"]), numpys)] == ["a", "b"]


def test_none_stands_for_what_a_script_does_not_use(llm):
    nothing = dict.fromkeys(field.name for field in dataclasses.fields(SamplingParams))
    params = SamplingParams(**nothing | {"temperature": 0, "max_tokens": 12, "ignore_eos": True})
    prompt = {"prompt": "Hello", "multi_modal_data": None}
    (reply,) = llm.generate(prompt, params, lora_request=None, priority=None)
    assert reply.outputs == llm.generate("Hello", GREEDY)[0].outputs
    assert llm.chat(CHAT, params, lora_request=None, chat_template=None, tools=None)
    with pytest.raises(ValueError, match="lora_request"):
        llm.generate("Hello", params, lora_request=object())
    with pytest.raises(ValueError, match="truncate_prompt_tokens"):
        llm.generate("Hello", SamplingParams(truncate_prompt_tokens=2))


def test_allowed_ids_bad_words_and_no_text(llm):
    a, b = llm.get_tokenizer().encode("ab")
    params = SamplingParams(allowed_token_ids=[a, b], bad_words=["aa"], seed=1, logprobs=0, max_tokens=30)
    (output,) = llm.generate("Hello", params)[0].outputs
    assert set(output.text) == {"a", "b"} and "aa" not in output.text
    (bare,) = llm.generate("Hello", dataclasses.replace(params, detokenize=False))[0].outputs
    assert (bare.text, bare.token_ids) == ("", output.token_ids)
    assert bare.logprobs[0][bare.token_ids[0]].decoded_token is None


def test_the_tokenizer_is_the_servers(llm):
    tokenizer, (reply,) = llm.get_tokenizer(), llm.chat(CHAT, GREEDY)
    assert tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False) == reply.prompt
    assert (tokenizer.encode(reply.prompt), tokenizer.eos_token) == (reply.prompt_token_ids, "</s>")


def test_metrics_of_the_server_and_of_a_request(llm):
    before = {metric.name: metric for metric in llm.get_metrics()}
    began, (reply,), ended = time.monotonic(), llm.generate("Hello", GREEDY), time.monotonic()
    stats, after = reply.metrics, {metric.name: metric for metric in llm.get_metrics()}
    assert began < stats.queued_ts <= stats.scheduled_ts < stats.first_token_ts < stats.last_token_ts < ended
    name = "vllm:generation_tokens"
    assert after[name].value - before[name].value == stats.num_generation_tokens == 12
    by_position = after["vllm:spec_decode_num_accepted_tokens_per_pos"]
    assert sum(by_position.values) == after["vllm:spec_decode_num_accepted_tokens"].value > 0
    latency = after["vllm:time_to_first_token_seconds"]
    assert isinstance(latency, Histogram) and latency.buckets["+Inf"] == latency.count > 0
    assert after["vllm:num_requests_running"] == Gauge("vllm:num_requests_running", latency.labels, 0)
