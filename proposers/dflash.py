"""The `dflash` method: one pass over the target's hidden states fills in a block of masked tokens."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from engine.contracts import Proposer
from engine.errors import ConfigError
from engine.model.spec import DraftSpec, ModelSpec, Runtime
from engine.tree import MAX_DEPTH
from proposers.heads.options import HeadOptions, output_settings, padded_vocab_size

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ARCHITECTURES = (None, ["DFlashDraftModel"], ["DFlashSpeculator"])
_SUPPORTED = {
    "speculators_model_type": "dflash",
    "projector_type": None,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1,
    "is_neox_style": True,
    "use_aux_hidden_state": True,
}
_SLIDING = "sliding_attention"


class DFlashOptions(HeadOptions):
    method: Literal["dflash"] = "dflash"

    def describe(self, target: ModelSpec, tokenizer: "PreTrainedTokenizerBase") -> DraftSpec:
        from engine.native import describe

        config = self.read_config()
        layers = config.get("transformer_layer_config") or config
        speculators, merged = layers is not config, layers | config | (config.get("dflash_config") or {})
        if config.get("architectures") not in _ARCHITECTURES:
            raise self.error(f"has the architecture {config['architectures']}, which is not DFlash's")
        self.refuse_variants(merged, _SUPPORTED)
        # DFlash's authors list layers whose outputs are read, and `speculators` layers whose inputs are read.
        ids = "aux_hidden_state_layer_ids" if speculators else "target_layer_ids"
        aux_layers = self.aux_layers(target, merged.get(ids), ids, outputs=not speculators)
        width = merged.get("target_hidden_size") or layers.get("hidden_size")
        self.check_sizes(target, width, layers.get("vocab_size"), merged.get("num_target_layers"))
        mask = self._whole_number(merged, "mask_token_id", 0, padded_vocab_size(target) - 1)
        block_size = self._whole_number(merged, "block_size", 2, MAX_DEPTH)
        # Every DFlash trainer builds Qwen3 layers, whatever `model_type` the config gives.
        model = describe.describe_layers(
            self.model, _with_windows(layers, merged) | {"model_type": "qwen3"}, target
        )
        # The authors use the target's embedding with its scale, and `speculators` uses the unscaled weights.
        scale = merged.get("input_embedding_scale") or (
            1.0 if speculators else describe.embedding_scale(target)
        )
        return self.draft_spec(
            replace(model, embedding_scale=scale, logit_cap=merged.get("final_logit_softcapping") or 0.0),
            target,
            aux_layers,
            mask=mask,
            block_size=block_size,
            from_anchor=bool(merged.get("sample_from_anchor")),
            causal=_causal(merged, model.layer_count),
            **output_settings(merged),
        )

    def _whole_number(self, merged: dict[str, Any], key: str, least: int, most: int) -> int:
        if (value := merged.get(key)) is None:
            raise ConfigError(f"The config of the dflash head {self.model!r} lacks {key}.")
        if type(value) is not int or not least <= value <= most:
            raise ConfigError(f"The {key} of the dflash head {self.model!r} must be from {least} to {most}.")
        return value

    def build(self, spec: DraftSpec, runtime: Runtime) -> Proposer:
        from proposers.heads.dflash import DFlashHead
        from proposers.heads.drafter import BlockDrafter

        return BlockDrafter(DFlashHead(spec, runtime), spec, runtime)


def _with_windows(layers: dict[str, Any], merged: dict[str, Any]) -> dict[str, Any]:
    kinds = layers.get("layer_types")
    if merged.get("use_swa") and _SLIDING not in (kinds or ()):
        kinds = [_SLIDING] * layers.get("num_hidden_layers", 0)
    window = merged.get("swa_window_size") or layers.get("sliding_window")
    return layers | {"layer_types": kinds, "sliding_window": window}


def _causal(merged: dict[str, Any], count: int) -> tuple[bool, ...]:
    """For each layer, whether attention within the block is causal."""
    for key in ("is_causal", "causal"):
        if merged.get(key) is not None:
            return (bool(merged[key]),) * count
    kinds = merged.get("layer_types") or [None] * count
    return tuple(kind == _SLIDING and not merged.get("sliding_window_non_causal") for kind in kinds)
