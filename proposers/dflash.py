"""DFlash: a block of masked tokens, filled in by one pass that attends to the target's states."""

from typing import TYPE_CHECKING, Literal

from engine.contracts import Proposer
from engine.errors import ConfigError
from engine.model.spec import DraftSpec, ModelSpec, Runtime
from engine.tree import MAX_DEPTH
from proposers.heads.options import HeadOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_USUAL = {
    "architectures": ["DFlashDraftModel"],
    "causal": False,
    "is_causal": False,
    "use_swa": False,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1,
    "is_neox_style": True,
    "sample_from_anchor": False,
    "use_aux_hidden_state": True,
}


class DFlashOptions(HeadOptions):
    method: Literal["dflash"] = "dflash"

    def describe(self, target: ModelSpec, tokenizer: "PreTrainedTokenizerBase") -> DraftSpec:
        from engine.model import describe
        from engine.model.config import read_config

        config = read_config(self.model)
        stated = config | (config.get("dflash_config") or {})
        self.refuse_variants(stated, _USUAL)
        self.refuse_variants(
            dict.fromkeys(config.get("layer_types") or (), True), {"sliding_attention": False}
        )
        if missing := [
            k for k in ("target_layer_ids", "mask_token_id", "block_size") if stated.get(k) is None
        ]:
            raise ConfigError(f"The config of the dflash head {self.model!r} lacks {missing[0]}.")
        if not 2 <= stated["block_size"] <= MAX_DEPTH:
            raise ConfigError(
                f"The block_size of the dflash head {self.model!r} must be from 2 to {MAX_DEPTH}."
            )
        self.check_sizes(
            target, config.get("hidden_size"), config.get("vocab_size"), config.get("num_target_layers")
        )
        taps = sorted(layer + 1 for layer in stated["target_layer_ids"])  # it names layers by their outputs
        self.check_taps(target, taps)
        model = describe.describe_layers(self.model, config, target)
        return self.fitted(model, target, taps, mask=stated["mask_token_id"], block_size=stated["block_size"])

    def build(self, spec: DraftSpec, runtime: Runtime) -> Proposer:
        from proposers.heads.dflash import DFlashHead
        from proposers.heads.drafter import BlockDrafter

        return BlockDrafter(DFlashHead(spec, runtime), spec, runtime)
