"""Our EAGLE-3 and DFlash against vLLM's, as vLLM itself loads and runs them."""

import pytest
import torch
from vllm import LLM, SamplingParams

from tests.support import heads
from tests.support.engine import Engine
from tests.support.models import random_prompts
from tests.vllm.settings import ENGINE_ARGS

(PROMPT,) = random_prompts(1, 45, 45)
DEPTH = heads.BLOCK - 1
WINDOW = {"layer_types": ["sliding_attention"], "sliding_window": 7}


def vllm_rounds(target, method, head):
    """Its answer, and the logits behind each draft."""
    llm = LLM(
        target,
        dtype="float32",
        max_model_len=128,
        max_num_seqs=1,
        max_num_batched_tokens=128,
        skip_tokenizer_init=True,
        async_scheduling=False,
        speculative_config={"method": method, "model": head, "num_speculative_tokens": DEPTH},
        **ENGINE_ARGS,
    )
    core, rows = llm.llm_engine.engine_core.engine_core, []
    model = core.model_executor.driver_worker.worker.model_runner.speculator.model
    compute = model.compute_logits
    model.compute_logits = lambda *args, **more: (
        rows.append(compute(*args, **more).clone()) or rows[-1].clone()
    )
    params = SamplingParams(temperature=0, max_tokens=7, ignore_eos=True, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": list(PROMPT)}, params, use_tqdm=False)
    core.shutdown()
    return tuple(output.outputs[0].token_ids), torch.cat(rows).split(DEPTH)


@pytest.mark.parametrize(
    ("method", "variant"),
    [
        ("eagle3", {"fc_norm": True, "partial_rotary_factor": 0.5}),
        ("eagle3", {"speculators": True, "norm_output": True, "layer": WINDOW}),
        ("dflash", {"layer": heads.MIXED}),
    ],
)
def test_logits_match_several_steps_deep_and_after_rejections(family, tmp_path, monkeypatch, method, variant):
    target, head = family[0], getattr(heads, method)(tmp_path / method, **variant)
    answer, theirs = vllm_rounds(target, method, head)
    ours = heads.rounds_of(Engine(target, {"method": method, "model": head}), PROMPT, monkeypatch, DEPTH)
    for text, _, logits in ours:
        answered = text[len(PROMPT) :]
        assert answered == answer[: len(answered)]
        torch.testing.assert_close(logits, theirs[len(answered) - 1], atol=5e-4, rtol=0)
