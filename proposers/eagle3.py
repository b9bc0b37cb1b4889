"""EAGLE-3 and 3.1, in the layout of their authors and SpecForge, or of the `speculators` library."""

from typing import TYPE_CHECKING, Any, Literal

from engine.contracts import Proposer
from engine.model.spec import DraftSpec, ModelSpec, Runtime
from proposers.heads.options import HeadOptions, output_settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_USUAL = {"speculators_model_type": "eagle3", "use_aux_hidden_state": True, "parallel_drafting": False}
_TAPS = "eagle_aux_hidden_state_layer_ids"


class Eagle3Options(HeadOptions):
    method: Literal["eagle3"] = "eagle3"

    def describe(self, target: ModelSpec, tokenizer: "PreTrainedTokenizerBase") -> DraftSpec:
        from engine.model import describe

        config = self.read_config()
        layers = config.get("transformer_layer_config") or config
        nested = config.get("eagle_config") or {}
        stated: dict[str, Any] = {"norm_before_residual": layers is not config} | layers | config | nested
        self.refuse_variants(stated, _USUAL | {"dflash_config": None})
        self.check_sizes(
            target, stated.get("target_hidden_size") or layers.get("hidden_size"), layers.get("vocab_size")
        )
        # Some configs keep the target's model_type, beside the architecture that says what the layer is.
        llama = "model_type" not in layers or (
            layers is config and "Llama" in str(config.get("architectures"))
        )
        return self.fitted(
            describe.describe_layers(self.model, layers | ({"model_type": "llama"} if llama else {}), target),
            target,
            self._taps(target, layers | config, nested),
            **output_settings(stated),
            **{switch: bool(stated.get(switch)) for switch in _SWITCHES},
        )

    def _taps(self, target: ModelSpec, config: dict[str, Any], nested: dict[str, Any]) -> list[int]:
        """`speculators` and vLLM name a layer for its input. In `eagle_config`, it is for its output."""
        for part, key, outputs in (
            (config, _TAPS, False),
            (nested, _TAPS, True),
            (config, "target_layer_ids", True),
            (config | nested, "layer_ids", False),
        ):
            if part.get(key):
                return self.taps(target, part[key], key, outputs)
        return self.taps(target, [2, target.layer_count // 2, target.layer_count - 3], _TAPS, False)

    def build(self, spec: DraftSpec, runtime: Runtime) -> Proposer:
        from proposers.heads.drafter import RecurrentDrafter
        from proposers.heads.eagle3 import Eagle3Head

        return RecurrentDrafter(Eagle3Head(spec, runtime), spec, runtime)
