"""An MTP layer. It is run again on its own output for each further token."""

from collections.abc import Sequence

import torch

from engine.model.batch import Span, wanted_rows
from engine.model.loading import Loader
from engine.model.memory import to_device
from engine.model.spec import DraftSpec, Runtime
from engine.model.weights import Weights
from proposers.heads.vocabulary import Vocabulary, embedding


class MtpHead:
    def __init__(self, spec: DraftSpec, runtime: Runtime) -> None:
        loader, prefix, width = Loader(spec.model, runtime), spec.settings["prefix"], spec.model.width
        own, target = loader.open(spec.model), loader.open(spec.target)
        self._norms = own.norm(f"{prefix}.enorm"), own.norm(f"{prefix}.hnorm")
        self._mix = own.linear(f"{prefix}.eh_proj", width, 2 * width)
        head, reduced = f"{prefix}.shared_head.head.weight", f"{prefix}.vocabulary"
        rows, tokens = own.head_rows(head) if head in own.checkpoint else target.head_rows(), None
        if reduced in own.checkpoint:
            tokens = own.checkpoint.read(reduced, (None,), dtype=torch.long)
            rows = rows[tokens.clamp(0, len(rows) - 1)]
        self._vocabulary = Vocabulary(rows, tokens, own)
        weights = Weights(
            embedding(own, target, f"{prefix}.embed_tokens.weight"),
            [own.layer(prefix)],
            own.norm(f"{prefix}.shared_head.norm"),
            self._vocabulary.head,
        )
        self.decoder = loader.decoder(weights)

    def absorb(self, states: torch.Tensor) -> torch.Tensor:
        return states

    def forward(
        self, spans: Sequence[Span], embedded: torch.Tensor, states: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        decoder = self.decoder
        both = torch.cat([self._norms[0](embedded), self._norms[1](states)], dim=1)
        result = decoder.run(self._mix(both), spans)
        wanted = result.stream[to_device(wanted_rows(spans), decoder.device)]
        return self._vocabulary.widen(result.logits), decoder.weights.norm(wanted)
