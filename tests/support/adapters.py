"""LoRA adapters that PEFT has trained for a few steps, and PEFT's own text as the reference."""

import copy
import functools
import warnings

import torch
from msgspec import structs

from engine.loader.lora import read_adapter
from engine.serving_state import LoraAdapter
from tests.support.models import random_prompts, stock


def trained_adapter(model, folder, seed=0, **settings):
    """It learns a little of a random text of its own. Returns its folder."""
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 16, "target_modules": "all-linear"} | settings)
    with warnings.catch_warnings(action="ignore"):
        tuned = peft.get_peft_model(copy.deepcopy(stock(model)), config)
        optimiser = torch.optim.Adam([each for each in tuned.parameters() if each.requires_grad], 3e-3)
        text = torch.tensor(random_prompts(2, 16, 16, seed=100 + seed))
        for _ in range(2):
            optimiser.zero_grad()
            tuned(text, labels=text, use_cache=False).loss.backward()
            optimiser.step()
        tuned.save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


@functools.cache
def with_peft(model, adapter):
    import peft

    with warnings.catch_warnings(action="ignore"):
        return (
            peft.PeftModel.from_pretrained(copy.deepcopy(stock(model)), adapter).eval()
            if adapter
            else stock(model)
        )


@torch.inference_mode()
def peft_greedy(model, adapter, prompt, count):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return tuple(
        with_peft(model, adapter)
        .generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :]
        .tolist()
    )


@torch.inference_mode()
def peft_logits(model, adapter, tokens):
    return with_peft(model, adapter)(torch.tensor([list(tokens)])).logits[0]


def load_adapters(engine, paths):
    """Gives an in-process engine these adapters, by name."""
    listed = []
    for name, path in paths.items():
        adapter = read_adapter(path, engine.spec.renames)
        engine.target._both(
            "add_adapter", (adapter,), lambda own=adapter: engine.target.rank.adapters.add(own)
        )
        listed.append(LoraAdapter(name, path, adapter.id))
    engine.router.set_state(structs.replace(engine.router.state, adapters=tuple(listed)))
