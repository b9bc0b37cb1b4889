"""What a resident batch needs of the model that drafts for it."""

from collections.abc import Callable, Sequence

import torch

from engine.cache.batch import UniformRows
from engine.nn.decoder import Decoder

# Takes [requests, rows] tokens, a head's [requests, rows, width] hidden states, lengths and block tables.
# Returns the logits, and a head's own hidden states at the rows that have logits.
DraftForward = Callable[
    [torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor | None]
]


class ResidentModel:
    """A draft model, which reads only tokens. A head's subclass also reads the target's hidden states."""

    aux_layers: Sequence[int] = ()
    states_width = 0  # of the target's states at one token, over all of `aux_layers`
    block_size = 0  # the rows of its one pass after the text, if it drafts all levels at once

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder

    def uniform_forward(self, rows: UniformRows, requests: int, table_width: int) -> DraftForward:
        forward = self.decoder.uniform_pass(rows, requests, table_width)
        return lambda tokens, _, lengths, tables: (forward(tokens, lengths, tables), None)
