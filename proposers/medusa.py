"""The `medusa` method: one small head for each future position, all on the target's last hidden state."""

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from engine.contracts import Proposer
from engine.model.spec import FINAL, DraftSpec, ModelSpec, Runtime
from proposers.heads.options import HeadOptions, padded_vocab_size

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class MedusaOptions(HeadOptions):
    method: Literal["medusa"] = "medusa"

    def describe(self, target: ModelSpec, tokenizer: "PreTrainedTokenizerBase") -> DraftSpec:
        config = self.read_config()
        self.check_sizes(target, config.get("hidden_size"), config.get("vocab_size"))
        return self.draft_spec(
            replace(target.outline, name=self.model),
            target,
            [FINAL],
            padded=padded_vocab_size(target),
            heads=config.get("medusa_num_heads", 1),
            blocks=config.get("medusa_num_layers", 1),
        )

    def build(self, spec: DraftSpec, runtime: Runtime) -> Proposer:
        from proposers.heads.medusa import MedusaHeads, MedusaProposer

        return MedusaProposer(MedusaHeads(spec, runtime))
