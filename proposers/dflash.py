"""The `dflash` method, for DFlash and DFlash 2: one pass fills in a block of masked tokens."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from engine.contracts import Proposer
from engine.errors import ConfigError
from engine.model.kinds import Attention, BlockConvolution
from engine.model.spec import DraftSpec, ModelSpec, Runtime
from engine.tree import MAX_DEPTH
from proposers.heads.options import HeadOptions, output_settings, padded_vocab_size

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SUPPORTED = {
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1,
    "is_neox_style": True,
    "use_aux_hidden_state": True,
    "no_rope_layers": [],
}
_MOST_SELECTED = 4096
_SLIDING = "sliding_attention"


class BlockHeadOptions(HeadOptions):
    """What the methods that draft a block in one pass have in common."""

    _architectures: ClassVar[tuple[str, ...]]
    _supported: ClassVar[dict[str, Any]]

    def describe(self, target: ModelSpec, tokenizer: "PreTrainedTokenizerBase") -> DraftSpec:
        from engine.native import describe

        config = self.read_config()
        layers = config.get("transformer_layer_config") or config
        speculators, merged = layers is not config, layers | config | (config.get("dflash_config") or {})
        if config.get("architectures") not in (None, *([name] for name in self._architectures)):
            raise self.error(f"has the architecture {config['architectures']}, which is not supported")
        self.refuse_variants(merged, _SUPPORTED | self._supported)
        # DFlash's authors list layers whose outputs are read, and `speculators` layers whose inputs are read.
        ids = "aux_hidden_state_layer_ids" if speculators else "target_layer_ids"
        aux_layers = self.aux_layers(target, merged.get(ids), ids, outputs=not speculators)
        width = merged.get("target_hidden_size") or layers.get("hidden_size")
        self.check_sizes(target, width, layers.get("vocab_size"), merged.get("num_target_layers"))
        mask = self._whole_number(merged, "mask_token_id", 0, padded_vocab_size(target) - 1)
        block_size = self._whole_number(merged, "block_size", 2, MAX_DEPTH)
        settings = self._block_settings(merged, speculators)
        # Every DFlash trainer builds Qwen3 layers, whatever `model_type` the config gives.
        model = describe.describe_layers(
            self.model, _with_windows(layers, merged) | {"model_type": "qwen3"}, target
        )
        # The authors use the target's embedding with its scale, and `speculators` uses the unscaled weights.
        scale = merged.get("input_embedding_scale") or (
            1.0 if speculators else describe.embedding_scale(target)
        )
        causal = _causal(merged, model.layer_count)
        model = _with_blocks(model, causal, self._convolution(merged, model.width, block_size))
        return self.draft_spec(
            replace(model, embedding_scale=scale, logit_cap=merged.get("final_logit_softcapping") or 0.0),
            target,
            aux_layers,
            mask=mask,
            block_size=block_size,
            causal=all(causal),
            **settings,
            **output_settings(merged),
        )

    def _block_settings(self, merged: dict[str, Any], speculators: bool) -> dict[str, Any]:
        """Returns `from_anchor`, and the settings of `load_block_logits`."""
        raise NotImplementedError

    def _convolution(self, merged: dict[str, Any], width: int, block_size: int) -> BlockConvolution | None:
        if not merged.get("conv_kernel_size"):
            return None
        taps, group = (
            self._whole_number(merged, f"conv_{key}_size", 1, width) for key in ("kernel", "group")
        )
        if width % group:
            raise self.error(f"has a conv_group_size of {group}, which does not divide its width of {width}")
        return BlockConvolution("", taps, group, block_size)

    def _whole_number(self, merged: dict[str, Any], key: str, least: int, most: int) -> int:
        if (value := merged.get(key)) is None:
            raise ConfigError(f"The config of the {self.method} head {self.model!r} lacks {key}.")
        if type(value) is not int or not least <= value <= most:
            raise ConfigError(
                f"The {key} of the {self.method} head {self.model!r} must be from {least} to {most}."
            )
        return value

    def build(self, spec: DraftSpec, runtime: Runtime) -> Proposer:
        from proposers.heads.dflash import DFlashHead
        from proposers.heads.drafter import BlockDrafter

        return BlockDrafter(DFlashHead(spec, runtime), spec, runtime)


class DFlashOptions(BlockHeadOptions):
    _architectures: ClassVar[tuple[str, ...]] = ("DFlashDraftModel", "DFlashSpeculator", "DFlash2DraftModel")
    _supported: ClassVar[dict[str, Any]] = {"speculators_model_type": "dflash", "projector_type": None}

    method: Literal["dflash"] = "dflash"

    def _block_settings(self, merged: dict[str, Any], speculators: bool) -> dict[str, Any]:
        settings: dict[str, Any] = {"from_anchor": bool(merged.get("sample_from_anchor"))}
        if merged.get("selector_rank") or merged.get("architectures") == ["DFlash2DraftModel"]:
            for name, key in (("selector_rank", "selector_rank"), ("top_k", "selector_top_k")):
                settings[name] = self._whole_number(merged, key, 1, _MOST_SELECTED)
        return settings


def _with_blocks(
    model: ModelSpec, causal: tuple[bool, ...], convolution: BlockConvolution | None
) -> ModelSpec:
    layers = []
    for (attention, mlp), own in zip(model.layers, causal, strict=True):
        assert isinstance(attention.kind, Attention)
        attention = replace(attention, kind=replace(attention.kind, always_causal=own and not all(causal)))
        if convolution:
            attention = replace(attention, convolution=replace(convolution, name="attention_conv"))
            mlp = replace(mlp, convolution=replace(convolution, name="mlp_conv"))
        layers.append((attention, mlp))
    return replace(model, layers=tuple(layers))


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
