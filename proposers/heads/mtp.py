"""The multi-token prediction (MTP) model."""

from collections.abc import Sequence

import torch

from engine.cache.batch import Span, wanted_rows
from engine.device.memory import to_device
from engine.errors import ConfigError
from engine.model.mtp import MtpNames
from engine.model.spec import DraftSpec, Runtime
from engine.native.loading import ModelLoader
from engine.nn.weights import Weights
from proposers.heads.checkpoints import open_head, open_target
from proposers.heads.vocabulary import DraftLMHead, embedding, output_rows


class MtpHead:
    """One decoder layer that runs again on its own hidden state for each further draft token."""

    def __init__(self, spec: DraftSpec, runtime: Runtime, loader: ModelLoader | None = None) -> None:
        loader, width = loader or ModelLoader(spec.model, runtime), spec.model.width
        own, target = open_head(loader, spec.model), open_target(loader, spec.target)
        names: MtpNames = spec.settings["names"]
        if f"{names.embedding_norm}.weight" not in own.checkpoint:
            raise ConfigError(
                f"The weights of {spec.model.name!r} lack {names.embedding_norm}.weight. Fine-tuned and "
                "quantised copies often leave out the MTP layer: name the original as the proposer's `model`."
            )
        self._norms = own.norm(names.embedding_norm), own.norm(names.state_norm)
        self._mix = own.linear(names.mix, width, 2 * width)
        rows, tokens = output_rows(own, target, f"{names.head}.weight"), None
        if (reduced := f"{names.layer}.vocabulary") in own.checkpoint:
            tokens = own.checkpoint.read(reduced, (None,), dtype=torch.long)
            rows = rows[tokens.clamp(0, len(rows) - 1)]
        self.vocabulary = DraftLMHead(rows, tokens, own)
        weights = Weights(
            embedding(own, target, f"{names.embedding}.weight"),
            [own.layer(names.layer)],
            own.norm(names.norm),
            self.vocabulary.head,
        )
        self.decoder = loader.decoder(weights)

    def combine_states(self, states: torch.Tensor) -> torch.Tensor:
        return states

    def mixed(self, embedded: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """The layer's input: a projection of the normalised embeddings and hidden states, [rows, width]."""
        return self._mix(torch.cat([self._norms[0](embedded), self._norms[1](states)], dim=1))

    def forward(
        self, spans: Sequence[Span], embedded: torch.Tensor, states: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        decoder = self.decoder
        result = decoder.run(self.mixed(embedded, states), spans)
        wanted = result.residual[to_device(wanted_rows(spans), decoder.device)]
        return self.vocabulary.to_target_vocab(result.logits), decoder.weights.norm(wanted)
