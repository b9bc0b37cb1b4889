"""A dense decoder as a few kernels per layer, replayed as a CUDA graph for each bucket of rows."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from engine.cuda import pointwise
from engine.cuda.attention import TritonAttention, attend, lay_out, layout_of
from engine.cuda.layout import BUCKETS, GRAPH_NODES, Indices, Layout, bucket
from engine.model.batch import Span
from engine.model.cache import KVCache
from engine.model.decoder import Decoder, Result
from engine.model.memory import to_device
from engine.model.parallel import Shard
from engine.model.spec import ModelSpec, Runtime
from engine.model.weights import Weights

_GRAPH_BLOCKS = 1 << 16  # of all the spans of a pass together


@dataclass(slots=True)
class _Bucket:
    layout: Layout
    graph: "torch.cuda.CUDAGraph | None" = None
    outputs: Sequence[torch.Tensor] = ()  # which the graph writes


def cuda_decoder(
    spec: ModelSpec, weights: Weights, cache: KVCache, shard: Shard, runtime: Runtime
) -> Decoder:
    """Which experts run is known only on the device, so a mixture cannot be a graph."""
    if spec.experts:
        return Decoder(spec, weights, cache, shard, TritonAttention)
    decoder = GraphDecoder(spec, weights, cache, shard, runtime.max_num_batched_tokens)
    # A first layer with a wider input always takes the general path.
    if runtime.cuda_graphs and weights.layers[0].qkv.inputs == spec.width:
        decoder.capture()
    return decoder


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing the graphs of a decoder that is garbage would break a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class GraphDecoder(Decoder):
    """A pass is padded to its bucket and copied into fixed buffers. One that fits none runs as it is."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, cache: KVCache, shard: Shard, max_rows: int
    ) -> None:
        super().__init__(spec, weights, cache, shard, TritonAttention)
        sizes = [rows for rows in BUCKETS if rows <= (bucket(max_rows) or max_rows)]
        self._buckets = {rows: _Bucket(layout_of(spec, rows, GRAPH_NODES)) for rows in sizes}
        room = self._buckets[sizes[-1]].layout.fixed_size + _GRAPH_BLOCKS
        self._packed = torch.zeros(room, dtype=torch.int32, device=self.device)
        self._input = torch.zeros(sizes[-1], spec.width, dtype=self.dtype, device=self.device)

    @torch.inference_mode()
    def capture(self) -> None:
        # cuBLAS has a workspace for each stream, which torch may free with any graph captured there.
        # So no other decoder's graphs share this stream.
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        # The largest first, so that the rest reuse its memory.
        for chosen in reversed(self._buckets.values()):
            with torch.cuda.stream(stream):
                self._fill(chosen.layout, [])
                self._run_buffers(chosen.layout)  # compiles the kernels, which a capture cannot
            torch.cuda.synchronize()
            graph = torch.cuda.CUDAGraph()
            with _no_collection(), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                chosen.outputs = self._run_buffers(chosen.layout)
            chosen.graph = graph

    def run(self, x: torch.Tensor, spans: Sequence[Span], first: torch.Tensor | None = None) -> Result:
        if first is not None:
            return super().run(x, spans, first)
        rows = bucket(len(x), list(self._buckets))
        fits = (
            max(len(s.parents) for s in spans) <= GRAPH_NODES
            and sum(len(s.blocks) for s in spans) <= _GRAPH_BLOCKS
        )
        if rows is None or not fits:
            outputs = self._layers(x.contiguous(), *lay_out(spans, self.spec, self.device))
        else:
            chosen = self._buckets[rows]
            self._input[: len(x)] = x
            self._fill(chosen.layout, spans)
            if chosen.graph:
                chosen.graph.replay()
            outputs = chosen.outputs if chosen.graph else self._run_buffers(chosen.layout)
        *tapped, stream = (output[: len(x)] for output in outputs)
        return Result(self._head(stream, spans), stream, tapped)

    def _fill(self, layout: Layout, spans: Sequence[Span]) -> None:
        packed = to_device(layout.pack(spans), self.device, torch.int32)
        self._packed[: len(packed)] = packed

    def _run_buffers(self, layout: Layout) -> Sequence[torch.Tensor]:
        return self._layers(self._input[: layout.rows], layout, layout.view(self._packed))

    def _layers(self, x: torch.Tensor, layout: Layout, indices: Indices) -> Sequence[torch.Tensor]:
        """The tapped streams, and then the last one. Rows never mix, so padding does no harm."""
        spec, tapped, delta = self.spec, [], None
        for index, layer in enumerate(self.weights.layers):
            x, normed = pointwise.add_and_norm(x, delta, layer.attention_norm, spec.epsilon)
            tapped += [x] * (index in self._taps)
            queries = pointwise.rotate_and_store(
                layer.qkv(normed), spec, layer, index, self.cache, self._frequencies, indices
            )
            attended = attend(queries, self.cache, index, spec.windows[index], layout, indices)
            delta = self._sum_ranks(layer.out(attended.flatten(1)))
            x, normed = pointwise.add_and_norm(x, delta, layer.mlp_norm, spec.epsilon)
            delta = self._sum_ranks(layer.mlps[0].down(pointwise.gate(layer.mlps[0].gate_up(normed))))
        assert delta is not None
        return [*tapped, x + delta]
