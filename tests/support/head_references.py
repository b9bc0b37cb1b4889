"""Each head's logits, worked out from its weights in plain torch, with no cache and no project code.

What a config means is not read from the config here: each test states it.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.support.models import VOCAB, stock

_HEAD_DIM, _THETA, _EPSILON = 32, 5000.0, 1e-6


def weights_of(folder):
    pickled = Path(folder, "pytorch_model.bin")
    return torch.load(pickled) if pickled.exists() else load_file(Path(folder, "model.safetensors"))


def _norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + _EPSILON) * weight


def _turn(x, positions, turned):
    """[rows, heads, dim], of which the first `turned` numbers are taken in pairs as complex ones."""
    angles = positions[:, None, None] * _THETA ** (-torch.arange(0, turned, 2) / turned)
    pairs = torch.complex(*x[..., :turned].chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([pairs.real, pairs.imag, x[..., turned:]], -1)


def _layer(w, name, stream, inputs, window, causal, turned):
    """`inputs` has a row for every position. The last of them are the rows of `stream`, which attend."""
    positions = torch.arange(len(inputs))
    q, k, v = (
        (inputs @ w[f"{name}.self_attn.{p}_proj.weight"].T).unflatten(1, (-1, _HEAD_DIM)) for p in "qkv"
    )
    if f"{name}.self_attn.q_norm.weight" in w:
        q, k = _norm(q, w[f"{name}.self_attn.q_norm.weight"]), _norm(k, w[f"{name}.self_attn.k_norm.weight"])
    q, k = _turn(q, positions, turned)[-len(stream) :], _turn(k, positions, turned)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    behind = positions[-len(stream) :, None] - positions
    hidden = (causal & (behind < 0)) | (behind >= (window or len(inputs)))
    scores = (torch.einsum("qhd,khd->hqk", q, k) / _HEAD_DIM**0.5).masked_fill(hidden, -torch.inf)
    attended = torch.einsum("hqk,khd->qhd", scores.softmax(2), v).flatten(1)
    stream = stream + attended @ w[f"{name}.self_attn.o_proj.weight"].T
    x = _norm(stream, w[f"{name}.post_attention_layernorm.weight"])
    inner = F.silu(x @ w[f"{name}.mlp.gate_proj.weight"].T) * (x @ w[f"{name}.mlp.up_proj.weight"].T)
    return stream + inner @ w[f"{name}.mlp.down_proj.weight"].T


def _logits(w, model, normed):
    logits = normed @ w.get("lm_head.weight", model.get_output_embeddings().weight).T
    if "d2t" not in w:
        return logits
    whole = torch.full((len(normed), VOCAB), -torch.inf)
    whole[:, w["t2d"]] = logits
    return whole


def _embedding(w, model):
    """The rows as they are stored, without a scale of the model's own."""
    return w.get("embed_tokens.weight", model.get_input_embeddings().weight)


@torch.inference_mode()
def eagle3(
    head, model, states, text, chain, *, window=0, turned=_HEAD_DIM, normed_residual=False, feeds_normed=False
):
    """[chain, vocab]. `states` are the target's at every token but the last."""
    w = {key.replace("midlayer", "layers.0"): value for key, value in weights_of(head).items()}
    if "input_norm.weight" in w:
        states = _norm(states, w["input_norm.weight"])
    if "fc_norm.0.weight" in w:
        states = torch.cat([_norm(x, w[f"fc_norm.{i}.weight"]) for i, x in enumerate(states.chunk(3, 1))], 1)
    states, tokens, rows = states @ w["fc.weight"].T, list(text[1:]), []
    for token in chain:
        embedded = _norm(_embedding(w, model)[tokens], w["layers.0.input_layernorm.weight"])
        normed = _norm(states, w["layers.0.hidden_norm.weight"])
        both = torch.cat([embedded, normed], 1)
        last = _layer(w, "layers.0", normed if normed_residual else states, both, window, True, turned)[-1:]
        rows.append(_norm(last, w["norm.weight"]))
        states, tokens = torch.cat([states, rows[-1] if feeds_normed else last]), [*tokens, token]
    return _logits(w, model, torch.cat(rows))


@torch.inference_mode()
def dflash(head, model, states, block, *, windows=(0, 0), causal=(False, False), scale=1.0, turned=_HEAD_DIM):
    """[block, vocab]. `block` is the last token and the masks, and `states` are the target's before it."""
    w = weights_of(head)
    context, x = (
        _norm(states @ w["fc.weight"].T, w["hidden_norm.weight"]),
        _embedding(w, model)[block] * scale,
    )
    if (learned := Path(head, "mask_embedding.pt")).exists():
        x[1:] = torch.load(learned)["embedding"] * scale
    for index, kind in enumerate(zip(windows, causal, strict=True)):
        inputs = torch.cat([context, _norm(x, w[f"layers.{index}.input_layernorm.weight"])])
        x = _layer(w, f"layers.{index}", x, inputs, *kind, turned)
    return _logits(w, model, _norm(x, w["norm.weight"]))


@torch.inference_mode()
def qwen_mtp(target, donor, states, text, chain):
    """[chain, vocab]. The layer is transformers' own: the last of `donor`, whose weights it was given."""
    w, model, layers = weights_of(target), stock(target), stock(donor).get_decoder()

    def norm(x, name):
        return _norm(x, 1 + w[f"mtp.{name}.weight"])

    tokens, rows = list(text[1:]), []
    for token in chain:
        embedded = norm(model.get_input_embeddings().weight[tokens], "pre_fc_norm_embedding")
        x = (torch.cat([embedded, norm(states, "pre_fc_norm_hidden")], 1) @ w["mtp.fc.weight"].T)[None]
        positions = torch.arange(len(tokens))[None]
        if hasattr(layers.rotary_emb, "mrope_section"):  # text has one position for time, height and width
            positions = positions.expand(3, 1, -1)
        mask = torch.full((len(tokens),) * 2, -torch.inf).triu(1)[None, None]
        x = layers.layers[-1](x, position_embeddings=layers.rotary_emb(x, positions), attention_mask=mask)
        rows.append(norm(x[0, -1:], "norm"))
        states, tokens = torch.cat([states, rows[-1]]), [*tokens, token]
    return model.get_output_embeddings()(torch.cat(rows))
