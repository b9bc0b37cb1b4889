"""Our heads against vLLM's, as vLLM itself loads and runs them."""

from functools import partial

import pytest
import torch
from vllm import LLM, SamplingParams

from tests.support import heads
from tests.support.engine import Engine
from tests.support.models import VOCAB, random_prompts
from tests.vllm import checkpoints
from tests.vllm.settings import ENGINE_ARGS

(PROMPT,) = random_prompts(1, 45, 45)
DEPTH = heads.BLOCK - 1
WINDOW = {"layer_types": ["sliding_attention"], "sliding_window": 7}


def record_logits(speculator, rows):
    """Each kind of speculator has its logits in another place. They are kept by the target's ids."""
    model = speculator.model

    def spy(owner, name, logits_of):
        method = getattr(owner, name)

        def call(*args, **more):
            result = method(*args, **more)
            rows.append(logits_of(args, result).clone())
            return result

        setattr(owner, name, call)

    def scattered(tokens, scores):
        return torch.full((len(scores), VOCAB), -torch.inf).scatter_(1, tokens.long(), scores)

    def markov(args, _):
        return scattered(model.map_draft_to_target(torch.arange(args[0].shape[1]))[None], args[0])

    if hasattr(speculator, "candidate_sampler"):
        sampler = speculator.candidate_sampler
        spy(sampler, "sample", lambda args, _: scattered(args[0][0], sampler.scores[0]))
    elif hasattr(model, "markov_bias"):
        spy(speculator, "_sample_logits", markov)
    elif getattr(model, "masked_embedding", None):
        spy(model, "compute_logits", lambda _, logits: logits.where(logits > -1e30, -torch.inf))
    else:
        spy(model, "compute_logits", lambda _, logits: logits)


def vllm_rounds(target, method, head):
    """Its answer, and the logits behind each draft."""
    llm = LLM(
        target,
        dtype="float32",
        max_model_len=128,
        max_num_seqs=1,
        max_num_batched_tokens=128,
        language_model_only=True,
        async_scheduling=False,
        speculative_config={"method": method, "model": head, "num_speculative_tokens": DEPTH},
        **ENGINE_ARGS,
    )
    core, rows = llm.llm_engine.engine_core.engine_core, []
    record_logits(core.model_executor.driver_worker.worker.model_runner.speculator, rows)
    params = SamplingParams(temperature=0, max_tokens=7, ignore_eos=True, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": list(PROMPT)}, params, use_tqdm=False)
    core.shutdown()
    return tuple(output.outputs[0].token_ids), torch.cat(rows).split(DEPTH)


CASES = {
    "EAGLE-3.1": ("eagle3", partial(heads.eagle3, fc_norm=True, partial_rotary_factor=0.5)),
    "EAGLE-3": ("eagle3", partial(heads.eagle3, speculators=True, norm_output=True, layer=WINDOW)),
    "DFlash": ("dflash", partial(heads.dflash, layer=heads.MIXED)),
    "DFlash 2": ("dflash", heads.dflash2),
    "DSpark": ("dspark", partial(heads.dspark, markov_rank=8)),
    "DSpark of speculators": ("dspark", partial(heads.dspark, speculators=True)),
    "DSpark's best tokens": ("dspark", partial(heads.dspark, markov_rank=8, dspark_draft_topk=20)),
    "assistant": ("mtp", partial(heads.assistant, attention_k_eq_v=False)),
    "assistant with clusters": ("mtp", partial(heads.assistant, clusters=6, attention_k_eq_v=False)),
}


@pytest.mark.parametrize("name", CASES)
def test_logits_match_several_steps_deep_and_after_rejections(family, tmp_path, monkeypatch, name):
    (method, make), target = (
        CASES[name],
        checkpoints.gemma4(tmp_path / "target") if "assistant" in name else family[0],
    )
    head = make(tmp_path / method)
    answer, theirs = vllm_rounds(target, method, head)
    ours = heads.rounds_of(Engine(target, {"method": method, "model": head}), PROMPT, monkeypatch, DEPTH)
    for text, _, logits in ours:
        answered = text[len(PROMPT) :]
        assert answered == answer[: len(answered)]
        torch.testing.assert_close(logits, theirs[len(answered) - 1], atol=5e-4, rtol=0)
