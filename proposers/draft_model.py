"""The `draft_model` method: a small language model drafts, with the target's tokenizer or another."""

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from engine.contracts import Proposer
from engine.model.spec import DraftSpec, ModelSpec, Runtime
from proposers.options import ColocatableOptions, LearningOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class DraftModelOptions(ColocatableOptions, LearningOptions):
    method: Literal["draft_model"] = "draft_model"

    def describe(self, target: ModelSpec, tokenizer: "PreTrainedTokenizerBase") -> DraftSpec:
        from engine.loader.tokenizer import load_tokenizer
        from engine.native import describe
        from proposers.translation.vocabulary import TokenizerPair, same_tokenizer

        own = load_tokenizer(self.model)
        spec = describe.describe(self.model, own, self.max_model_len)
        if not same_tokenizer(tokenizer, own):  # The two models' sizes are then not comparable.
            return DraftSpec(
                spec, target, settings={"pairing": TokenizerPair.of(target, tokenizer, spec, own)}
            )
        spec = replace(
            spec,
            vocab_size=min(spec.vocab_size, target.vocab_size),
            max_model_len=min(spec.max_model_len, target.max_model_len),
        )
        return DraftSpec(spec, target)

    def build(self, spec: DraftSpec, runtime: Runtime) -> Proposer:
        from engine.native.loading import load_decoder
        from proposers.drafting.drafter import Drafter
        from proposers.translation.drafter import TranslatingDrafter

        if pairing := spec.settings.get("pairing"):
            return TranslatingDrafter(spec.model, pairing, runtime)
        return Drafter(load_decoder(spec.model, runtime), runtime)
