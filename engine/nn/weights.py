"""Loads and holds one rank's shard of a decoder's weights."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from engine.errors import ConfigError
from engine.host.pauses import pause_point
from engine.loader.checkpoint import read_matrix
from engine.nn.layers.base import Location
from engine.nn.layers.residual import ResidualBlock
from engine.nn.linear import EmbeddingTable, LinearLayer
from engine.nn.norm import Norm
from engine.nn.weight_reader import WeightReader
from engine.nn.weight_slice import ALL
from engine.quant.matrix import Matrix, dequantize

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

Layer = list[ResidualBlock]


@dataclass(frozen=True, slots=True)
class Weights:
    embedding: EmbeddingTable
    layers: list[Layer]
    norm: Norm
    head: LinearLayer
    positions: torch.Tensor | None = None
    standalone: bool = False  # True if passes start from token ids, and False for a head's layers.
    is_tied: bool = False  # True if the embedding is the head's own memory.

    @property
    def sublayers(self) -> list[ResidualBlock]:
        return [sublayer for layer in self.layers for sublayer in layer]

    def layer_linears(self) -> Iterator[LinearLayer]:
        for sublayer in self.sublayers:
            yield from sublayer.inner.linears()

    @property
    def layer_bytes(self) -> int:
        return sum(linear.nbytes for linear in self.layer_linears())


class WeightLoader(WeightReader):
    """Loads a whole model, or the single layers and matrices that a draft head needs."""

    def load(self, head_tokens: torch.Tensor | None = None) -> Weights:
        """With `head_tokens`, the LM head has rows for those token ids only."""
        # The largest matrices are loaded first, while there is still memory for their temporary copies.
        table, head, is_tied = self._ends(
            head_tokens, self._tied and self.shard.size == 1 and head_tokens is None
        )
        layers = [self.layer(f"model.layers.{index}", index) for index in range(len(self.spec.layers))]
        return Weights(table, layers, self.norm("model.norm"), head, self.positions(), True, is_tied)

    def ends(self, like: Weights) -> tuple[EmbeddingTable, LinearLayer]:
        """The embedding and the head, which share their memory only if those of `like` do."""
        if like.is_tied and not self._tied:  # A trainer may store or send a tied head as a tensor of its own.
            embedding, head = (self.checkpoint.read(key, (None, None)) for key in (_EMBEDDING, _HEAD))
            if not torch.equal(embedding, head):
                raise ConfigError(f"In {self.spec.name!r}, the head is not tied to the embedding.")
        return self._ends(None, like.is_tied)[:2]

    def _ends(
        self, head_tokens: torch.Tensor | None, may_tie: bool
    ) -> tuple[EmbeddingTable, LinearLayer, bool]:
        head = self.format.convert(self.head_rows()[ALL if head_tokens is None else head_tokens], None)
        if may_tie and (table := head.table()) is not None:
            return table, head, True
        return self.format.table(self._by_token(_EMBEDDING, slice(0, self.spec.vocab_size))), head, False

    def positions(self) -> torch.Tensor | None:
        if not self.spec.learned_positions:
            return None
        return self.checkpoint.read("model.embed_positions.weight", (None, self.spec.width)).to(self.device)

    def embedding(self, key: str = _EMBEDDING) -> torch.Tensor:
        rows = self._by_token(key, slice(0, self.spec.vocab_size))
        return dequantize(rows, self.format.dtype).to(self.device, copy=True)

    def head_rows(self, key: str = _HEAD) -> Matrix:
        tied = key == _HEAD and self._tied
        return self._by_token(_EMBEDDING if tied else key, self.shard.part(self.spec.vocab_size))

    @property
    def _tied(self) -> bool:
        return self.spec.tied_head and _HEAD not in self.checkpoint

    def layer(self, prefix: str, index: int = 0, inputs: int | None = None) -> Layer:
        """Loads the spec's layer `index`. `inputs` is its input width, if that is not the model's width."""
        pause_point()
        (first, *rest), width = self.spec.layers[index], self.spec.width
        return [
            ResidualBlock(first, self, Location(prefix, first.name, index, inputs or width)),
            *(ResidualBlock(each, self, Location(prefix, each.name, index, width)) for each in rest),
        ]

    def _by_token(self, key: str, rows: slice) -> Matrix:
        part = read_matrix(self.checkpoint, key, (None, self.spec.width), rows)
        if len(part) < rows.stop - rows.start:
            raise ConfigError(
                f"In {self.spec.name!r}, {key} is too short for the vocabulary of {self.spec.vocab_size}."
            )
        return part
