"""What EAGLE-3 and MTP have in common: a token and a hidden state give logits and the next hidden state."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from engine.cache.batch import Span, UniformRows, wanted_rows
from engine.device.memory import to_device
from engine.native.resident.draft_model import DraftForward, ResidentModel
from engine.nn.decoder import Decoder
from proposers.heads.vocabulary import DraftLMHead


class AutoregressiveHead(ABC):
    """A head that drafts one level of a tree in each pass of its decoder."""

    decoder: Decoder
    vocabulary: DraftLMHead

    @abstractmethod
    def combine_states(self, states: torch.Tensor) -> torch.Tensor:
        """Maps the target's [rows, aux_layers * width] to the head's own [rows, width]."""

    @abstractmethod
    def layer_inputs(
        self, embedded: torch.Tensor, states: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the `x` and `first` of `Decoder.run`."""

    @abstractmethod
    def next_states(self, residual: torch.Tensor) -> torch.Tensor:
        """Returns the hidden states that go with the children of these rows."""

    def forward(
        self, spans: Sequence[Span], embedded: torch.Tensor, states: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the logits and hidden states of the rows that need logits."""
        x, first = self.layer_inputs(embedded, states)
        result = self.decoder.run(x, spans, first)
        wanted = result.residual[to_device(wanted_rows(spans), self.decoder.device)]
        return self.vocabulary.to_target_vocab(result.logits), self.next_states(wanted)


class ResidentHead(ResidentModel):
    """Runs such a head's passes in a resident batch."""

    def __init__(self, head: AutoregressiveHead, aux_layers: Sequence[int], states_width: int) -> None:
        super().__init__(head.decoder)
        self._head, self.aux_layers, self.states_width = head, aux_layers, states_width

    def uniform_forward(self, rows: UniformRows, requests: int, table_width: int) -> DraftForward:
        head, run = self._head, self.decoder.uniform_run(rows, requests, table_width)

        def forward(
            tokens: torch.Tensor, states: torch.Tensor | None, lengths: torch.Tensor, tables: torch.Tensor
        ) -> tuple[torch.Tensor, torch.Tensor]:
            assert states is not None
            # Committed tokens come with the target's states, and nodes with the head's own.
            own = head.combine_states(states.flatten(0, 1)) if rows.committed else states.flatten(0, 1)
            x, first = head.layer_inputs(self.decoder.embed_tokens(tokens.flatten()), own)
            logits, residual = run(x, first, lengths, tables)
            return head.vocabulary.to_target_vocab(logits), head.next_states(residual).unflatten(
                0, (requests, -1)
            )

        return forward
