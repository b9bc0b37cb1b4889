"""Clients that people use, unmodified. `make test` installs the larger ones in a venv of their own."""

import asyncio
import json
import subprocess
from typing import Literal

import openai
import pydantic
import pytest

from engine.loader.tokenizer import load_tokenizer
from tests.support.models import SMOL, downloaded, stock_logits
from tests.support.server import ROOT, private_environment

CLIENTS = ROOT / ".venv-clients" / "bin"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
ASK = {"model": "smol", "messages": CHAT, "temperature": 0}


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Lyon"]
    on_the_coast: bool


@pytest.fixture
def run(server, tmp_path):
    if not (CLIENTS / "guidellm").exists():
        pytest.skip("needs the clients' venv, which `make test` sets up")
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_DATASETS_CACHE": str(tmp_path / "datasets")}

    def run(name, *args):
        before = server.stats()["tokens"]["prompt"]
        environment = private_environment(tmp_path) | offline
        done = subprocess.run(
            [CLIENTS / name, *args], env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
        assert server.stats()["tokens"]["prompt"] > before
        return done.stdout

    return run


def test_openai_parses_and_calls_tools(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=server.http)
    parsed = client.chat.completions.parse(**ASK, response_format=Capital)
    assert parsed.choices[0].message.parsed.city == "Paris"
    assert parsed.metrics["speculative_decoding"]["num_accepted_draft_tokens"] > 5
    tools = {"tools": [openai.pydantic_function_tool(Capital)], "tool_choice": "required"}
    with client.chat.completions.stream(**ASK, **tools, parallel_tool_calls=False) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Capital)


def test_openai_asynchronously(server):
    async def main():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key="none", http_client=http
        ) as client:
            whole, stream = await asyncio.gather(
                *(client.chat.completions.create(**ASK, stream=s) for s in (False, True))
            )
            return whole.choices[0].message.content, "".join(
                [chunk.choices[0].delta.content async for chunk in stream]
            )

    whole, streamed = asyncio.run(main())
    assert whole == streamed
    assert "Paris" in whole


def test_litellm(server, run):
    code = f"""
import json, litellm
ask = {ASK} | dict(model="openai/smol", api_base="{server.url}/v1", api_key="none")
streamed = "".join(chunk.choices[0].delta.content or "" for chunk in litellm.completion(**ask, stream=True))
print(json.dumps([litellm.completion(**ask).choices[0].message.content, streamed]))
"""
    expected = server.ask(CHAT)["choices"][0]["message"]["content"]
    assert json.loads(run("python", "-c", code).splitlines()[-1]) == [expected] * 2


def test_guidellm(server, run, tmp_path):
    run(
        *("guidellm", "run", "--backend", f"kind=openai_http,target={server.url}"),
        *("--tokenizer", f"kind=hf_auto,model={downloaded(SMOL)}", "--profile", "kind=synchronous"),
        *("--data", "kind=synthetic_text,prompt_tokens=24,output_tokens=12"),
        *("--constraint", "kind=max_requests,count=4", "--output", "kind=json,path=report.json"),
        "--disable-progress",
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    # guidellm may write its report before it has booked its last request.
    assert [request["output_tokens"] for request in requests["successful"]] in ([12] * 3, [12] * 4)
    assert not (requests["errored"] or requests["incomplete"])


def test_lm_evals_log_likelihoods_are_transformers(server, run, tmp_path):
    questions = [
        ("The capital of France is", ["Paris", "a large dog"]),
        ("Two and two make", ["five", "four"]),
    ]
    rows = [{"text": text, "choices": choices, "label": n} for n, (text, choices) in enumerate(questions)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "own", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "label"}
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "own.yaml").write_text(json.dumps(task))
    model = f"model=smol,base_url={server.url}/v1/completions,tokenizer={downloaded(SMOL)}"
    run(
        *("lm-eval", "--model", "local-completions", "--model_args", model, "--batch_size", "2"),
        *("--tasks", "own", "--include_path", "tasks", "--log_samples", "--output_path", "out"),
    )
    samples = map(json.loads, next(tmp_path.glob("out/*/samples_*.jsonl")).read_text().splitlines())
    encode = load_tokenizer(SMOL).encode
    for sample, (text, choices) in zip(samples, questions, strict=True):
        for (reported, _), choice in zip(sample["filtered_resps"], choices, strict=True):
            tokens = encode(f"{text} {choice}")
            scores = stock_logits(SMOL, tokens).log_softmax(1)
            expected = sum(float(scores[at - 1, tokens[at]]) for at in range(len(encode(text)), len(tokens)))
            assert float(reported) == pytest.approx(expected, abs=2e-3)
