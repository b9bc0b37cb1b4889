"""Tiny heads with random weights, in the layouts in which real ones are published, and ways to run them."""

import json
import re
import shutil
from functools import partial
from itertools import pairwise, product
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from engine.loader.config import outline
from engine.loader.tokenizer import load_tokenizer
from engine.messages import Ask, Budget, HiddenStates, NewRequest, Sampling, Step
from engine.model.spec import FINAL, Runtime
from engine.sampling.sampler import Sampler
from engine.tree import Tree
from proposers.registry import parse_live_config
from tests.support.head_references import weights_of
from tests.support.models import VOCAB, stock, tiny_config

WIDTH, LAYERS, BLOCK, MASK = 64, 6, 5, 256
TARGET = {"num_hidden_layers": LAYERS}
METHODS = ["mtp", "eagle3", "medusa", "dflash"]
SLIDING = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 7, "use_sliding_window": True}
MIXED = SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}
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
_QUERY_KEY_NORMS = {"self_attn.q_norm": (32,), "self_attn.k_norm": (32,)}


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


def with_qwen_mtp(target, donor, folder):
    """A copy of the target with the last layer of `donor` under `mtp.`, where Qwen keeps its own."""
    shutil.copytree(target, folder)
    last = f"layers.{len(stock(donor).get_decoder().layers) - 1}."
    weights = load_file(folder / "model.safetensors") | {
        f"mtp.layers.0.{key.partition(last)[2]}": value
        for key, value in load_file(Path(donor, "model.safetensors")).items()
        if last in key
    }
    norms = {
        f"mtp.{name}.weight": (WIDTH,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    }
    weights |= {key: value - 1 for key, value in _random(norms).items()}  # Qwen stores them less one
    save_file(weights | _random({"mtp.fc.weight": (WIDTH, 2 * WIDTH)}), folder / "model.safetensors")
    return str(folder)


def stack_experts(folder, prefix):
    """Stores these experts in two tensors, as some of Qwen3.5's checkpoints do."""
    weights = weights_of(folder)
    count = sum(key.startswith(prefix) for key in weights) // 3
    gate, up, down = (
        torch.stack([weights.pop(f"{prefix}.{expert}.{name}_proj.weight") for expert in range(count)])
        for name in ("gate", "up", "down")
    )
    weights |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    save_file(weights, Path(folder, "model.safetensors"))


def in_fp8(source, folder, block):
    """Two copies: one whose projections are in FP8, and one with the numbers that those stand for.

    `block` is (rows, columns) as DeepSeek and Qwen publish, "channel" as GLM does, or "tensor".
    """
    stored, meant = weights_of(source), weights_of(source)
    config = json.loads(Path(source, "config.json").read_text())
    for key in [key for key in meant if re.search(r"(_proj|_mqa|fc)(\.weight)?$", key)]:
        *_, rows, columns = meant[key].shape
        height, width = {"channel": (1, columns), "tensor": (rows, columns)}.get(block, block)
        scales = torch.empty(*meant[key].shape[:-2], -(-rows // height), -(-columns // width))
        stored[key] = torch.empty_like(meant[key], dtype=torch.float8_e4m3fn)
        for *outer, i, j in product(*map(range, scales.shape)):
            tile = (*outer, slice(i * height, (i + 1) * height), slice(j * width, (j + 1) * width))
            scale = scales[*outer, i, j] = meant[key][tile].abs().max() / 448 * (1 + (i + 2 * j) % 3)
            stored[key][tile] = (meant[key][tile] / scale).to(torch.float8_e4m3fn)
            meant[key][tile] = stored[key][tile].float() * scale
        suffix = "_scale" if isinstance(block, str) else "_scale_inv"
        stored[key + suffix] = scales.squeeze() if block == "tensor" else scales
    format = {"quant_method": "fp8", "weight_block_size": block}
    if isinstance(block, str):
        group = {"weights": {"type": "float", "num_bits": 8, "strategy": block}}
        format = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    copies = (
        _save(folder / "fp8", config | {"quantization_config": format}, stored),
        _save(folder / "meant", config, meant),
    )
    for copy, file in product(copies, Path(source).glob("*token*")):
        shutil.copy(file, copy)
    return copies


def _reduced_vocabulary():
    known = torch.randperm(VOCAB)[:200].sort().values
    return {"d2t": known - torch.arange(200), "t2d": torch.isin(torch.arange(VOCAB), known)}


def _speculators(method, layer):
    proposal = {"proposal_methods": [{"speculative_tokens": 4}], "verifier": {"name_or_path": "tiny"}}
    return {
        "speculators_model_type": method,
        "transformer_layer_config": layer,
        "speculators_config": proposal,
    }


def eagle3(folder, speculators=False, layer=(), **changes):
    """The authors' layout, with a reduced vocabulary and no embedding; or that of `speculators`."""
    layer = _DECODER | {"model_type": "llama", "num_hidden_layers": 1} | dict(layer)
    norms = {"hidden_norm": (WIDTH,)} | (_QUERY_KEY_NORMS if layer["model_type"] == "qwen3" else {})
    shapes = _layer("layers.0" if speculators else "midlayer", 2 * WIDTH, norms)
    shapes |= {"fc.weight": (WIDTH, 3 * WIDTH), "norm.weight": (WIDTH,), "lm_head.weight": (200, WIDTH)}
    shapes |= {"embed_tokens.weight": (VOCAB, WIDTH)} if speculators else {}
    shapes |= {f"fc_norm.{aux_layer}.weight": (WIDTH,) for aux_layer in range(3) if changes.get("fc_norm")}
    shapes |= {"input_norm.weight": (3 * WIDTH,)} if changes.get("norm_before_fc") else {}
    weights = _random(shapes) | _reduced_vocabulary()
    config = _speculators("eagle3", layer) if speculators else layer | {"architectures": ["LlamaForCausalLM"]}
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


def dflash(folder, speculators=False, layer=(), **changes):
    """The authors' layout; or that of `speculators`, with a reduced vocabulary and an embedding."""
    shapes = _layer("layers.0", norms=_QUERY_KEY_NORMS) | _layer("layers.1", norms=_QUERY_KEY_NORMS)
    shapes |= {"fc.weight": (WIDTH, 2 * WIDTH), "hidden_norm.weight": (WIDTH,), "norm.weight": (WIDTH,)}
    layer = _DECODER | {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2} | dict(layer)
    if speculators:  # it calls its layers Llama's, although they have Qwen3's norms
        config = _speculators("dflash", {"model_type": "llama"} | layer) | {"draft_vocab_size": 200}
        config |= {
            "architectures": ["DFlashSpeculator"],
            "mask_token_id": MASK,
            "aux_hidden_state_layer_ids": [1, 4],
        }
        ends = {"embed_tokens.weight": (VOCAB, WIDTH), "lm_head.weight": (200, WIDTH)}
        weights = _random(shapes | ends) | _reduced_vocabulary()
    else:
        config = layer | {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "num_target_layers": LAYERS,
        }
        config |= {"dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 3]}}
        weights = _random(shapes)
    return _save(folder, config | {"block_size": BLOCK} | changes, weights)


def dspark(folder, speculators=False, **changes):
    """In SpecForge's layout, or that of `speculators`."""
    shapes = {"markov_head.markov_w1.weight": (VOCAB, 8)}
    shapes["markov_head.markov_w2.weight"] = (200 if speculators else VOCAB, 8)
    shapes |= {"confidence_head.proj.weight": (1, WIDTH + 8), "confidence_head.proj.bias": (1,)}
    own = {"markov_rank": 8, "markov_head_type": "vanilla"}
    own |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
    if speculators:
        dflash(folder, True, architectures=["DSparkSpeculator"], speculators_model_type="dspark", **own)
    else:
        dflash(folder, architectures=["DSparkDraftModel"], block_size=BLOCK - 1, **changes)
    return _with_more(folder, own | {"projector_type": "dspark"} if not speculators else {}, shapes)


def dflash2(folder, **changes):
    shapes = {f"candidate_selector.{side}_codebook": (VOCAB, 8) for side in ("predecessor", "successor")}
    shapes["candidate_selector.hidden_projection.weight"] = (8, WIDTH)
    for name in (f"layers.{layer}.{part}_conv" for layer in range(2) for part in ("attention", "mlp")):
        shapes[f"{name}.base_kernel"] = (2, 2, WIDTH)
        shapes[f"{name}.kernel_projection.weight"] = (16, WIDTH)
    dflash(folder, architectures=["DFlash2DraftModel"], **changes)
    nested = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 100}
    return _with_more(folder, nested, shapes)


def _with_more(folder, nested, shapes):
    config, file = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
    if nested:
        config["dflash_config"] |= nested
    (folder / "config.json").write_text(json.dumps(config))
    save_file(load_file(file) | {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}, file)
    return str(folder)


def assistant(folder, clusters=0, adjust_head=lambda rows: None, **changes):
    """For a Gemma 4 of `tiny` with the same `changes`, as transformers saves it."""
    text = tiny_config("gemma4_text") | {"enable_moe_block": False, "vocab_size_per_layer_input": 0} | changes
    text |= {"hidden_size": 32, "num_kv_shared_layers": 2, "tie_word_embeddings": True}
    ordered = {"num_centroids": clusters, "centroid_intermediate_top_k": clusters - 2} if clusters else {}
    config = transformers.Gemma4AssistantConfig(
        text_config=text, backbone_hidden_size=WIDTH, use_ordered_embeddings=bool(clusters), **ordered
    )
    torch.manual_seed(1)
    model = transformers.Gemma4AssistantForCausalLM(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    adjust_head(model.lm_head.weight.data)
    if clusters:
        model.masked_embedding.token_ordering[:] = torch.randperm(VOCAB)
    model.save_pretrained(folder)
    return str(folder)


PATH_HEADS = {
    "DSpark": dspark,
    "DSpark's best tokens": partial(dspark, dspark_draft_topk=200),
    "DFlash 2": dflash2,
    "assistant": assistant,
    "assistant with clusters": partial(assistant, clusters=6),
}


def path_head(tiny, folder, name, **changes):
    """A target, and the entry of a head whose guesses at one depth depend on their paths."""
    target = tiny("gemma4_text") if "assistant" in name else tiny("qwen3", **TARGET, use_sliding_window=False)
    return target, {"model": PATH_HEADS[name](folder, **changes)}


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
def stock_states(target, tokens, aux_layers):
    states = stock(target)(torch.tensor([list(tokens)]), output_hidden_states=True).hidden_states
    return torch.cat([states[-1 if aux_layer == FINAL else aux_layer][0] for aux_layer in aux_layers], dim=1)


def _chain(proposer, text, sent, monkeypatch, depth):
    rows, best = [], Sampler.best
    with monkeypatch.context() as patch:
        patch.setattr(Sampler, "best", lambda *args: rows.append(args[1]) or best(*args))
        ask = Ask("r", sent, tuple(text[sent:]), 1, Sampling(), Budget(depth))
        return proposer.propose([ask]).trees["r"], torch.cat(rows)[:depth]


def beside_stock(target, config, text, **runtime):
    """A head that reads transformers' states for this text. Of the target it has an outline, as with vLLM."""
    (options,) = parse_live_config({"speculative_config": config})
    tokenizer = load_tokenizer(target)
    spec = options.describe(outline(target, tokenizer, None), tokenizer)
    head = options.build(spec, Runtime(**{"dtype": "float32", "kv_cache_tokens": 256} | runtime))
    rows = stock_states(target, text, spec.aux_layers)

    def states(positions, _):
        data = torch.cat([rows[own.start : own.stop] for own in positions.values()]).view(torch.uint8)
        return HiddenStates({key: len(own) for key, own in positions.items()}, "float32", data.numpy())

    head.states = states
    return head


def rounds_beside_stock(target, config, text, monkeypatch, depth=4, **runtime):
    """As `rounds_of`, where the text goes on as it is given whatever was guessed."""
    head, ends, rounds = (
        beside_stock(target, config, text, **runtime),
        (0, len(text) - 4, len(text) - 1, len(text)),
        [],
    )
    for sent, end in pairwise(ends):
        tree, logits = _chain(head, text[:end], sent, monkeypatch, depth)
        assert len(tree) == len(logits) == depth
        rounds.append((text[:end], tree.tokens, logits))
    return rounds


def rounds_of(engine, prompt, monkeypatch, depth=4, count=3):
    """For each of a few rounds of the first proposer: the text, its chain, and the logits behind the chain.

    The chains are random, so they are rejected, and each round follows a rejection.
    """
    target, proposer = engine.target.rank, engine.proposers[0]
    text, sent, rounds = [*prompt], 0, []
    text += (
        target.step(Step(added=(NewRequest("r", tuple(prompt), len(prompt), Sampling()),)))
        .verdicts["r"]
        .tokens
    )
    for _ in range(count):
        tree, logits = _chain(proposer, text, sent, monkeypatch, depth)
        rounds.append((tuple(text), tree.tokens, logits))
        sent = len(text)
        verdict = target.step(Step(trees={"r": tree})).verdicts["r"]
        assert len(verdict.tokens) <= depth
        text += verdict.tokens
        text += target.step(Step(trees={"r": Tree()})).verdicts["r"].tokens  # so that several rows are new
    return rounds
