"""A small model of the target's family as the proposer."""

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from engine.contracts import Proposer
from engine.model.spec import DraftSpec, ModelSpec, Runtime
from proposers.options import WorkerOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class DraftModelOptions(WorkerOptions):
    method: Literal["draft_model"] = "draft_model"

    def describe(self, target: ModelSpec, tokenizer: "PreTrainedTokenizerBase") -> DraftSpec:
        from engine.model import describe

        own = describe.load_tokenizer(self.model)
        describe.check_same_tokenizer(target.name, tokenizer, self.model, own)
        spec = describe.describe(self.model, own, self.max_model_len)
        spec = replace(
            spec,
            vocab_size=min(spec.vocab_size, target.vocab_size),
            max_model_len=min(spec.max_model_len, target.max_model_len),
        )
        return DraftSpec(spec, target)

    def build(self, spec: DraftSpec, runtime: Runtime) -> Proposer:
        from engine.model.loading import load_decoder
        from proposers.drafting.drafter import Drafter

        return Drafter(load_decoder(spec.model, runtime), runtime)
