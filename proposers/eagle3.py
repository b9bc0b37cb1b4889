"""EAGLE-3, in the layout of its authors or of the `speculators` library."""

from typing import TYPE_CHECKING, Any, Literal

from engine.contracts import Proposer
from engine.model.spec import DraftSpec, ModelSpec, Runtime
from proposers.heads.options import HeadOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_TAPS = "eagle_aux_hidden_state_layer_ids"


class Eagle3Options(HeadOptions):
    method: Literal["eagle3"] = "eagle3"

    def describe(self, target: ModelSpec, tokenizer: "PreTrainedTokenizerBase") -> DraftSpec:
        from engine.model import describe
        from engine.model.config import read_config

        config = read_config(self.model)
        layers = config.get("transformer_layer_config") or config
        stated: dict[str, Any] = (
            {"norm_before_residual": layers is not config}
            | layers
            | config
            | (config.get("eagle_config") or {})
        )
        self.refuse_variants(
            stated, {"use_aux_hidden_state": True, "logit_scale": 1, "parallel_drafting": False}
        )
        self.check_sizes(
            target, stated.get("target_hidden_size") or layers.get("hidden_size"), layers.get("vocab_size")
        )
        taps = (
            stated.get(_TAPS)
            or stated.get("layer_ids")
            or (2, target.layer_count // 2, target.layer_count - 3)
        )
        self.check_taps(target, taps)
        reduced = stated.get("draft_vocab_size")
        return self.fitted(
            describe.describe_layers(self.model, {"model_type": "llama"} | layers, target),
            target,
            sorted(taps),
            reduced=None if reduced == layers.get("vocab_size") else reduced,
            **{switch: bool(stated.get(switch)) for switch in _SWITCHES},
        )

    def build(self, spec: DraftSpec, runtime: Runtime) -> Proposer:
        from proposers.heads.drafter import RecurrentDrafter
        from proposers.heads.eagle3 import Eagle3Head

        return RecurrentDrafter(Eagle3Head(spec, runtime), spec, runtime)
