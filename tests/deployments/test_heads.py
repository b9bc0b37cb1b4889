"""Every head through Ray, apart from a target of two ranks and beside it. Schemathesis uses it too."""

import os
import shutil
import signal

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings

from tests.support import heads
from tests.support.server import Server, accepted, wait_for


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("heads")


@pytest.fixture(scope="module")
def server(tiny, folder):
    target, apart = heads.all_heads(tiny, folder)
    proposers = [
        head
        | {
            "name": f"{head['method']} {where}",
            "colocate": where == "beside",
            "num_speculative_tokens": 3,
            "share": 0.125,
        }
        for head in apart
        for where in ("apart", "beside")
    ]
    args = {"model": target, "tensor_parallel_size": 2, "max_model_len": 96, "speculative_config": proposers}
    with Server(args).ready() as server:
        yield server


def assert_drafts_unchanged_text(server, folder, name):
    fields = {"logit_bias": heads.few_tokens(folder), "frequency_penalty": 0.5, "max_tokens": 40}
    for sampling in ({}, {"temperature": 0.9, "seed": 1}):
        response = server.ask("Once upon a time " * 3, **fields, **sampling, speculation={"method": name})
        assert response["choices"][0]["text"] == server.plain("Once upon a time " * 3, **fields, **sampling)
        assert accepted(response) > 0


@pytest.mark.parametrize("where", ["apart", "beside"])
@pytest.mark.parametrize("method", heads.METHODS)
def test_a_head_drafts_and_the_text_is_unchanged(server, folder, method, where):
    assert_drafts_unchanged_text(server, folder, f"{method} {where}")
    assert len(server.pids("draft")) == 4


@pytest.mark.parametrize(
    "mode",
    [
        schemathesis.GenerationMode.POSITIVE,
        pytest.param(schemathesis.GenerationMode.NEGATIVE, marks=pytest.mark.soak),
    ],
)
def test_schemathesis_finds_no_server_error_and_no_hang(server, mode):
    schema, statuses = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json()), []
    for operation in (each.ok() for each in schema.get_all_operations()):
        if mode.is_negative and operation.method.upper() == "GET":
            continue

        @settings(max_examples=10, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
        @given(operation.as_strategy(generation_mode=mode))
        def call(case):
            if isinstance(case.body, dict) and len(statuses) % 8:
                case.body.pop("model", None)  # or nearly every answer would be a 404
            response = case.call(base_url=server.url, timeout=60, proxies={"http": ""})
            statuses.append(response.status_code)
            assert response.status_code < 500, (case.body, response.text)
            assert '"server_error"' not in response.text

        call()
    assert statuses.count(400 if mode.is_negative else 200) > 2


def test_heads_follow_a_rebuilt_target(server, folder):
    before = server.pids("target")
    os.kill(before[0], signal.SIGKILL)
    wait_for(lambda: len(set(server.pids("target")) - set(before)) == 2 and server.healthy(), 120)
    for name in ("eagle3 apart", "dflash beside"):
        assert_drafts_unchanged_text(server, folder, name)


def test_a_head_is_swapped_live_unless_the_target_lacks_its_states(server, folder, tmp_path):
    targets, new = server.pids("target"), {"name": "new", "colocate": True}
    other = heads.eagle3(tmp_path / "other", eagle_aux_hidden_state_layer_ids=[1, 3, 5])
    assert "does not keep" in server.refused_change({"method": "eagle3", "model": other} | new)
    wait_for(lambda: "does not keep" in (server.stats()["replicas"][0]["proposer_error"] or ""))
    server.change_proposers({"model": str(folder / "medusa"), "num_speculative_tokens": 2} | new)
    assert [each["name"] for each in server.stats()["replicas"][0]["proposers"]] == ["new"]
    assert_drafts_unchanged_text(server, folder, "new")
    assert server.pids("target") == targets


def test_a_colocated_head_that_does_not_load_leaves_the_last_one_serving(server, folder, tmp_path):
    def names():
        return [each["name"] for each in server.stats()["replicas"][0]["proposers"]]

    server.change_proposers(
        {"method": "medusa", "model": str(folder / "medusa"), "name": "good", "num_speculative_tokens": 2}
    )
    wait_for(lambda: names() == ["good"])
    broken = shutil.copytree(folder / "medusa", tmp_path / "broken")
    (broken / "medusa_lm_head.pt").write_bytes(b"cut")
    first = wait_for(lambda: server.pids("draft"))
    bad = {"method": "medusa", "model": str(broken), "name": "bad", "colocate": True}
    assert "broken" in server.refused_change(bad) and names() == ["good"]
    wait_for(lambda: "broken" in (server.stats()["replicas"][0]["proposer_error"] or ""))
    wait_for(lambda: names() == ["good"] and server.pids("draft") not in ([], first))
    assert_drafts_unchanged_text(server, folder, "good")
