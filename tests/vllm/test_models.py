"""Multimodal, hybrid and mixture checkpoints on a real vLLM engine, against transformers."""

import pytest
import torch

from engine.cache.hidden_states import unpack
from engine.contracts import Proposer
from engine.controller.proposer_handle import HandleOptions, ProposerHandle
from engine.messages import NewRequest, Proposal, Sampling, Step
from engine.model.spec import FINAL
from engine.tree import Tree
from tests.support import heads
from tests.support.engine import generation, run_all
from tests.support.models import random_prompts
from tests.vllm import checkpoints
from tests.vllm.checkpoints import DEPTH, assert_greedy, reference


class Copier(Proposer):
    """Knows the answers. Its chains differ in length, and every third token is wrong."""

    def __init__(self, texts):
        self._texts = texts

    def propose(self, asks):
        trees = {}
        for ask in asks:
            known = ask.start + len(ask.tokens)
            places = range(known, known + min(ask.budget.depth, 1 + known % 4))
            chain = [self._texts[ask.id][place] ^ (place % 3 == 0) for place in places]
            trees[ask.id] = Tree.chain(chain, [0.5] * len(chain))
        return Proposal(trees)

    def release(self, ids):
        pass


@pytest.fixture(scope="module", params=["multimodal", "hybrid", "mixture"])
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = getattr(checkpoints, request.param)(folder / "target")
    aux_layers = {} if request.param == "mixture" else {"eagle_aux_hidden_state_layer_ids": [1, 2, 4]}
    proposers = [{"method": "medusa", "model": heads.medusa(folder / "medusa")}]
    proposers += [{"method": "eagle3", "model": heads.eagle3(folder / "eagle3", True, **aux_layers)}] * bool(
        aux_layers
    )
    proposers += [{"method": "mtp"}] * (request.param == "hybrid")
    engine = checkpoints.served(model, proposers)
    yield model, engine
    engine.target.rank._engine._core.shutdown()


def test_speculation_gives_plain_decodings_text(case):
    model, engine = case
    prompts = (*random_prompts(1, 70, 70), *random_prompts(1, 20, 20, seed=1))
    plain = engine.tokens(prompts, 12, depth=0)
    wanted = [generation(prompt, 12, DEPTH, "copier", logprobs=0) for prompt in prompts]
    copier = Copier({each.id: (*each.prompt, *answer) for each, answer in zip(wanted, plain, strict=True)})
    engine.router.handles.append(ProposerHandle(HandleOptions("copier", "copier", 0), copier))
    for prompt, answer, output in zip(prompts, plain, run_all(engine.router, wanted), strict=True):
        assert output.tokens == answer
        assert_greedy(model, prompt, output)
        assert 0 < output.ending.acceptance.accepted_tokens < output.ending.acceptance.draft_tokens


def test_heads_draft_for_it(case):
    _, engine = case
    (prompt,), options = random_prompts(1, 20, 20, seed=2), {"logit_bias": ((5, 50.0), (50, 50.0))}
    methods = [handle.options.method for handle in engine.router.handles if handle.info.reads_states]
    wanted = [generation(prompt, 10, 2, method, frequency_penalty=0.3, **options) for method in methods]
    plain, *outputs = run_all(
        engine.router, [generation(prompt, 10, 0, frequency_penalty=0.3, **options), *wanted]
    )
    assert {output.tokens for output in outputs} == {plain.tokens}
    drafted = [output.ending.acceptance for output in outputs]
    assert all(each.drafts >= each.rounds - 1 for each in drafted)
    assert 0 < sum(each.accepted_tokens for each in drafted) < sum(each.draft_tokens for each in drafted)


def test_hidden_states_are_transformers_through_chunks_a_prefix_hit_and_a_rejection(case):
    model, engine = case
    target, aux_layers, (prompt,) = (
        engine.target.rank,
        engine.runtime.aux_layers,
        random_prompts(1, 140, 140, seed=3),
    )
    for last in (1, 2):
        text = [*prompt, last]
        result = target.step(Step(added=(NewRequest("r", tuple(text), len(text), Sampling()),)))
        while not result.verdicts:
            result = target.step(Step())
        assert (result.verdicts["r"].cached_tokens > 0) == (last == 2)
        text += result.verdicts["r"].tokens
        right = reference(model, text)[0][-1].argmax().item()
        for chain, count in (([right, 256, 256], 2), ([], 1)):
            verdict = target.step(Step(trees={"r": Tree.chain(chain)})).verdicts["r"]
            assert len(verdict.tokens) == count
            text += verdict.tokens
        rows = unpack(
            target.states({"r": range(len(text) - 1)}, aux_layers), torch.device("cpu"), torch.float32
        )
        _, states = reference(model, text[:-1])
        expected = torch.cat(
            [states[-1 if aux_layer == FINAL else aux_layer] for aux_layer in aux_layers], dim=1
        )
        torch.testing.assert_close(rows["r"], expected, atol=2e-3, rtol=0)
    assert target.step(Step(dropped=("r",))).occupancy.held_blocks == 0
