"""Accepts a `speculative_config` written for vLLM: its extra keys are renamed, ignored or refused."""

from collections.abc import Collection, Mapping
from typing import Any

_AUTO = "num_speculative_tokens: auto adapts the depth to the load and to each request"
_EXACT = "Outrider always verifies exactly"
_FOLDER = "download that version, and give its folder as model"
_ONE_DEVICE = "a draft runs on one device, and num_workers starts several"
_INSIDE = "it tunes a draft inside vLLM's engine"
_SPECULATOR = f"{_INSIDE}, where a head runs if its entry has backend: vllm"

_RENAMED = {"suffix_decoding_corpus_tokens": "max_cached_tokens"}
_NO_EFFECT = ("suffix_decoding_max_spec_factor", "suffix_decoding_min_token_prob")  # vLLM ignores them too.
# For each key, the values besides null that are safe to ignore, and the advice given for any other value.
_KEYS: dict[str, tuple[tuple[Any, ...], str]] = {
    "draft_tensor_parallel_size": ((1,), _ONE_DEVICE),
    "draft_decode_context_parallel_size": ((1,), _ONE_DEVICE),
    "tensor_parallel_size": ((), "the target's tensor_parallel_size belongs in args"),
    "enforce_eager": ((False,), "set cuda_graphs: false in args"),
    "subfolder": ((), "give the subfolder's path as model"),
    "revision": (("main",), _FOLDER),
    "code_revision": (("main",), "no code from a draft's files is run"),
    "kv_cache_dtype": (("auto",), "a draft's cache has its dtype"),
    "draft_lm_head_quantization": ((), "set quantization: int8"),
    "draft_load_config": ((), "a draft is read from safetensors files"),
    "draft_enable_eplb": ((True, False), _INSIDE),
    "moe_backend": (("auto",), _SPECULATOR),
    "attention_backend": (("auto",), _SPECULATOR),
    "use_local_argmax_reduction": ((False,), _SPECULATOR),
    "index_share_for_mtp_iteration": ((False,), _INSIDE),
    "prefill_context_kv_only": ((False,), _INSIDE),
    "disable_padded_drafter_batch": ((False,), _INSIDE),
    "dspark_draft_topk": ((), "it is for method: dspark"),
    "xpress_topc": ((), _INSIDE),
    "speculator_options": (({},), _INSIDE),
    "parallel_drafting": ((False,), "method: dflash drafts a block in one pass"),
    "num_speculative_tokens_per_batch_size": ((), _AUTO),
    "enable_adaptive_verification": ((False,), _AUTO),
    "disable_by_batch_size": ((), _AUTO),
    "speculative_token_tree": ((), "num_speculative_tokens: auto grows a tree for each request"),
    "prompt_lookup_min": ((0,), "it is for method: ngram"),
    "prompt_lookup_max": ((0,), "it is for method: ngram"),
    "suffix_decoding_max_tree_depth": ((24,), "num_speculative_tokens bounds the depth"),
    "suffix_decoding_max_cached_requests": ((0,), "max_cached_tokens bounds what suffix keeps of responses"),
    "suffix_decoding_corpus_tokens": ((0,), "it is for method: suffix"),
    "draft_sample_method": (("greedy", "probabilistic"), "a draft samples in the way that suits the backend"),
    "rejection_sample_method": (("standard",), _EXACT),
    "synthetic_acceptance_rates": ((), _EXACT),
    "synthetic_acceptance_length": ((), _EXACT),
    "fly_window_size": ((), _EXACT),
    "fly_entropy_threshold": ((0.3,), _EXACT),
    "fly_entropy_top_k": ((3,), _EXACT),
}
_NULL_IS_UNSET = {*_KEYS, "model", "num_speculative_tokens", "max_model_len"}


def translate_vllm_keys(entry: Mapping[str, Any], fields: Collection[str]) -> dict[str, Any]:
    """Rewrites `entry` for an options class with these `fields`. Raises ValueError for what it cannot do."""
    result, refusals = {}, []
    for key, value in entry.items():
        if value is None and (key in _NULL_IS_UNSET or (key == "quantization" and key not in fields)):
            continue
        if key in fields:
            result[key] = value
        elif _RENAMED.get(key) in fields:
            result[_RENAMED[key]] = value
        elif key in _KEYS:
            harmless, advice = _KEYS[key]
            implied = key == "parallel_drafting" and entry.get("method") in ("dflash", "dspark")
            if value not in harmless and not implied:
                refusals.append(f"vLLM's {key} cannot be {value!r} here: {advice}")
        elif key not in _NO_EFFECT and not (key == "model" and value in ("ngram", "[ngram]", "suffix")):
            result[key] = value
    if refusals:
        raise ValueError("; ".join(refusals))
    return result
