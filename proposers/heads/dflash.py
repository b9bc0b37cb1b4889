"""The model of DFlash, DFlash 2 and DSpark.

Every layer computes the context's keys and values from the target's hidden states.
"""

import pickle
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from engine.cache.batch import Span, UniformRows
from engine.device.memory import to_device
from engine.errors import ConfigError
from engine.loader import hub
from engine.model.spec import DraftSpec, ModelSpec, Runtime
from engine.native.loading import ModelLoader
from engine.native.resident.draft_model import DraftForward, ResidentModel
from engine.nn.layers.attention import AttentionLayer
from engine.nn.weights import Weights
from proposers.heads.block_logits import Features, load_block_logits
from proposers.heads.checkpoints import open_head, open_target
from proposers.heads.vocabulary import DraftLMHead, embedding

_MASK_FILE = "mask_embedding.pt"


class DFlashHead(ResidentModel):
    """Drafts a whole block in one pass, from the last token followed by mask tokens."""

    def __init__(self, spec: DraftSpec, runtime: Runtime) -> None:
        loader, settings = ModelLoader(spec.model, runtime), spec.settings
        own, target = open_head(loader, spec.model), open_target(loader, spec.target)
        self.aux_layers, self.states_width = spec.aux_layers, len(spec.aux_layers) * spec.target.width
        self.block_size, self._mask = settings["block_size"], settings["mask"]
        self.depth: int = self.block_size - (not settings["from_anchor"])
        self._fc, self._norm = own.linear("fc", spec.model.width, self.states_width), own.norm("hidden_norm")
        vocabulary = DraftLMHead.load(own, target, settings["reduced"], settings["logit_scale"])
        self.logits = load_block_logits(vocabulary, own, settings)
        table = embedding(own, target, "embed_tokens.weight", self._mask + 1)
        if (learned := _mask_embedding(spec.model)) is not None:
            table[self._mask] = learned
        layers = [own.layer(f"layers.{index}", index) for index in range(spec.model.layer_count)]
        self._attentions = [first.inner for first, *_ in layers if isinstance(first.inner, AttentionLayer)]
        super().__init__(loader.decoder(Weights(table, layers, own.norm("norm"), vocabulary.head)))
        self._block = UniformRows(self.block_size, num_logits=self.depth, causal=settings["causal"])
        self._features: Features = ()  # of the resident draft that is being queued

    def write_kv(self, spans: Sequence[Span], states: torch.Tensor) -> None:
        self.decoder.write_kv(self._attentions, self._contexts(states), spans)

    def forward(self, requests: Sequence[tuple[int, Sequence[int], int]]) -> Features:
        """Takes each request's last token, KV blocks and context length. Each gets `depth` rows."""
        masks, size = [self._mask] * (self.block_size - 1), self.block_size
        spans = [self._block.span([last, *masks], blocks, start + size) for last, blocks, start in requests]
        result = self.decoder.run(self.decoder.embed(spans), spans)
        residual = result.residual.unflatten(0, (-1, size))[:, -self.depth :].flatten(0, 1)
        return self._features_of(result.logits, residual)

    def uniform_forward(self, rows: UniformRows, requests: int, table_width: int) -> DraftForward:
        """The first level runs the block, and every later level only reads its results."""
        decoder, depths = self.decoder, [1 + position for position in rows.positions()[-rows.num_logits :]]
        places = to_device(
            [r * self.depth + depth for r in range(requests) for depth in depths], decoder.device
        )
        start = self._uniform_block(rows, requests, table_width) if rows.committed else None

        def forward(
            tokens: torch.Tensor, states: torch.Tensor | None, lengths: torch.Tensor, tables: torch.Tensor
        ) -> tuple[torch.Tensor, None]:
            if start:
                assert states is not None
                self._features = start(tokens := tokens[:, -1:], states, lengths, tables)
            own = tuple([each.index_select(0, places) for each in self._features])
            return self.logits(own, tokens.flatten()), None

        return forward

    def _uniform_block(self, window: UniformRows, requests: int, table_width: int) -> Callable[..., Features]:
        decoder = self.decoder
        write = decoder.uniform_write_kv(window, requests, table_width)
        run = decoder.uniform_run(self._block, requests, table_width)

        def start(
            last: torch.Tensor, states: torch.Tensor, lengths: torch.Tensor, tables: torch.Tensor
        ) -> Features:
            write(self._attentions, self._contexts(states.flatten(0, 1)), lengths, tables)
            tokens = F.pad(last, (0, self.block_size - 1), value=self._mask).flatten()
            return self._features_of(
                *run(decoder.embed_tokens(tokens), None, lengths + self.block_size, tables)
            )

        return start

    def _contexts(self, states: torch.Tensor) -> list[torch.Tensor]:
        return [self.decoder.norm(self._fc(states), self._norm)] * len(self._attentions)

    def _features_of(self, logits: torch.Tensor, residual: torch.Tensor) -> Features:
        return self.logits.features(logits, self.decoder.norm(residual, self.decoder.weights.norm))


def _mask_embedding(spec: ModelSpec) -> torch.Tensor | None:
    """Some heads have learned the mask's embedding, and keep it in a file of its own."""
    if not (path := hub.locate(spec.name, [_MASK_FILE]) / _MASK_FILE).exists():
        return None
    try:
        stored = torch.load(path, "cpu", weights_only=True)
        vector: torch.Tensor = stored["embedding"] if isinstance(stored, dict) else stored
        return vector.reshape(spec.width)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, AttributeError):
        raise ConfigError(
            f"The {_MASK_FILE} of {spec.name!r} holds no embedding of width {spec.width}."
        ) from None
