"""The decoder on a GPU: Triton kernels, replayed as one CUDA graph per batch size."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from engine.cache.batch import Span, UniformRows, wanted_rows
from engine.cache.kv_cache import KVCache
from engine.cuda.attention import layout_of
from engine.cuda.batch_layout import BUCKETS, TILE_FIELDS, AttentionMetadata, BatchLayout, bucket
from engine.cuda.choices import Kernel
from engine.cuda.forward_pass import TritonPass
from engine.cuda.graphs import GraphPool, is_recording
from engine.cuda.matmul.linear import TritonLinear
from engine.cuda.pointwise import add_and_norm
from engine.cuda.rounds.branch_moves import move_branches
from engine.cuda.rounds.tree_walk import TritonTreeWalk
from engine.cuda.rounds.uniform_inputs import TritonUniformInputs, UniformInputs
from engine.device.memory import to_device
from engine.device.parallel import Shard
from engine.host.pauses import pause_point
from engine.model.spec import FINAL, ModelSpec, Runtime
from engine.nn.decoder import Decoder, DecoderOutput, UniformPass, UniformRun, UniformWrite
from engine.nn.layers.attention import AttentionLayer
from engine.nn.norm import Norm
from engine.nn.weights import Weights
from engine.sampling.tree_walk import TreeWalk
from engine.tree_shape import TreeShape

# The most entries in a graph's block tables and paths, over all requests. A resident batch has a table for
# the whole context of each.
_GRAPH_TABLES = 1 << 22
# A bucket of more than twice this many rows has a second graph with this many rows of logits, for prompts.
_FEW_LOGITS = 64


def cuda_decoder(
    spec: ModelSpec, weights: Weights, cache: KVCache, shard: Shard, runtime: Runtime
) -> Decoder:
    eager = TritonDecoder(spec, weights, cache, shard)
    # The torch definitions of these have shapes that depend on the batch.
    needed = Kernel.ATTENTION, Kernel.LINEAR_ATTENTION, Kernel.EXPERTS, Kernel.LORA
    if not all(map(eager.choices.allows, needed)):
        return eager
    decoder = GraphDecoder(spec, weights, cache, shard, runtime.max_num_batched_tokens)
    if runtime.cuda_graphs:
        decoder.capture()
    return decoder


class TritonDecoder(Decoder):
    """Runs a pass eagerly with the Triton kernels, without padding or CUDA graphs."""

    def __init__(self, spec: ModelSpec, weights: Weights, cache: KVCache, shard: Shard) -> None:
        super().__init__(spec, weights, cache, shard)
        assert isinstance(weights.head, TritonLinear)
        self._lm_head, self.choices = weights.head, weights.head.choices
        self.kernel_faults = tuple(self.choices.faults.values())
        self._layout = layout_of(spec, shard.size, self.dtype, 1)

    def layout(self, rows: int, requests: int | None = None) -> BatchLayout:
        """This model's layout for a pass of `rows` rows, which belong to at most `requests` requests."""
        return replace(self._layout, rows=rows, requests=requests)

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span], guessed: torch.Tensor | None = None) -> torch.Tensor:
        tokens = self._tokens(spans, guessed)
        return self._from_tokens(spans, *self._upload(spans, len(tokens)), tokens, self._logit_rows(spans))

    def run(
        self,
        x: torch.Tensor,
        spans: Sequence[Span],
        first: torch.Tensor | None = None,
        tokens: torch.Tensor | None = None,
    ) -> DecoderOutput:
        *aux_states, residual, normed = self._states(self._pass(spans, x, tokens), first)
        return DecoderOutput(self._logits(normed, self._logit_rows(spans)), residual, aux_states)

    def norm(self, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        in_kernel = len(x) and self.choices.allows(Kernel.NORM)
        return add_and_norm(x, None, norm)[1] if norm and in_kernel else super().norm(x, norm)

    def _upload(self, spans: Sequence[Span], rows: int) -> tuple[BatchLayout, AttentionMetadata]:
        layout = self.layout(rows, len(spans))
        return layout, layout.view(to_device(layout.pack(spans), self.device, torch.int32))

    def _logit_rows(self, spans: Sequence[Span]) -> torch.Tensor:
        return to_device(wanted_rows(spans), self.device, torch.int32)

    def _pass(self, spans: Sequence[Span], x: torch.Tensor, tokens: torch.Tensor | None) -> TritonPass:
        return self._pass_with(spans, *self._upload(spans, len(x)), x, tokens)

    def _pass_with(
        self,
        spans: Sequence[Span],
        layout: BatchLayout,
        metadata: AttentionMetadata,
        x: torch.Tensor,
        tokens: torch.Tensor | None,
    ) -> TritonPass:
        epsilon = self.spec.norms.epsilon
        return TritonPass(spans, self.cache, self.shard, x, tokens, epsilon, layout, metadata, self.choices)

    def _from_tokens(
        self,
        spans: Sequence[Span],
        layout: BatchLayout,
        metadata: AttentionMetadata,
        tokens: torch.Tensor,
        logit_rows: torch.Tensor,
    ) -> torch.Tensor:
        batch = self._pass_with(spans, layout, metadata, self._embed(tokens, metadata.positions), tokens)
        *states, residual, normed = self._states(batch)
        if self.cache.states:
            states += [residual] * (self.spec.layer_count in self._aux_layers)
            batch.store_states(states + [normed] * (FINAL in self._aux_layers))
        return self._whole_logits(self._logits(normed, logit_rows))

    def _states(self, batch: TritonPass, first: torch.Tensor | None = None) -> list[torch.Tensor]:
        """Returns the residual stream at each aux layer and at the end, and then the final norm's output."""
        aux_states, residual, delta = self._layers(batch, first)
        return [*aux_states, *batch.add_and_norm(residual, delta, self.weights.norm)]

    def _logits(self, normed: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return self._lm_head.multiply(normed.index_select(0, rows), torch.float32)


class GraphDecoder(TritonDecoder):
    """Pads a batch to a bucket and replays that bucket's CUDA graph. A batch that fits none runs eagerly.

    A whole model's graphs are those of `forward`, from token ids to logits. A head's are those of `run`.
    """

    def __init__(
        self, spec: ModelSpec, weights: Weights, cache: KVCache, shard: Shard, max_rows: int
    ) -> None:
        super().__init__(spec, weights, cache, shard)
        self._buckets = [rows for rows in BUCKETS if rows <= (bucket(max_rows) or max_rows)]
        most = self._buckets[-1]
        # The graphs read token ids, logit rows and metadata from one buffer, which one upload fills.
        room = 2 * most + self.layout(most).fixed_size + _GRAPH_TABLES
        self._packed = torch.zeros(room, dtype=torch.int32, device=self.device)
        self._padding = [
            torch.full([most * TILE_FIELDS], value, dtype=torch.int32, device=self.device)
            for value in (0, -1)
        ]
        # A whole model's graphs write their logits here, and a head's graphs read their input here.
        vocab = spec.vocab_size if shard.size > 1 else weights.head.outputs
        width, dtype = (vocab, torch.float32) if weights.standalone else (spec.width, self.dtype)
        self._rows = torch.zeros(most, width, dtype=dtype, device=self.device)
        # The keys are a bucket's rows and its rows of logits.
        self._graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, list[torch.Tensor]]] = {}
        self._pool: GraphPool | None = None
        self._has_forgotten_graphs = False
        self.has_uniform_passes = True

    @torch.inference_mode()
    def forward_on_device(
        self, layout: BatchLayout, tokens: torch.Tensor, metadata: AttentionMetadata, logit_rows: torch.Tensor
    ) -> torch.Tensor:
        """As `forward`, from inputs on the device. It never waits for the device, so a graph may capture it.

        `tokens` has a valid id for each of the layout's rows, padding included, and `logit_rows` has the
        indices of the rows that need logits. Both are int32 or int64. The result is a new float32
        [len(logit_rows), vocab]. Kernels compile at the first call with a layout, which must not be captured.
        """
        return self._from_tokens((), layout, metadata, tokens, logit_rows)

    def uniform_pass(self, rows: UniformRows, requests: int, table_width: int) -> UniformPass:
        """Until its round has a graph of its own, the pass replays the graph of its bucket."""
        layout, inputs = self._uniform_inputs(rows, requests, table_width)
        padded = bucket(layout.rows, self._buckets)

        def forward(tokens: torch.Tensor, lengths: torch.Tensor, tables: torch.Tensor) -> torch.Tensor:
            metadata, logit_rows = inputs(lengths, tables), inputs.logit_rows
            if padded and not is_recording() and self._fill_on_device(padded, tokens, logit_rows, metadata):
                self._replay(padded, len(logit_rows))
                return self._rows[: len(logit_rows)]
            return self._from_tokens((), layout, metadata, tokens.flatten(), logit_rows)

        return forward

    def uniform_run(self, rows: UniformRows, requests: int, table_width: int) -> UniformRun:
        layout, inputs = self._uniform_inputs(rows, requests, table_width)

        def run(
            x: torch.Tensor, first: torch.Tensor | None, lengths: torch.Tensor, tables: torch.Tensor
        ) -> tuple[torch.Tensor, torch.Tensor]:
            batch = self._pass_with((), layout, inputs(lengths, tables), x, None)
            *_, residual, normed = self._states(batch, first)
            return self._logits(normed, inputs.logit_rows), residual.index_select(0, inputs.logit_rows)

        return run

    def uniform_write_kv(self, rows: UniformRows, requests: int, table_width: int) -> UniformWrite:
        layout, metadata_of = self._uniform_inputs(rows, requests, table_width)

        def write(
            layers: Sequence[AttentionLayer],
            inputs: Sequence[torch.Tensor],
            lengths: torch.Tensor,
            tables: torch.Tensor,
        ) -> None:
            batch = self._pass_with((), layout, metadata_of(lengths, tables), inputs[0], None)
            for layer, x in zip(layers, inputs, strict=True):
                batch.store_kv(layer, layer.qkv(x))

        return write

    def tree_walk(self, shape: TreeShape) -> TreeWalk:
        return (TritonTreeWalk if self.choices.allows(Kernel.ROUND) else TreeWalk)(shape, self.device)

    def move_branches(self, moves: torch.Tensor) -> None:
        if self.choices.allows(Kernel.ROUND):
            move_branches(self.cache, moves)
        else:
            super().move_branches(moves)

    def replayable(self, work: Callable[[], object]) -> Callable[[], object]:
        """Ranks capture no rounds, since they must all pad their passes alike for the exchanges to match."""
        return self._pool.replayable(work) if self._pool and self.shard.size == 1 else work

    def forget_graphs(self) -> None:
        self._has_forgotten_graphs |= self._pool is not None
        self._graphs, self._pool = {}, None

    def restore_graphs(self) -> None:
        if self._has_forgotten_graphs:
            self._has_forgotten_graphs = False
            self.capture()

    @torch.inference_mode()
    def capture(self) -> None:
        self._pool = pool = GraphPool()
        # A head whose first layer takes a wider input (`first` in `run`) would never replay these graphs.
        if next(self.weights.layer_linears()).inputs != self.spec.width:
            return
        for rows in reversed(self._buckets):
            pause_point()
            self._fill(rows, [], [], [])
            for logits in dict.fromkeys(self._logit_bucket(rows, wanted) for wanted in (rows, 0)):
                self._graphs[rows, logits] = pool.capture(partial(self._from_buffers, rows, logits))

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span], guessed: torch.Tensor | None = None) -> torch.Tensor:
        tokens, wanted = [token for span in spans for token in span.tokens], wanted_rows(spans)
        rows = bucket(len(tokens), self._buckets) if self.weights.standalone else None
        if rows is None or not self._fill(rows, spans, tokens, wanted):
            return super().forward(spans, guessed)
        if guessed is not None:
            self._packed[: len(tokens)] = self._tokens(spans, guessed)
        self._replay(rows, len(wanted))
        return self._rows[: len(wanted)].clone()  # The caller may still need these during the next pass.

    def run(
        self,
        x: torch.Tensor,
        spans: Sequence[Span],
        first: torch.Tensor | None = None,
        tokens: torch.Tensor | None = None,
    ) -> DecoderOutput:
        wanted, plain = wanted_rows(spans), first is None and tokens is None
        rows = bucket(len(x), self._buckets) if plain and not self.weights.standalone else None
        if rows is None or not self._fill(rows, spans, [], wanted):
            return super().run(x, spans, first, tokens)
        self._rows[: len(x)] = x
        *aux_states, residual, normed = (output[: len(x)] for output in self._replay(rows, 0))
        return DecoderOutput(
            self._logits(normed, self._packed[rows : rows + len(wanted)]), residual, aux_states
        )

    def _uniform_inputs(
        self, rows: UniformRows, requests: int, table_width: int
    ) -> tuple[BatchLayout, UniformInputs]:
        layout = self.layout(requests * len(rows), requests)
        kind = TritonUniformInputs if self.choices.allows(Kernel.ROUND) else UniformInputs
        return layout, kind(rows, layout, table_width, self.device)

    def _logit_bucket(self, rows: int, wanted: int) -> int:
        few = self.weights.standalone and wanted <= _FEW_LOGITS and rows > 2 * _FEW_LOGITS
        return _FEW_LOGITS if few else rows

    def _fill(self, rows: int, spans: Sequence[Span], tokens: list[int], wanted: list[int]) -> bool:
        """Uploads a bucket's inputs. Returns False if they do not fit."""
        lists = np.zeros(2 * rows, np.int32)
        lists[: len(tokens)], lists[rows : rows + len(wanted)] = tokens, wanted
        packed = np.concatenate([lists, self.layout(rows).pack(spans)])
        if fits := len(packed) <= len(self._packed):
            self._packed[: len(packed)] = to_device(packed, self.device, torch.int32)
        return fits

    def _fill_on_device(
        self, rows: int, tokens: torch.Tensor, logit_rows: torch.Tensor, metadata: AttentionMetadata
    ) -> bool:
        """As `_fill`, from inputs that are on the device already."""
        zeros, no_slots = self._padding
        fields = (
            (tokens.flatten().int(), rows, zeros),
            (logit_rows, rows, zeros),
            (metadata.positions, rows, zeros),
            (metadata.slots, rows, no_slots),
            (metadata.limits, rows, zeros),
            (metadata.paths, rows, zeros),
            (metadata.tiles, self.layout(rows).tiles * TILE_FIELDS, zeros),
        )
        parts = [part for field, size, padding in fields for part in (field, padding[: size - len(field)])]
        size = sum(map(len, parts)) + len(metadata.tables)
        if fits := size <= len(self._packed):
            torch.cat([*parts, metadata.tables], out=self._packed[:size])
        return fits

    def _replay(self, rows: int, wanted: int) -> list[torch.Tensor]:
        key = rows, self._logit_bucket(rows, wanted)
        if key not in self._graphs:
            return self._from_buffers(*key)
        graph, outputs = self._graphs[key]
        graph.replay()
        return outputs

    def _from_buffers(self, rows: int, logits: int) -> list[torch.Tensor]:
        layout = self.layout(rows)
        metadata = layout.view(self._packed[2 * rows :])
        if not self.weights.standalone:
            return self._states(self._pass_with((), layout, metadata, self._rows[:rows], None))
        tokens, logit_rows = self._packed[:rows], self._packed[rows : rows + logits]
        self._rows[:logits] = self.forward_on_device(layout, tokens, metadata, logit_rows)
        return []
