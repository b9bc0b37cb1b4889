"""A DFlash head. Every layer takes the keys and values of the context from the target's states."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from engine.model.batch import Span
from engine.model.loading import Loader
from engine.model.spec import DraftSpec, Runtime
from engine.model.weights import Weights
from proposers.heads.vocabulary import Vocabulary, embedding


class DFlashHead:
    def __init__(self, spec: DraftSpec, runtime: Runtime) -> None:
        loader, width = Loader(spec.model, runtime), spec.model.width
        own, target = loader.open(spec.model), loader.open(spec.target)
        self.block_size: int = spec.settings["block_size"]
        self._mask: int = spec.settings["mask"]
        self._fuse, self._norm = own.linear("fc", width, len(spec.taps) * width), own.norm("hidden_norm")
        self._vocabulary = Vocabulary.load(own, target, None)
        # The mask's embedding may be among the padding, past the tokenizer's last token.
        rows = max(spec.model.vocab_size, self._mask + 1)
        padded = (replace(each, spec=replace(each.spec, vocab_size=rows)) for each in (own, target))
        weights = Weights(
            embedding(next(padded), next(padded), "embed_tokens.weight"),
            [own.layer(f"layers.{index}", index) for index in range(spec.model.layer_count)],
            own.norm("norm"),
            self._vocabulary.head,
        )
        self.decoder = loader.decoder(weights)

    def remember(self, spans: Sequence[Span], states: torch.Tensor) -> None:
        self.decoder.remember(self._norm(self._fuse(states)), spans)

    def forward(self, texts: Sequence[tuple[int, Sequence[int], int]]) -> torch.Tensor:
        guessed = self.block_size - 1
        spans = [
            Span([last, *[self._mask] * guessed], blocks, start, start + self.block_size, (), guessed, False)
            for last, blocks, start in texts
        ]
        embedded = self.decoder.embed(spans)
        return self._vocabulary.widen(self.decoder.run(embedded, spans).logits).reshape(
            len(texts), guessed, -1
        )
