"""`LLM` with adapters, on the server that it starts."""

import json
import sys

from tests.support.adapters import peft_greedy, trained_adapter
from tests.support.models import random_prompts
from tests.support.server import Process

SCRIPT = """
import json, sys
from outrider import LLM, LoRARequest, SamplingParams

model, draft, prompt, first, second = json.loads(sys.argv[1])
params, replies = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True), []
proposer = {"model": draft, "num_speculative_tokens": 3}
with LLM(model, enable_lora=True, scheduling_policy="priority", speculative_config=proposer) as llm:
    adapters = [LoRARequest("tuned", 1, first), None]
    replies += llm.generate([prompt] * 2, params, lora_request=adapters, priority=[1, 0])
    replies += llm.generate(prompt, params, lora_request=LoRARequest("tuned", 2, second))
    try:
        llm.generate(prompt, params, lora_request=LoRARequest("whole", 3, model))
    except ValueError as error:
        refusal = str(error)
tokens, counts = [r.outputs[0].token_ids for r in replies], replies[1].speculative_decoding
open("result.json", "w").write(json.dumps([tokens, counts, refusal]))
"""


def test_each_prompt_gets_its_adapter_and_a_new_id_is_read_again(tiny, tmp_path):
    first, second = (trained_adapter(tiny(), tmp_path / str(seed), seed) for seed in range(2))
    (prompt,) = random_prompts(1)
    with Process() as run:
        run.start(sys.executable, "-c", SCRIPT, json.dumps([tiny(), tiny(noise=0.05), prompt, first, second]))
        assert run.process.wait(240) == 0
        tokens, counts, refusal = json.loads((run.home / "result.json").read_text())
    assert tokens == [list(peft_greedy(tiny(), path, prompt, 24)) for path in (first, None, second)]
    assert len(set(map(tuple, tokens))) == 3 and "is not a PEFT adapter" in refusal
    assert 0 < counts["num_accepted_draft_tokens"] < counts["num_draft_tokens"]
