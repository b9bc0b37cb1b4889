"""The forward pass of any list of layers, in torch, on any device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from engine.cache.batch import Span, UniformRows, new_slots, wanted_rows
from engine.cache.block_table import blocks_for
from engine.cache.kv_cache import KVCache
from engine.device.memory import to_device, tokens_on_device
from engine.device.parallel import Shard
from engine.model.spec import FINAL, ModelSpec
from engine.nn.forward_pass import ForwardPass
from engine.nn.layers.attention import AttentionLayer
from engine.nn.norm import Norm, normed
from engine.nn.weights import Weights
from engine.sampling.sampler import Sampler
from engine.sampling.tree_walk import TreeWalk
from engine.tree_shape import TreeShape

# Takes [requests, rows] tokens, [requests] committed lengths and [requests, width] block tables.
UniformPass = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
# Takes the `x` and `first` of `Decoder.run`, the lengths and the tables. Returns logits and residual rows.
UniformRun = Callable[
    [torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]
]
# Takes the layers and the inputs of `Decoder.write_kv`, the lengths and the tables.
UniformWrite = Callable[[Sequence[AttentionLayer], Sequence[torch.Tensor], torch.Tensor, torch.Tensor], None]


@dataclass(frozen=True, slots=True)
class DecoderOutput:
    logits: torch.Tensor  # [rows that need logits, this rank's part of the vocabulary]
    # [rows, width] before the final norm. Without aux layers, only the rows that need logits are valid.
    residual: torch.Tensor
    aux_states: Sequence[torch.Tensor] = ()  # [rows, width]: the input of each aux layer


class Decoder:
    """Runs one rank's model over a batch of spans. The CPU and CUDA decoders are faster subclasses."""

    has_uniform_passes = False  # True if `uniform_pass` does no work on the host for each request.
    kernel_faults: tuple[str, ...] = ()  # a sentence for each kernel that failed its check on this device

    def __init__(self, spec: ModelSpec, weights: Weights, cache: KVCache, shard: Shard) -> None:
        self.spec, self.weights, self.cache, self.shard = spec, weights, cache, shard
        self.device, self._aux_layers = weights.embedding.device, cache.aux_layers
        self.sampler = Sampler(self.device)
        in_float32 = all(linear.computes_in_float32 for linear in (*weights.layer_linears(), weights.head))
        self.dtype = torch.float32 if in_float32 else weights.embedding.dtype
        # Models were trained with the scale rounded to the weights' dtype.
        self._embedding_scale = float(torch.tensor(spec.embedding_scale, dtype=weights.embedding.dtype))

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span], guessed: torch.Tensor | None = None) -> torch.Tensor:
        """Writes the spans' KV and aux hidden states to the cache. Returns float32 logits [rows, vocab]."""
        tokens = self._tokens(spans, guessed)
        result = self.run(self._embed(tokens, self._positions(spans)), spans, tokens=tokens)
        if self.cache.states:
            ends = [result.residual] * (self.spec.layer_count in self._aux_layers)
            ends += [self.weights.norm(result.residual)] if FINAL in self._aux_layers else []
            self.cache.states.write(to_device(new_slots(spans), self.device), [*result.aux_states, *ends])
        return self._whole_logits(result.logits.float())

    def uniform_pass(self, rows: UniformRows, requests: int, table_width: int) -> UniformPass:
        """Prepares `forward` for batches of this layout whose inputs are on the device.

        The logits may be only this rank's part of the vocabulary, and the next pass may overwrite them.
        """

        def forward(tokens: torch.Tensor, lengths: torch.Tensor, tables: torch.Tensor) -> torch.Tensor:
            return self.forward(list(map(rows.span, tokens.tolist(), tables.tolist(), lengths.tolist())))

        return forward

    def uniform_run(self, rows: UniformRows, requests: int, table_width: int) -> UniformRun:
        """Prepares `run` for such batches. Only the rows that need logits are returned."""
        wanted = to_device(rows.logit_rows(requests), self.device)

        def run(
            x: torch.Tensor, first: torch.Tensor | None, lengths: torch.Tensor, tables: torch.Tensor
        ) -> tuple[torch.Tensor, torch.Tensor]:
            result = self.run(x, _uniform_spans(rows, lengths, tables), first)
            return result.logits, result.residual[wanted]

        return run

    def uniform_write_kv(self, rows: UniformRows, requests: int, table_width: int) -> UniformWrite:
        """Prepares `write_kv` for such batches."""
        return lambda layers, inputs, lengths, tables: self.write_kv(
            layers, inputs, _uniform_spans(rows, lengths, tables)
        )

    def tree_walk(self, shape: TreeShape) -> TreeWalk:
        return TreeWalk(shape, self.device)

    def move_branches(self, moves: torch.Tensor) -> None:
        """Runs on the device: carries out the `moves` of `AcceptedBranches`."""
        self.cache.move_slots(*moves.flatten(1))

    def replayable(self, work: Callable[[], object]) -> Callable[[], object]:
        """Returns a function that does `work`, which must leave its results in tensors that it was given."""
        return work

    def forget_graphs(self) -> None:
        """Drops all that holds the addresses of the weights or the cache, before those move."""

    def restore_graphs(self) -> None:
        """Captures again what `forget_graphs` has dropped. All ranks must call this together."""

    def embed(self, spans: Sequence[Span], guessed: torch.Tensor | None = None) -> torch.Tensor:
        return self._embed(self._tokens(spans, guessed), self._positions(spans))

    def norm(self, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        """Normalises [rows, width] outside the layers, as a head does with its inputs."""
        return normed(x, norm)

    def embed_tokens(self, tokens: torch.Tensor) -> torch.Tensor:
        """As `embed`, for tokens on the device. The model must have no embedding of positions."""
        return self._embed(tokens, None)

    def run(
        self,
        x: torch.Tensor,
        spans: Sequence[Span],
        first: torch.Tensor | None = None,
        tokens: torch.Tensor | None = None,
    ) -> DecoderOutput:
        """Runs the layers, which may overwrite the embeddings `x`. `first` is layer 0's attention input."""
        aux_states, residual, delta = self._layers(self._pass(spans, x, tokens), first)
        residual = residual if delta is None else residual + delta
        return DecoderOutput(self._head(residual, spans), residual, aux_states)

    def write_kv(
        self, layers: Sequence[AttentionLayer], inputs: Sequence[torch.Tensor], spans: Sequence[Span]
    ) -> None:
        """Writes the keys and values that these layers have for these inputs, one for each layer."""
        batch = self._pass(spans, inputs[0], None)
        for layer, x in zip(layers, inputs, strict=True):
            batch.store_kv(layer, layer.qkv(x))

    def _pass(self, spans: Sequence[Span], x: torch.Tensor, tokens: torch.Tensor | None) -> ForwardPass:
        return ForwardPass(spans, self.cache, self.shard, x, tokens)

    def _layers(
        self, batch: ForwardPass, first: torch.Tensor | None = None
    ) -> tuple[list[torch.Tensor], torch.Tensor, torch.Tensor | None]:
        """Returns the residual stream at each aux layer and at the end, and a last term yet to be added."""
        x, delta, aux_states = batch.embedded, None, []
        for index, layer in enumerate(self.weights.layers):
            for sublayer in layer:
                x, normed = batch.add_and_norm(x, delta, sublayer.norm)
                aux_states += [x] * (sublayer is layer[0] and index in self._aux_layers)
                delta, first = sublayer(normed if first is None else first, batch), None
                if sublayer.scale != 1:
                    x, delta = (x + delta) * sublayer.scale, None
        return aux_states, x, delta

    def _tokens(self, spans: Sequence[Span], guessed: torch.Tensor | None) -> torch.Tensor:
        return tokens_on_device([token for span in spans for token in span.tokens], self.device, guessed)

    def _positions(self, spans: Sequence[Span]) -> torch.Tensor | None:
        """Each row's position, if the model has an embedding for it."""
        if self.weights.positions is None:
            return None
        return to_device([p for span in spans for p in span.positions()], self.device)

    def _embed(self, tokens: torch.Tensor, positions: torch.Tensor | None) -> torch.Tensor:
        x = self.weights.embedding[tokens].to(self.dtype)
        if self._embedding_scale != 1:
            x *= self._embedding_scale
        if (table := self.weights.positions) is not None:
            assert positions is not None
            x += table[positions.clamp_max(len(table) - 1)]  # Draft tokens may pass the last position.
        return x

    def _head(self, x: torch.Tensor, spans: Sequence[Span]) -> torch.Tensor:
        wanted = wanted_rows(spans)
        if not wanted:
            return x.new_empty(0, self.weights.head.outputs)
        rows = x if len(wanted) == len(x) else x[to_device(wanted, self.device)]
        return self.weights.head(self.weights.norm(rows))

    def _whole_logits(self, logits: torch.Tensor, gathers: bool = True) -> torch.Tensor:
        """Caps this rank's float32 logits in place, and if it `gathers` joins them to the other ranks'."""
        if cap := self.spec.logit_cap:
            logits = logits.div_(cap).tanh_().mul_(cap)
        return self.shard.gather_columns(logits, self.spec.vocab_size) if gathers else logits


def _uniform_spans(rows: UniformRows, lengths: torch.Tensor, tables: torch.Tensor) -> list[Span]:
    """Their tokens are all 0, for passes that start from embeddings."""
    used = tables[:, : blocks_for(int(lengths.max()) + len(rows.parents))]
    return list(map(rows.span, [[0] * len(rows)] * len(lengths), used.tolist(), lengths.tolist()))
