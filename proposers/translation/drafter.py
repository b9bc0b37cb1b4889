"""Drafts with a model whose tokenizer differs from the target's.

Trees, penalties, masks and noise stay in the target's ids and positions. Only the model's input is in the
draft's ids, and its logits are scattered into the target's vocabulary.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from engine.cache.batch import Span
from engine.cache.block_pool import BlockPool
from engine.device.memory import to_device
from engine.grammar.matcher import GrammarCompiler
from engine.loader.checkpoint import download_weights
from engine.messages import Ask, Sampling
from engine.model.spec import ModelSpec, Runtime
from engine.native.loading import ModelLoader
from proposers.drafting.drafter import Drafter, DraftInput
from proposers.drafting.growth import DraftNode
from proposers.drafting.state import DraftState
from proposers.translation.vocabulary import TokenizerPair, Translator

# The logit of a token that the draft lacks is finite, so it can win where a grammar allows no other token.
_UNSHARED = -1e4
# A model of another family is less confident than the target, so its logits are sharpened against the noise.
_SHARPENING = 1.4
_WIDE_TOP_P = 0.9  # A top_p this high is ignored, since the draft's tail often holds a good second choice.


class TranslatedDraft(DraftState):
    def __init__(
        self, ask: Ask, grammars: GrammarCompiler | None, pool: BlockPool, translator: Translator
    ) -> None:
        super().__init__(ask, grammars, pool, head=False)
        self._translate, self.sampling = translator.translate, _sharpened(ask.sampling)
        self.tokens = translator.prompt(self.text[: ask.prompt_length])
        self.tokens += self._model_tokens(self.text[ask.prompt_length :])

    def _model_tokens(self, tokens: Sequence[int]) -> Sequence[int]:
        """Translates target tokens. A placeholder, which is negative, is left for the device to look up."""
        return [own for token in tokens for own in (self._translate(token) if token >= 0 else (token,))]


class TranslatingDrafter(Drafter):
    """A `Drafter` that translates its input tokens, and proposes only tokens that both vocabularies have."""

    def __init__(self, spec: ModelSpec, pairing: TokenizerPair, runtime: Runtime) -> None:
        self._translator, self._shared = Translator(pairing), pairing.shared
        loader = ModelLoader(spec, runtime)
        download_weights(spec.name)
        target_ids, draft_ids = torch.tensor(sorted(pairing.shared.items())).T
        # Only the LM head's rows for shared tokens are loaded, since in a small model it is much of a pass.
        weights = loader.open(spec).load(draft_ids)
        self._target_ids = target_ids.to(loader.device)  # the target's id for each row of the LM head
        id_map = torch.zeros(len(pairing.pieces), dtype=torch.long).index_copy_(0, target_ids, draft_ids)
        self._draft_ids = id_map.to(loader.device)
        self._placeholders: list[DraftNode] = []
        super().__init__(loader.decoder(weights), runtime, len(pairing.pieces))

    def _resident_model(self) -> None:
        """Tokens are translated on the host between two passes."""

    def _new_state(self, ask: Ask) -> DraftState:
        return TranslatedDraft(ask, self.grammars, self._pool, self._translator)

    def _run(self, inputs: Sequence[DraftInput], async_draft: bool = False) -> list[int]:
        self._placeholders = []
        rows = super()._run(inputs, async_draft)
        # After top-k or top-p, a low-ranked candidate can be any token, even one with no id in the draft.
        for node in self._placeholders:
            if node.token not in self._shared and node.parent:
                del node.parent.children[node.rank]
        return rows

    def _forward(self, inputs: Sequence[DraftInput], guessed: torch.Tensor | None) -> torch.Tensor:
        if guessed is not None:
            self._placeholders += [node for _, _, nodes in inputs for node in nodes]
            guessed = self._draft_ids[guessed]
        logits = super()._forward(inputs, guessed)
        if any(span.num_logits > len(nodes) for _, span, nodes in inputs):
            logits = logits[to_device(_last_rows(inputs), logits.device)]
        return self._to_target_vocab(logits)

    def _dummy_run(self, span: Span) -> torch.Tensor:
        return self._to_target_vocab(super()._dummy_run(span))

    def _to_target_vocab(self, logits: torch.Tensor) -> torch.Tensor:
        full = logits.new_full((len(logits), self._vocab_size), _UNSHARED)
        return full.index_copy_(1, self._target_ids, logits)


def _sharpened(sampling: Sampling) -> Sampling:
    return replace(
        sampling,
        temperature=sampling.temperature / _SHARPENING,
        min_p=sampling.min_p**_SHARPENING,  # This keeps the same tokens as before sharpening.
        top_p=sampling.top_p if sampling.top_p < _WIDE_TOP_P else 1.0,
    )


def _last_rows(inputs: Sequence[DraftInput]) -> list[int]:
    """Each node's row in the logits, for a pass in which some nodes took several draft tokens."""
    rows, end = [], 0
    for _, span, nodes in inputs:
        end += span.num_logits
        # The root's slot is the one before the first node's.
        rows += [end - span.end + span.committed_len + node.slot for node in nodes]
    return rows
