"""The multi-token prediction (MTP) model."""

import torch

from engine.errors import ConfigError
from engine.model.mtp import MtpNames
from engine.model.spec import DraftSpec, Runtime
from engine.native.loading import ModelLoader
from engine.nn.weights import Weights
from proposers.heads.autoregressive import AutoregressiveHead
from proposers.heads.checkpoints import open_head, open_target
from proposers.heads.vocabulary import DraftLMHead, embedding, output_rows


class MtpHead(AutoregressiveHead):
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
        return self._mix(torch.cat(list(map(self.decoder.norm, (embedded, states), self._norms)), dim=1))

    def layer_inputs(self, embedded: torch.Tensor, states: torch.Tensor) -> tuple[torch.Tensor, None]:
        return self.mixed(embedded, states), None

    def next_states(self, residual: torch.Tensor) -> torch.Tensor:
        return self.decoder.norm(residual, self.decoder.weights.norm)
