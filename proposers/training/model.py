"""The trainable model, which both `outrider train` and online learning use."""

from collections.abc import Sequence

import torch

from engine.cache.batch import Span
from engine.device.memory import to_device
from engine.loader.checkpoint import download_weights
from engine.model.spec import DraftSpec, Runtime
from proposers.heads.mtp import MtpHead
from proposers.heads.vocabulary import soft_cap
from proposers.training.trainable_loader import GiveWay, TrainableLoader


class TrainableModel:
    """A draft model or an MTP head whose weights get gradients.

    It runs the same layers that serve the drafter, so training has no model definition of its own.
    """

    def __init__(
        self, spec: DraftSpec, runtime: Runtime, give_way: GiveWay = lambda: None, state_dropout: float = 0.0
    ) -> None:
        """`state_dropout` applies to the target's hidden states, after the head has normalised them."""
        dropout = {spec.settings["names"].state_norm: state_dropout} if state_dropout else {}
        loader = TrainableLoader(spec.model, runtime, give_way, dropout)
        self.head = MtpHead(spec, runtime, loader) if spec.aux_layers else None
        if self.head:
            self._decoder = self.head.decoder
        else:
            download_weights(spec.model.name)
            self._decoder = loader.decoder(loader.open(spec.model).load())
        self.device, self.checkpoint = loader.device, loader.own
        self.parameters, self.offsets = loader.format.parameters, loader.format.offsets

    def forward(self, spans: Sequence[Span], target_states: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the hidden states after the final norm: [tokens, width].

        A head also takes, for each token, the target's hidden state that predicted that token.
        """
        decoder = self._decoder
        x = decoder.embed(spans)
        if self.head:
            assert target_states is not None
            x = self.head.mixed(x, target_states)
        tokens = to_device([token for span in spans for token in span.tokens], self.device)
        return decoder.weights.norm(decoder.run(x, spans, tokens=tokens).residual)

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """Returns [rows, vocab]. A token outside a head's reduced vocabulary gets -inf."""
        if self.head:
            return self.head.vocabulary.to_target_vocab(self._decoder.weights.head(states))
        return self.reduced_logits(states)

    def reduced_logits(self, states: torch.Tensor) -> torch.Tensor:
        """Returns logits only for the tokens that the model's LM head has rows for."""
        return soft_cap(self._decoder.weights.head(states).float(), self._decoder.spec.logit_cap)
