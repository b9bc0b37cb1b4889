"""Names a proposer for a model that is served without one."""

import json
from contextlib import suppress
from typing import Any

from engine.errors import ConfigError
from engine.model.spec import ModelSpec

LARGEST_DRAFT_SHARE = 0.35  # A draft above this fraction of the target's size costs more than it can save.
_SMOL = {"HuggingFaceTB/SmolLM2-135M-Instruct": 0.135, "HuggingFaceTB/SmolLM2-360M-Instruct": 0.36}
# Draft models by family, smallest first, with their billions of weights. A token and its id identify a
# family, even in a renamed fine-tune.
SMALL_MODELS = {
    ("<|im_start|>", 1): _SMOL,
    ("<|im_start|>", 128011): _SMOL,  # SmolLM3 has no small model of its own.
    ("<|endoftext|>", 248044): {"Qwen/Qwen3.5-0.8B": 0.8},
    ("<think>", 151667): {"Qwen/Qwen3-0.6B": 0.6, "Qwen/Qwen3-1.7B": 1.7},
    ("<|im_start|>", 151644): {"Qwen/Qwen2.5-0.5B-Instruct": 0.5, "Qwen/Qwen2.5-1.5B-Instruct": 1.5},
    ("<|eot_id|>", 128009): {
        "meta-llama/Llama-3.2-1B-Instruct": 1.2,
        "meta-llama/Llama-3.2-3B-Instruct": 3.2,
    },
    ("<start_of_turn>", 105): {"google/gemma-3-270m-it": 0.27, "google/gemma-3-1b-it": 1.0},
    ("<|endoftext|>", 50256): {"distilbert/distilgpt2": 0.08},
}


def small_models(tokenizer: Any) -> dict[str, float]:
    find = tokenizer.backend_tokenizer.token_to_id
    return next((models for (token, at), models in SMALL_MODELS.items() if find(token) == at), {})


def size_of(spec: ModelSpec) -> int:
    """Estimates the number of weights that a forward pass uses."""
    return (12 * spec.layer_count * spec.width + spec.vocab_size) * spec.width


def recommendation(target: ModelSpec, tokenizer: Any) -> str:
    """Returns a sentence with the flag. It reads only the target's own config and tokenizer."""
    from engine.native.describe import describe_mtp

    what, proposer = "a lookup, which needs no model", {"method": "suffix"}
    name, billions = next(iter(small_models(tokenizer).items()), ("", 0.0))
    if name and 1e9 * billions <= LARGEST_DRAFT_SHARE * size_of(target):
        what, proposer = "a small model of its family", {"model": name}
    with suppress(ConfigError):
        describe_mtp(target.name, tokenizer, target.max_model_len)
        what, proposer = "the checkpoint's own MTP head", {"method": "mtp"}
    return (
        f"No proposer is set, so this is plain decoding. To speculate with {what}, add "
        f"--speculative-config '{json.dumps(proposer)}'. `outrider tune` compares the choices."
    )
