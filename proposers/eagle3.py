"""The `eagle3` method: EAGLE-3 and 3.1 checkpoints from their authors, SpecForge or `speculators`."""

from typing import TYPE_CHECKING, Any, Literal

from engine.contracts import Proposer
from engine.model.spec import DraftSpec, ModelSpec, Runtime
from proposers.heads.options import HeadOptions, output_settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_SUPPORTED = {"speculators_model_type": "eagle3", "use_aux_hidden_state": True, "parallel_drafting": False}
_AUX_KEY = "eagle_aux_hidden_state_layer_ids"


class Eagle3Options(HeadOptions):
    method: Literal["eagle3"] = "eagle3"

    def describe(self, target: ModelSpec, tokenizer: "PreTrainedTokenizerBase") -> DraftSpec:
        from engine.native import describe

        config = self.read_config()
        layers = config.get("transformer_layer_config") or config
        nested = config.get("eagle_config") or {}
        merged: dict[str, Any] = {"norm_before_residual": layers is not config} | layers | config | nested
        self.refuse_variants(merged, _SUPPORTED | {"dflash_config": None})
        self.check_sizes(
            target, merged.get("target_hidden_size") or layers.get("hidden_size"), layers.get("vocab_size")
        )
        # Some configs keep the target's model_type, and only `architectures` says that the layer is Llama's.
        llama = "model_type" not in layers or (
            layers is config and "Llama" in str(config.get("architectures"))
        )
        return self.draft_spec(
            describe.describe_layers(self.model, layers | ({"model_type": "llama"} if llama else {}), target),
            target,
            self._aux_layers(target, layers | config, nested),
            **output_settings(merged),
            **{switch: bool(merged.get(switch)) for switch in _SWITCHES},
        )

    def _aux_layers(self, target: ModelSpec, config: dict[str, Any], nested: dict[str, Any]) -> list[int]:
        """`speculators` and vLLM list layers whose inputs are read. `eagle_config` lists them by output."""
        for part, key, outputs in (
            (config, _AUX_KEY, False),
            (nested, _AUX_KEY, True),
            (config, "target_layer_ids", True),
            (config | nested, "layer_ids", False),
        ):
            if part.get(key):
                return self.aux_layers(target, part[key], key, outputs)
        return self.aux_layers(target, [2, target.layer_count // 2, target.layer_count - 3], _AUX_KEY, False)

    def build(self, spec: DraftSpec, runtime: Runtime) -> Proposer:
        from proposers.heads.drafter import AutoregressiveDrafter
        from proposers.heads.eagle3 import Eagle3Head

        return AutoregressiveDrafter(Eagle3Head(spec, runtime), spec, runtime)
