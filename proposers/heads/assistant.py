"""Gemma 4's assistant: a few layers that have only queries, and attend to two of the target's layers.

The head keeps its own copy of those layers' keys and values, which it works out from the layers' inputs
with the target's weights. It can therefore run on any device, beside any number of ranks.
Every guess has the position of the last token that the target has read, and none attends to another guess.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from engine.cache.batch import Span, UniformRows
from engine.model.kinds import Attention
from engine.model.spec import DraftSpec, Runtime
from engine.native.loading import ModelLoader
from engine.native.resident.draft_model import DraftForward, ResidentModel
from engine.nn.layers.attention import KeyValueWriter
from engine.nn.weights import Weights
from proposers.heads.checkpoints import open_head, open_target
from proposers.heads.vocabulary import DraftLMHead, embedding


class AssistantHead(ResidentModel):
    def __init__(self, spec: DraftSpec, runtime: Runtime) -> None:
        model, settings, self._width = spec.model, spec.settings, spec.target.width
        loader = ModelLoader(model, runtime)
        own, target = open_head(loader, model), open_target(loader, spec.target)
        target = replace(target, spec=replace(target.spec, norms=settings["target_norms"]))
        self.aux_layers, self.states_width = spec.aux_layers, len(spec.aux_layers) * self._width
        self._norms, self._writers = [], []
        for index, source in enumerate(spec.aux_layers[:-1], model.layer_count):
            sublayer, prefix = model.layers[index][0], f"model.layers.{source}"
            assert isinstance(sublayer.kind, Attention)
            self._norms.append(target.norm(f"{prefix}.{sublayer.norm}"))
            self._writers.append(KeyValueWriter(sublayer.kind, target, f"{prefix}.{sublayer.name}", index))
        self._before = own.linear("pre_projection", model.width, 2 * self._width)
        self._after = own.linear("post_projection", self._width, model.width)
        self._clusters, self._kept = None, settings["kept_clusters"]
        if clusters := settings["clusters"]:  # The decoder's head then scores clusters of tokens.
            self._rows = own.checkpoint.read("model.embed_tokens.weight", (None, model.width)).to(own.device)
            order = own.checkpoint.read(
                "masked_embedding.token_ordering", (len(self._rows),), dtype=torch.long
            )
            self._clusters = order.clamp(0, len(order) - 1).view(clusters, -1).to(own.device)
            head = own.linear("masked_embedding.centroids", clusters, model.width)
        else:
            self._vocabulary = DraftLMHead(own.head_rows(), None, own)
            head = self._vocabulary.head
        layers = [own.layer(f"model.layers.{index}", index) for index in range(model.layer_count)]
        table = embedding(target, target, "model.embed_tokens.weight")
        super().__init__(loader.decoder(Weights(table, layers, own.norm("model.norm"), head)))

    def write_kv(self, spans: Sequence[Span], states: torch.Tensor) -> torch.Tensor:
        """Takes the target's states at these spans' rows. Returns the final layer's, for the guesses."""
        self.decoder.write_kv(self._writers, self._kv_inputs(states), spans)
        return states[:, -self._width :]

    def forward(
        self, spans: Sequence[Span], guessed: torch.Tensor | None, states: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each span is one row, in the last committed slot. Returns the logits and the next states."""
        result = self.decoder.run(self._input(self.decoder.embed(spans, guessed), states), spans)
        return self._outputs(result.logits, result.residual)

    def uniform_forward(self, rows: UniformRows, requests: int, table_width: int) -> DraftForward:
        decoder, count = self.decoder, rows.num_logits
        write = decoder.uniform_write_kv(rows, requests, table_width) if rows.committed else None
        run = decoder.uniform_run(UniformRows(1, num_logits=1), requests * count, table_width)

        def forward(
            tokens: torch.Tensor, states: torch.Tensor | None, lengths: torch.Tensor, tables: torch.Tensor
        ) -> tuple[torch.Tensor, torch.Tensor]:
            assert states is not None
            if write:
                write(self._writers, self._kv_inputs(states.flatten(0, 1)), lengths, tables)
                tokens, states = tokens[:, -1:], states[:, -1:, -self._width :]
            x = self._input(decoder.embed_tokens(tokens.flatten()), states.flatten(0, 1))
            own = (each.repeat_interleave(count, 0) if count > 1 else each for each in (lengths, tables))
            logits, states = self._outputs(*run(x, None, *own))
            return logits, states.unflatten(0, (requests, count))

        return forward

    def _kv_inputs(self, states: torch.Tensor) -> list[torch.Tensor]:
        return list(map(self.decoder.norm, states.split(self._width, 1), self._norms))

    def _input(self, embedded: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        return self._before(torch.cat([embedded, states], 1))

    def _outputs(self, scores: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.decoder.norm(residual, self.decoder.weights.norm)
        if self._clusters is None:
            return self._vocabulary.to_target_vocab(scores), self._after(hidden)
        tokens = self._clusters[scores.topk(self._kept).indices].flatten(1)
        own = (self._rows[tokens] * hidden[:, None].float()).sum(2)
        logits = own.new_full((len(own), len(self._rows)), -torch.inf).scatter_(1, tokens, own)
        return logits[:, : self.decoder.spec.vocab_size].contiguous(), self._after(hidden)
