"""Options for speculators that run inside the vLLM backend, in place of Outrider's own heads."""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field

from engine.errors import ConfigError
from engine.tree import MAX_DEPTH
from proposers.options import Count, ProposerOptions

Json = Mapping[str, Any]

_DEFAULT_DEPTH = 4  # for a speculator that drafts token by token
# For each method, a pattern that identifies its checkpoints by class name or by name on the hub.
_KINDS = {"dspark": "dspark", "dflash": "dflash", "mtp": "gemma.?4.*assistant"}
_VARIED = {"dflash": "dflash[-_]?2(?![0-9.]*b)", "mtp": _KINDS["mtp"]}
_OUTRIDER_KEYS = {"backend", "name", "share", "num_speculative_tokens"}


class SpeculatorOptions(ProposerOptions):
    """A speculator that vLLM runs. All keys but `backend`, `name` and `share` are vLLM's own."""

    backends: ClassVar[tuple[str, ...]] = ("vllm",)

    method: Literal["dflash", "dspark", "eagle3", "gemma4_mtp", "mtp"]
    backend: Literal["vllm"] = "vllm"
    model: str | None = Field(None, min_length=1)  # None if the target's checkpoint includes it
    draft_tensor_parallel_size: Count | None = None
    quantization: str | None = None
    attention_backend: str | None = None
    moe_backend: str | None = None
    kv_cache_dtype: str | None = None
    draft_lm_head_quantization: Literal["fp8", "nvfp4"] | None = None
    use_local_argmax_reduction: bool | None = None
    enforce_eager: bool | None = None
    dspark_draft_topk: Count | None = None
    # The router picks what is verified, perhaps from another proposer, so only these values are lossless.
    draft_sample_method: Literal["greedy"] | None = None
    rejection_sample_method: Literal["standard"] | None = None
    enable_adaptive_verification: Literal[False] | None = None

    @property
    def label(self) -> str:
        model = (self.model or "").rstrip("/").rpartition("/")[2]
        return self.name or f"{self.method}:{model}".removesuffix(":")

    def for_vllm(self, target: str, ranks: int) -> dict[str, Any]:
        """Builds vLLM's `speculative_config`. Raises ConfigError if the speculator does not fit."""
        from engine.loader.config import read_config

        if self.draft_tensor_parallel_size not in (None, 1, ranks):
            raise ConfigError(
                f"Invalid config: draft_tensor_parallel_size must be 1 or the target's, which is {ranks}"
            )
        theirs = _flat(read_config(target))
        own = _flat(read_config(self.model)) if self.model else theirs
        if fault := self._method_mismatch(own, theirs) or (own is not theirs and _size_mismatch(own, theirs)):
            raise ConfigError(f"The speculator {self.label!r} does not fit the target {target!r}: {fault}.")
        settings = self.model_dump(exclude=_OUTRIDER_KEYS, exclude_none=True)
        return settings | {"method": self._method, "num_speculative_tokens": self._depth(own)}

    @property
    def _method(self) -> str:
        return "mtp" if self.method == "gemma4_mtp" else self.method

    def _method_mismatch(self, own: Json, target: Json) -> str | None:
        kind = next((method for method, sign in _KINDS.items() if re.search(sign, _classes(own))), None)
        if kind not in (None, self._method):
            return f"it is a checkpoint for the method {kind}"
        if kind == "mtp":  # Gemma 4's assistant attends to the target's own KV cache.
            return None if re.search("gemma.?4", _classes(target)) else "it drafts only for Gemma 4"
        if self._method == "mtp":
            return None if _mtp_layers(own) else "no MTP layer is there, so name an assistant as its model"
        if own is target:
            inside = self.method == "dspark" and re.search("dspark", json.dumps(target))
            return None if inside else "the target does not include one, so set its model"
        if self.method != "eagle3" and not _aux_layers(own):
            return f"it is no {self.method} checkpoint, since it names none of the target's layers"
        return None

    def _depth(self, own: Json) -> int:
        """The longest chain that can be drafted, since vLLM sizes its buffers by this number."""
        if self.num_speculative_tokens not in ("auto", 0):
            return int(self.num_speculative_tokens)
        block = own.get("block_size") or own.get("dspark_block_size")
        if self.method not in ("dflash", "dspark") or not isinstance(block, int):
            return layers if (layers := _mtp_layers(own)) > 1 else _DEFAULT_DEPTH
        usually = self.method == "dspark" and "speculators_model_type" not in own
        # Unless it samples from the anchor, the block's first position only holds the last token.
        return max(1, min(MAX_DEPTH, block - (not own.get("sample_from_anchor", usually))))


