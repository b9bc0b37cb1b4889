"""Tiny heads with random weights, saved in the layouts in which real ones are published."""

import json
import shutil
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from engine.messages import Addition, Ask, Budget, Sampling, Step
from engine.model.sampling import Sampler
from engine.model.spec import FINAL
from engine.tree import Tree
from tests.support.models import VOCAB, stock

WIDTH, LAYERS, BLOCK, MASK = 64, 6, 5, 256
TARGET = {"num_hidden_layers": LAYERS}
METHODS = ["mtp", "eagle3", "medusa", "dflash"]
_DECODER = {
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCAB,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
}


def _random(shapes, seed=1):
    torch.manual_seed(seed)
    return {
        key: 0.1 * torch.randn(shape) + (len(shape) == 1 and not key.endswith("bias"))
        for key, shape in shapes.items()
    }


def _layer(prefix, inputs=WIDTH, norms=()):
    shapes = {
        "self_attn.q_proj": (128, inputs),
        "self_attn.k_proj": (64, inputs),
        "self_attn.v_proj": (64, inputs),
    }
    shapes |= {"self_attn.o_proj": (WIDTH, 128), "mlp.down_proj": (WIDTH, 96)}
    shapes |= {"mlp.gate_proj": (96, WIDTH), "mlp.up_proj": (96, WIDTH)}
    shapes |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,), **dict(norms)}
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def _save(folder, config, weights, file="model.safetensors"):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    (save_file if file.endswith(".safetensors") else torch.save)(weights, folder / file)
    return str(folder)


def with_mtp(target, folder):
    """A copy of the target with one more layer, like its last but with weights of its own."""
    shutil.copytree(target, folder)
    weights, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    last, new = (f"model.layers.{config['num_hidden_layers'] + offset}." for offset in (-1, 0))
    shapes = {key.replace(last, new): value.shape for key, value in weights.items() if key.startswith(last)}
    shapes |= {f"{new}{name}.weight": (WIDTH,) for name in ("enorm", "hnorm", "shared_head.norm")}
    shared = {
        f"{new}embed_tokens.weight": "model.embed_tokens.weight",
        f"{new}shared_head.head.weight": "lm_head.weight",
    }
    weights |= _random(shapes | {f"{new}eh_proj.weight": (WIDTH, 2 * WIDTH)})
    save_file(
        weights | {key: weights[same].clone() for key, same in shared.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    return str(folder)


def eagle3(folder, speculators=False, **changes):
    """The authors' layout, with a reduced vocabulary and no embedding; or that of `speculators`."""
    first = "layers.0" if speculators else "midlayer"
    shapes = _layer(first, 2 * WIDTH, {"hidden_norm": (WIDTH,)})
    shapes |= {"fc.weight": (WIDTH, 3 * WIDTH), "norm.weight": (WIDTH,), "lm_head.weight": (200, WIDTH)}
    weights = _random(shapes | ({"embed_tokens.weight": (VOCAB, WIDTH)} if speculators else {}))
    known = torch.randperm(VOCAB)[:200].sort().values
    weights |= {"d2t": known - torch.arange(200), "t2d": torch.isin(torch.arange(VOCAB), known)}
    layer = _DECODER | {"model_type": "llama", "num_hidden_layers": 1}
    config = layer | {"architectures": ["LlamaForCausalLM"]}
    if speculators:
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
        config["speculators_config"] = {
            "proposal_methods": [{"speculative_tokens": 4}],
            "verifier": {"name_or_path": "tiny"},
        }
    config |= {"draft_vocab_size": 200, "eagle_aux_hidden_state_layer_ids": [1, 2, 4]}
    return _save(
        folder, config | changes, weights, "model.safetensors" if speculators else "pytorch_model.bin"
    )


def medusa(folder, file="medusa_lm_head.pt", blocks=1, **changes):
    shapes = {f"{head}.{blocks}.weight": (VOCAB, WIDTH) for head in range(4)}
    for name in (f"{head}.{block}.linear" for head in range(4) for block in range(blocks)):
        shapes |= {f"{name}.weight": (WIDTH, WIDTH), f"{name}.bias": (WIDTH,)}
    return _save(
        folder, {"medusa_num_heads": 4, "medusa_num_layers": blocks} | changes, _random(shapes), file
    )


def dflash(folder, **changes):
    norms = {"self_attn.q_norm": (32,), "self_attn.k_norm": (32,)}
    shapes = _layer("layers.0", norms=norms) | _layer("layers.1", norms=norms)
    shapes |= {"fc.weight": (WIDTH, 2 * WIDTH), "hidden_norm.weight": (WIDTH,), "norm.weight": (WIDTH,)}
    config = _DECODER | {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": 2}
    config |= {"block_size": BLOCK, "num_target_layers": LAYERS, "layer_types": ["full_attention"] * 2}
    config |= {"dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 3]}}
    return _save(folder, config | changes, _random(shapes))


def all_heads(tiny, folder: Path):
    """A target, and a head of each method for it."""
    target = tiny("qwen3", **TARGET, use_sliding_window=False)
    made = {"mtp": partial(with_mtp, target), "eagle3": eagle3, "medusa": medusa, "dflash": dflash}
    return target, [{"method": method, "model": make(folder / method)} for method, make in made.items()]


def few_tokens(folder):
    """A bias towards three tokens that every head knows. Random heads are then often right."""
    weights = torch.load(folder / "eagle3" / "pytorch_model.bin")
    return dict.fromkeys((weights["d2t"] + torch.arange(200))[[5, 50, 100]].tolist(), 50.0)


@torch.inference_mode()
def stock_states(target, tokens, taps):
    states = stock(target)(torch.tensor([list(tokens)]), output_hidden_states=True).hidden_states
    return torch.cat([states[-1 if tap == FINAL else tap][0] for tap in taps], dim=1)


def rounds_of(engine, prompt, monkeypatch, depth=4, count=3):
    """For each of a few rounds of the first proposer: the text, its chain, and the logits behind the chain.

    The chains are random, so they are rejected, and each round follows a rejection.
    """
    target, proposer = engine.target.rank, engine.router.links[0].channel.proposer
    text, sent, rounds = [*prompt], 0, []
    text += (
        target.step(Step(added=(Addition("r", tuple(prompt), len(prompt), Sampling()),))).verdicts["r"].tokens
    )
    for _ in range(count):
        rows, best = [], Sampler.best
        with monkeypatch.context() as patch:
            patch.setattr(Sampler, "best", lambda *args, r=rows, b=best: r.append(args[1]) or b(*args))
            ask = Ask("r", sent, tuple(text[sent:]), len(prompt), Sampling(), Budget(depth))
            tree, sent = proposer.propose([ask]).trees["r"], len(text)
        rounds.append((tuple(text), tree.tokens, torch.cat(rows)[:depth]))
        verdict = target.step(Step(trees={"r": tree})).verdicts["r"]
        assert len(verdict.tokens) <= depth
        text += verdict.tokens
        text += target.step(Step(trees={"r": Tree()})).verdicts["r"].tokens  # so that several rows are new
    return rounds
