"""A drafter whose model has another tokenizer than the target.

Trees, penalties, masks and noise stay in the target's ids and positions. Only what the model reads is in
its own, and its logits are put in the target's places.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from engine.grammar import Grammars
from engine.messages import Ask, Sampling
from engine.model.batch import Span
from engine.model.blocks import BlockPool
from engine.model.checkpoint import download_weights
from engine.model.loading import Loader
from engine.model.memory import to_device
from engine.model.spec import ModelSpec, Runtime
from proposers.drafting.draft import Draft
from proposers.drafting.drafter import Drafter, Reading
from proposers.drafting.growth import Node
from proposers.translation.vocabulary import Pairing, Translator

# The logit of a token that the draft lacks. It is finite, so that one wins where a grammar allows no other.
_UNSHARED = -1e4
# A model of another family is less sure than the target, so the noise would sway it more than the target.
_SHARPENING = 1.4
_WIDE_TOP_P = 0.9  # from here on, what the draft would cut off is often a good second guess


class TranslatedDraft(Draft):
    def __init__(self, ask: Ask, grammars: Grammars | None, pool: BlockPool, translator: Translator) -> None:
        super().__init__(ask, grammars, pool, head=False)
        self._spell, self.sampling = translator.spell, _for_guessing(ask.sampling)
        self.tokens = translator.prompt(self.text[: ask.prompt_length])
        self.tokens += self._own(self.text[ask.prompt_length :])

    def _own(self, tokens: Sequence[int]) -> Sequence[int]:
        """A stand-in stays as it is: the device looks it up."""
        return [own for token in tokens for own in (self._spell(token) if token >= 0 else (token,))]


class TranslatingDrafter(Drafter):
    def __init__(self, spec: ModelSpec, pairing: Pairing, runtime: Runtime) -> None:
        self._translator, self._shared = Translator(pairing), pairing.shared
        loader = Loader(spec, runtime)
        download_weights(spec.name)
        theirs, ours = torch.tensor(sorted(pairing.shared.items())).T
        # Only the rows of the head that can be guessed. In a small model the head is much of a pass.
        weights = loader.open(spec).load(ours)
        self._places = theirs.to(loader.device)  # of the head's rows, among the target's tokens
        own_ids = torch.zeros(len(pairing.pieces), dtype=torch.long).index_copy_(0, theirs, ours)
        self._own_ids = own_ids.to(loader.device)
        self._stand_ins: list[Node] = []
        super().__init__(loader.decoder(weights), runtime, len(pairing.pieces))

    def _start(self, ask: Ask) -> Draft:
        return TranslatedDraft(ask, self.grammars, self._pool, self._translator)

    def _read(self, readings: Sequence[Reading], foreseeing: bool = False) -> list[int]:
        self._stand_ins = []
        rows = super()._read(readings, foreseeing)
        # Where truncation leaves few tokens, a lesser guess can be any token. The device could not spell it.
        for node in self._stand_ins:
            if node.token not in self._shared and node.parent:
                del node.parent.children[node.rank]
        return rows

    def _forward(self, readings: Sequence[Reading], guessed: torch.Tensor | None) -> torch.Tensor:
        if guessed is not None:
            self._stand_ins += [node for _, _, nodes in readings for node in nodes]
            guessed = self._own_ids[guessed]
        logits = super()._forward(readings, guessed)
        if any(span.wanted > len(nodes) for _, span, nodes in readings):
            logits = logits[to_device(_last_rows(readings), logits.device)]
        return self._widen(logits)

    def _rehearse(self, span: Span) -> torch.Tensor:
        return self._widen(super()._rehearse(span))

    def _widen(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.new_full((len(logits), self._vocab_size), _UNSHARED).index_copy_(
            1, self._places, logits
        )


def _for_guessing(sampling: Sampling) -> Sampling:
    return replace(
        sampling,
        temperature=sampling.temperature / _SHARPENING,
        min_p=sampling.min_p**_SHARPENING,  # which keeps the same tokens
        top_p=sampling.top_p if sampling.top_p < _WIDE_TOP_P else 1.0,
    )


def _last_rows(readings: Sequence[Reading]) -> list[int]:
    """Each node's row of the logits, where some nodes took several rows to read."""
    rows, end = [], 0
    for _, span, nodes in readings:
        end += span.wanted
        # The root's slot is the one before the first node's.
        rows += [end - span.end + span.trunk + node.slot for node in nodes]
    return rows