def as_speculator(options: ProposerOptions) -> SpeculatorOptions | None:
    """The same entry for vLLM's own speculator, unless it has a setting that only Outrider knows."""
    try:
        return SpeculatorOptions.parse(options.model_dump(exclude_unset=True))
    except ConfigError:
        return None


def has_many_variants(entry: Json) -> bool:
    """Whether the entry is for DSpark, DFlash 2 or Gemma 4's assistant, of which vLLM knows more variants.

    A folder is judged by its config, and a model on the hub by its name, so parsing needs no network.
    """
    method, signs = str(entry.get("method")), str(entry.get("model")).lower()
    if method not in _VARIED:
        return method in ("dspark", "gemma4_mtp")
    with contextlib.suppress(OSError, ValueError, TypeError, RuntimeError):  # Loading reports a bad config.
        path = Path(str(entry.get("model")), "config.json").expanduser()
        signs = _classes(dict(json.loads(path.read_bytes())))
    return bool(re.search(_VARIED[method], signs))


def _flat(config: Json) -> dict[str, Any]:
    """Flattens a config, since training libraries nest the same keys in different places."""
    flat: dict[str, Any] = {}
    for key in ("text_config", "transformer_layer_config", "eagle_config", "dflash_config"):
        flat |= config[key] if isinstance(config.get(key), dict) else {}
    return flat | {key: value for key, value in config.items() if value is not None}


def _classes(config: Json) -> str:
    keys = ("architectures", "model_type", "speculators_model_type")
    return " ".join(str(config.get(key)) for key in keys).lower()


def _mtp_layers(config: Json) -> int:
    keys = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")
    flat = {**config, **(config.get("mtp_config") or {})}
    return next((flat[key] for key in keys if flat.get(key)), 0)


def _aux_layers(config: Json) -> list[int]:
    """For each hidden state that the speculator reads, the number of target layers before it."""
    by_output = config.get("target_layer_ids") or config.get("dspark_target_layer_ids") or ()
    by_input = config.get("aux_hidden_state_layer_ids") or config.get("eagle_aux_hidden_state_layer_ids")
    return list(by_input or [layer + 1 for layer in by_output])


def _size_mismatch(own: Json, target: Json) -> str | None:
    """Describes a size in which the configs differ. vLLM checks any size that either leaves out."""
    width = own.get("backbone_hidden_size") or own.get("target_hidden_size") or own.get("hidden_size")
    for what, ours, theirs in (
        ("a width of", width, target.get("hidden_size")),
        ("a layer count of", own.get("num_target_layers"), target.get("num_hidden_layers")),
    ):
        if ours and theirs and ours != theirs:
            return f"it was made for {what} {ours}, and the target's is {theirs}"
    ours, theirs = own.get("vocab_size"), target.get("vocab_size")
    if ours and theirs and abs(ours - theirs) > theirs // 100:  # embeddings may be padded differently
        return f"its vocabulary has {ours} tokens, and the target's {theirs}"
    deepest, layers = max(_aux_layers(own), default=0), target.get("num_hidden_layers")
    if layers and deepest > layers:
        return f"it reads the state after {deepest} layers, and the target has {layers}"
    return None
