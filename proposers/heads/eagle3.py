"""The EAGLE-3 model."""

import torch

from engine.model.spec import DraftSpec, Runtime
from engine.native.loading import ModelLoader
from engine.nn.weights import Weights
from proposers.heads.autoregressive import AutoregressiveHead
from proposers.heads.checkpoints import open_head, open_target
from proposers.heads.vocabulary import DraftLMHead, embedding


class Eagle3Head(AutoregressiveHead):
    """A small decoder whose first attention takes a token's embedding joined with a hidden state."""

    def __init__(self, spec: DraftSpec, runtime: Runtime) -> None:
        loader, settings, count = ModelLoader(spec.model, runtime), spec.settings, len(spec.aux_layers)
        own, target = open_head(loader, spec.model, ("pytorch_model.bin",)), open_target(loader, spec.target)
        self._settings, width, read = settings, spec.model.width, spec.target.width
        self._fc = own.linear("fc", width, count * read)
        self._joint_norm = own.norm("input_norm", count * read) if settings["norm_before_fc"] else None
        self._aux_norms = [own.norm(f"fc_norm.{i}", read) for i in range(count if settings["fc_norm"] else 0)]
        first = "midlayer" if "midlayer.hidden_norm.weight" in own.checkpoint else "layers.0"
        self._state_norm = own.norm(f"{first}.hidden_norm")
        self.vocabulary = DraftLMHead.load(own, target, settings["reduced"], settings["logit_scale"])
        later = (own.layer(f"layers.{index}", index) for index in range(1, spec.model.layer_count))
        weights = Weights(
            embedding(own, target, "embed_tokens.weight"),
            [own.layer(first, inputs=2 * width), *later],
            own.norm("norm"),
            self.vocabulary.head,
        )
        self.decoder = loader.decoder(weights)

    def combine_states(self, states: torch.Tensor) -> torch.Tensor:
        states = self.decoder.norm(states, self._joint_norm)
        if self._aux_norms:
            parts = states.chunk(len(self._aux_norms), dim=1)
            states = torch.cat(list(map(self.decoder.norm, parts, self._aux_norms)), dim=1)
        return self._fc(states)

    def layer_inputs(self, embedded: torch.Tensor, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scaled = self.decoder.norm(states, self._state_norm)
        both = torch.cat([self.decoder.norm(embedded, self.decoder.weights.layers[0][0].norm), scaled], dim=1)
        return scaled if self._settings["norm_before_residual"] else states, both

    def next_states(self, residual: torch.Tensor) -> torch.Tensor:
        return self.decoder.norm(
            residual, self.decoder.weights.norm if self._settings["norm_output"] else None
        )
