"""vLLM's own speculators, as vLLM loads and runs them, under our router, API and doctor."""

from functools import partial

import pytest

from app.doctor.server import diagnose_server
from engine.messages import NewRequest, Sampling, Step
from engine.tree import Tree
from tests.support import heads
from tests.support.engine import generation, run_all
from tests.support.local import LocalServer
from tests.support.models import random_prompts
from tests.vllm import checkpoints
from tests.vllm.checkpoints import DEPTH, assert_greedy

PROMPTS = (*random_prompts(1, 70, 70), *random_prompts(1, 20, 20, seed=1))
CASES = {
    "DSparkSpeculator": (
        checkpoints.qwen3,
        heads.dspark,
        {"method": "dspark", "num_speculative_tokens": DEPTH},
    ),
    "DFlash2Speculator": (
        checkpoints.qwen3,
        heads.dflash2,
        {"method": "dflash", "num_speculative_tokens": DEPTH},
    ),
    "Gemma4Speculator": (
        checkpoints.gemma4,
        partial(heads.assistant, adjust_head=checkpoints.favour_few_tokens, attention_k_eq_v=False),
        {"method": "mtp", "num_speculative_tokens": DEPTH, "draft_tensor_parallel_size": 1},
    ),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    folder, (target, speculator, settings) = tmp_path_factory.mktemp("speculator"), CASES[request.param]
    model = target(folder / "target")
    engine = checkpoints.served(
        model, settings | {"model": speculator(folder / "own"), "name": "own", "backend": "vllm"}
    )
    inner = engine.target.rank._engine
    assert type(inner._runner.speculator).__name__ == request.param
    yield model, engine
    inner._core.shutdown()


def test_greedy_text_is_transformers_with_drafts_accepted_and_rejected(case):
    model, engine = case
    wanted = [generation(prompt, 16, depth, logprobs=0) for prompt in PROMPTS for depth in (DEPTH, 0)]
    outputs = run_all(engine.router, wanted)
    for each, output in zip(wanted, outputs, strict=True):
        assert_greedy(model, each.prompt, output)
    drafted = [output.ending.acceptance for output in outputs[::2]]
    assert 0 < sum(each.accepted_tokens for each in drafted) < sum(each.draft_tokens for each in drafted)
    assert all(each.depth == DEPTH and each.drafts >= each.rounds - 1 for each in drafted)
    assert not any(output.ending.acceptance.drafts for output in outputs[1::2])


def test_its_draft_is_the_same_after_rejections_and_steps_that_draft_nothing(case):
    target, text = case[1].target.rank, list(PROMPTS[1])

    def add(salt, draft_depth):
        added = NewRequest("r", tuple(text), len(text), Sampling(cache_salt=salt))
        return target.step(Step(added=(added,), draft_depth=draft_depth)).verdicts["r"]

    verdict = add("stepwise", 0)
    for chain, draft_depth in (([9, 9], 0), ([], DEPTH)):
        assert not verdict.draft
        text += verdict.tokens
        verdict = target.step(Step(trees={"r": Tree.chain(chain)}, draft_depth=draft_depth)).verdicts["r"]
    fresh = add("at once", DEPTH)
    assert (fresh.tokens, fresh.draft) == (verdict.tokens, verdict.draft) and len(fresh.draft) == DEPTH
    target.step(Step(dropped=("r",)))


def test_the_api_the_statistics_and_the_doctor_know_it(case):
    _, engine = case
    with LocalServer(engine) as server:
        before = server.stats()
        fields = {"max_tokens": 12, "ignore_eos": True, "speculation": {"num_speculative_tokens": 2}}
        reply = server.ask(list(PROMPTS[1]), **fields)
        stats = server.stats()
    counted = reply["metrics"]["speculative_decoding"]
    assert counted["num_spec_tokens"] == 2 and counted["num_draft_tokens"] > 0
    own, earlier = (each["breakdowns"]["proposer"].get("own", {}) for each in (stats, before))
    assert own["num_draft_tokens"] - earlier.get("num_draft_tokens", 0) == counted["num_draft_tokens"]
    assert stats["time"]["phase_seconds"]["draft"] > before["time"]["phase_seconds"]["draft"]
    (described,) = stats["replicas"][0]["proposers"]
    assert described["inside_target"] and described["one_pass"] == (described["method"] != "mtp")
    assert diagnose_server(stats, before).num_drafts == counted["num_spec_steps"]
