"""A small model of the target's family as the proposer."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from engine.contracts import Proposer
from engine.errors import ConfigError
from engine.model.spec import DraftSpec, ModelSpec, Runtime
from proposers.options import WorkerOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class DraftModelOptions(WorkerOptions):
    method: Literal["draft_model"] = "draft_model"

    def describe(self, target: ModelSpec, tokenizer: "PreTrainedTokenizerBase") -> DraftSpec:
        from engine.model import describe
        from engine.model.tokenizer import load_tokenizer

        own = load_tokenizer(self.model)
        _check_same_tokenizer(target.name, tokenizer, self.model, own)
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


def _check_same_tokenizer(target_name: str, target: Any, draft_name: str, draft: Any) -> None:
    """A draft may lack or add special tokens, but every id that both have must mean the same."""
    ours, theirs = target.get_vocab(), draft.get_vocab()
    special = target.get_added_vocab().keys() | draft.get_added_vocab().keys()
    if any(ours.get(token) != theirs.get(token) for token in (ours.keys() | theirs.keys()) - special):
        raise ConfigError(
            f"The draft {draft_name!r} has a different tokenizer ({len(theirs)} tokens) from the "
            f"target {target_name!r} ({len(ours)} tokens). Choose a draft from the target's family."
        )
