"""The decoder on a GPU: Triton kernels, replayed as one CUDA graph per batch size if the layers allow."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
import triton

from engine.cache.batch import Span
from engine.cache.kv_cache import KVCache
from engine.cuda.attention import layout_of
from engine.cuda.batch_layout import BUCKETS, GRAPH_NODES, BatchLayout, bucket
from engine.cuda.forward_pass import TritonPass
from engine.device.memory import to_device
from engine.device.parallel import Shard
from engine.model.kinds import LayerEmbedding
from engine.model.spec import ModelSpec, Runtime
from engine.nn.decoder import Decoder, DecoderOutput
from engine.nn.forward_pass import ForwardPass
from engine.nn.weights import Weights

_GRAPH_BLOCKS = 1 << 16  # the most KV cache blocks that a graph's block tables hold, over all requests


@dataclass(slots=True)
class _Bucket:
    layout: BatchLayout
    graph: "torch.cuda.CUDAGraph | None" = None
    outputs: Sequence[torch.Tensor] = ()  # the tensors that a replay of the graph writes


def cuda_decoder(
    spec: ModelSpec, weights: Weights, cache: KVCache, shard: Shard, runtime: Runtime
) -> Decoder:
    if not all(sublayer.inner.graph_safe for sublayer in weights.sublayers):
        return TritonDecoder(spec, weights, cache, shard)
    decoder = GraphDecoder(spec, weights, cache, shard, runtime.max_num_batched_tokens)
    # A head whose first layer takes a wider input (`first` in `run`) would never replay a graph.
    if runtime.cuda_graphs and next(weights.layer_linears()).inputs == spec.width:
        decoder.capture()
    return decoder


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pauses garbage collection, since freeing a dead decoder's graphs would break a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class TritonDecoder(Decoder):
    """Runs a pass eagerly with the Triton kernels, without padding or CUDA graphs."""

    def __init__(self, spec: ModelSpec, weights: Weights, cache: KVCache, shard: Shard) -> None:
        super().__init__(spec, weights, cache, shard)
        self._layout, self._epsilon = layout_of(spec, shard.size, 1, GRAPH_NODES), spec.norms.epsilon

    def _pass(self, spans: Sequence[Span], x: torch.Tensor, tokens: torch.Tensor | None) -> ForwardPass:
        # The tree size is rounded up, since Triton compiles a kernel for each width of tree mask.
        nodes = triton.next_power_of_2(max(GRAPH_NODES, *(len(span.parents) for span in spans)))
        layout = replace(self._layout, rows=len(x), nodes=nodes)
        indices = layout.view(to_device(layout.pack(spans), self.device, torch.int32))
        x = x.contiguous()
        return TritonPass(spans, self.cache, self.shard, x, tokens, self._epsilon, layout, indices)


class GraphDecoder(TritonDecoder):
    """Pads a batch to a bucket and replays that bucket's CUDA graph. A batch that fits none runs eagerly."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, cache: KVCache, shard: Shard, max_rows: int
    ) -> None:
        super().__init__(spec, weights, cache, shard)
        sizes = [rows for rows in BUCKETS if rows <= (bucket(max_rows) or max_rows)]
        self._buckets = {rows: _Bucket(replace(self._layout, rows=rows)) for rows in sizes}
        room = self._buckets[sizes[-1]].layout.fixed_size + _GRAPH_BLOCKS
        self._packed = torch.zeros(room, dtype=torch.int32, device=self.device)
        self._input = torch.zeros(sizes[-1], spec.width, dtype=self.dtype, device=self.device)
        embeds = any(isinstance(kind, LayerEmbedding) for kind in spec.kinds)
        self._input_tokens = torch.zeros(sizes[-1], dtype=torch.long, device=self.device) if embeds else None

    @torch.inference_mode()
    def capture(self) -> None:
        # cuBLAS has a workspace for each stream, which torch may free with any graph captured there.
        # So no other decoder's graphs share this stream.
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        # The largest graph is captured first, so that the smaller graphs reuse its memory.
        for chosen in reversed(self._buckets.values()):
            with torch.cuda.stream(stream):
                self._fill(chosen.layout, [])
                self._run_buffers(chosen.layout)  # Kernels cannot be compiled during a capture.
            torch.cuda.synchronize()
            graph = torch.cuda.CUDAGraph()
            with _gc_paused(), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                chosen.outputs = self._run_buffers(chosen.layout)
            chosen.graph = graph

    def run(
        self,
        x: torch.Tensor,
        spans: Sequence[Span],
        first: torch.Tensor | None = None,
        tokens: torch.Tensor | None = None,
    ) -> DecoderOutput:
        rows = bucket(len(x), list(self._buckets))
        fits = (
            max(len(s.parents) for s in spans) <= GRAPH_NODES
            and sum(len(s.blocks) for s in spans) <= _GRAPH_BLOCKS
        )
        if first is not None or rows is None or not fits:
            return super().run(x, spans, first, tokens)
        chosen = self._buckets[rows]
        self._input[: len(x)] = x
        if self._input_tokens is not None and tokens is not None:
            self._input_tokens[: len(x)] = tokens
        self._fill(chosen.layout, spans)
        if chosen.graph:
            chosen.graph.replay()
        outputs = chosen.outputs if chosen.graph else self._run_buffers(chosen.layout)
        *aux_states, stream = (output[: len(x)] for output in outputs)
        return DecoderOutput(self._head(stream, spans), stream, aux_states)

    def _fill(self, layout: BatchLayout, spans: Sequence[Span]) -> None:
        packed = to_device(layout.pack(spans), self.device, torch.int32)
        self._packed[: len(packed)] = packed

    def _run_buffers(self, layout: BatchLayout) -> Sequence[torch.Tensor]:
        x, tokens = self._input[: layout.rows], self._input_tokens
        tokens = None if tokens is None else tokens[: layout.rows]
        indices = layout.view(self._packed)
        return self._layers(TritonPass((), self.cache, self.shard, x, tokens, self._epsilon, layout, indices))
