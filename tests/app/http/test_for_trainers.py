"""What trainers ask of the HTTP API, and who may call the admin routes."""

import pytest
import torch
import transformers

from app.config.flags import read_flags
from app.config.vllm_arguments import parse_server_config
from app.http.admin_routes import Admin, admin_router
from app.plan.plan import make_plan
from engine.errors import ConfigError
from engine.serving_state import weights_changed
from tests.support.engine import Engine
from tests.support.local import LocalServer
from tests.support.models import random_prompts, stock_logits
from tests.support.server import speculation

(PROMPT,) = random_prompts(1)
FOREIGN = {"Origin": "https://example.com"}
IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True}


@pytest.fixture
def engine(tiny):
    return Engine(
        tiny(), {"model": tiny(noise=0.05), "num_speculative_tokens": 3}, logprobs_mode="processed_logprobs"
    )


def statuses(server, **headers):
    """Of every admin route."""
    routes = admin_router(Admin(parse_server_config({"model": "x"}), None, "", True), False).routes
    assert len(routes) > 15
    return {server.http.request(min(each.methods), each.path, headers=headers).status_code for each in routes}


def test_the_admin_routes_are_off_by_default_and_then_need_the_key_or_a_local_page(engine):
    with LocalServer(engine) as server:
        assert statuses(server) == {404} and "admin_routes" in server.http.post("/pause").text
        assert "/pause" not in server.http.get("/openapi.json").json()["paths"]
    with LocalServer(engine, "key", admin_routes=True) as server:
        assert statuses(server) == {401}
        assert server.http.get("/is_paused", headers=FOREIGN | {"Authorization": "Bearer key"}).is_success
    for allowed in ({}, {"allowed_origins": ["*"]}):
        with LocalServer(engine, admin_routes=True, **allowed) as server:
            assert statuses(server, **FOREIGN) == {403}
            assert server.http.get("/is_paused", headers={"Origin": "http://localhost:3000"}).is_success
            assert "enable_sleep_mode" in server.http.post("/sleep").text
            assert "weight_transfer_config" in server.http.post("/start_weight_update").text


@pytest.mark.parametrize(
    "fields, steps",
    [
        ({"temperature": 0}, []),
        (
            {"temperature": 0.6, "top_k": 9},
            [transformers.TemperatureLogitsWarper(0.6), transformers.TopKLogitsWarper(9)],
        ),
        (
            {"temperature": 0.3, "top_p": 0.7, "repetition_penalty": 1.3},
            [
                transformers.RepetitionPenaltyLogitsProcessor(1.3),
                transformers.TemperatureLogitsWarper(0.3),
                transformers.TopPLogitsWarper(0.7),
            ],
        ),
    ],
)
def test_processed_logprobs_are_those_of_the_distribution_that_was_sampled(engine, tiny, fields, steps):
    with LocalServer(engine, max_logprobs=-1) as server:
        reply = server.ask(
            list(PROMPT), max_tokens=24, seed=1, logprobs=258, prompt_logprobs=0, **fields, **IDS
        )
    (choice,), counts = reply["choices"], speculation(reply)
    text = [*PROMPT, *choice["token_ids"]]
    logits = stock_logits(tiny(), text)
    for end, top in enumerate(choice["logprobs"]["top_logprobs"], len(PROMPT)):
        expected = transformers.LogitsProcessorList(steps)(
            torch.tensor([text[:end]]), logits[None, end - 1].clone()
        )
        found = torch.tensor([top[f"token_id:{token}"] for token in range(258)])
        torch.testing.assert_close(found, expected[0].log_softmax(0).clamp_min(-9999), atol=2e-3, rtol=0)
    (scored,), raw = choice["prompt_logprobs"][1].values(), logits[0].log_softmax(0)
    assert scored["logprob"] == pytest.approx(float(raw[PROMPT[1]]), abs=1e-3)
    assert scored["rank"] == 1 + int((raw > raw[PROMPT[1]]).sum())
    assert 0 < counts["num_accepted_draft_tokens"] < counts["num_draft_tokens"]


def test_one_request_of_1024_choices_and_the_limits_that_the_config_sets(engine):
    with LocalServer(engine, max_logprobs=3) as server:
        reply = server.ask([list(PROMPT)] * 2, n=512, max_tokens=2, temperature=1, logprobs=3)
        assert [choice["index"] for choice in reply["choices"]] == list(range(1024))
        assert "at most 3 (max_logprobs)" in server.post("a", logprobs=4).text
        assert "scheduling_policy" in server.post("a", priority=1).text
    with LocalServer(Engine(engine.spec.name), scheduling_policy="priority") as server:
        assert server.post("a", priority=-3).is_success


def test_every_api_has_the_fingerprint_and_a_reply_that_is_not_streamed_starts_again_on_new_weights(engine):
    with LocalServer(engine) as server:
        chat, start, ids = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}, server.start, []
        bodies = {
            "chat/completions": chat,
            "messages": chat,
            "responses": {"input": "a", "max_output_tokens": 2},
        }
        replies = [server.http.post(f"/v1/{route}", json=body).json() for route, body in bodies.items()]
        expected = server.ask("a", n=2, seed=1, temperature=1)
        assert {each["system_fingerprint"] for each in replies} == {expected["system_fingerprint"]}

        def refuse_the_second(generation, sink):
            ids.append(generation.id)
            return sink(weights_changed()) if len(ids) == 2 else start(generation, sink)

        server.start = refuse_the_second
        assert (
            server.ask("a", n=2, seed=1, temperature=1)["choices"] == expected["choices"]
            and len(set(ids)) == 4
        )


def test_trls_command_line_is_taken_and_vllm_gets_or_refuses_each_setting(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    line = (
        "--logprobs-mode processed_logprobs --max-logprobs -1 --enable-scale-out --scheduling-policy priority"
    )
    flags = read_flags([tiny(), *line.split()])
    native = ["--weight-transfer-config", '{"backend": "nccl"}', "--enable-lora", "--enable-sleep-mode"]
    modules = ["--lora-modules", "a=/a", '{"name": "b", "path": "/b=c", "base_model_name": "x"}']
    plan = make_plan(parse_server_config(flags | read_flags([*native, *modules])))
    assert plan.config.admin_routes and plan.resolved.lora_modules == (("a", "/a"), ("b", "/b=c"))
    assert (plan.resolved.vllm, plan.resolved.runtime.logprobs_mode) == (None, "processed_logprobs")
    passed = make_plan(parse_server_config(flags | {"backend": "vllm"})).resolved.vllm.arguments
    assert (
        passed.items()
        >= {
            "logprobs_mode": "processed_logprobs",
            "max_logprobs": -1,
            "scheduling_policy": "priority",
        }.items()
    )
    for key, value in read_flags([*native, *modules]).items():
        with pytest.raises(ConfigError, match=f"{key} needs the native backend"):
            make_plan(parse_server_config(flags | {"backend": "vllm", key: value}))
    with pytest.raises(ConfigError, match=r"needs the native backend.*kv_cache_dtype"):
        make_plan(parse_server_config(flags | read_flags([*native, "--kv-cache-dtype", "fp8"])))
    for bad, cause in [
        ("a", "not NAME=PATH"),
        (["a=/a", "a=/b"], "more than one"),
        (f"{tiny()}=/a", "base model"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            parse_server_config(flags | {"lora_modules": bad})
