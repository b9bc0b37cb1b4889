"""Lists a model's checks: each kernel against its torch definition, and its bits across batches."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from engine.cache.batch import Span, moves_into_place
from engine.cache.block_table import BLOCK_TOKENS, blocks_for
from engine.cache.kv_cache import KVCache
from engine.cuda import cache_writes, pointwise
from engine.cuda.attention import SPLIT_ROWS, layout_of
from engine.cuda.batch_layout import BUCKETS
from engine.cuda.choices import Kernel, KernelChoices
from engine.cuda.forward_pass import TritonPass, fused_gate
from engine.cuda.matmul.linear import TritonLinear
from engine.cuda.matmul.table import TritonTable
from engine.cuda.routing import FEW_PAIRS
from engine.cuda.startup.comparison import PROBE_ROWS, expect_close, expect_same, normal, repeated
from engine.cuda.startup.lora_check import check_lora
from engine.cuda.startup.products import Product
from engine.cuda.startup.round_checks import check_round_kernels
from engine.device.memory import to_device
from engine.device.parallel import Shard
from engine.model.spec import ModelSpec
from engine.nn.forward_pass import ForwardPass
from engine.nn.layers.attention import AttentionLayer
from engine.nn.layers.base import SublayerOp
from engine.nn.layers.block_convolution import BlockConvolutionLayer
from engine.nn.layers.experts import ExpertsLayer
from engine.nn.layers.latent_attention import LatentLayer
from engine.nn.layers.linear_attention import LinearAttentionLayer
from engine.nn.layers.mlp import MlpLayer
from engine.nn.layers.residual import operations
from engine.nn.linear import HeadwiseLinear, LinearLayer
from engine.nn.norm import Norm
from engine.nn.weights import Weights
from engine.tree import ROOT

_START, _FORK, _END = 251, 254, 259  # Attention's rows lie on both sides of the end of a chunk of keys.


class Check(NamedTuple):
    kernel: Kernel
    run: Callable[[], None]  # It raises an exception if the kernel fails.


class ModelChecks:
    """One check for each distinct shape in one rank's weights. Each has a name that describes its shape."""

    def __init__(self, spec: ModelSpec, weights: Weights, shard: Shard) -> None:
        self._spec, self._shard = spec, shard
        self._dtype, self._device = weights.embedding.dtype, weights.embedding.device
        self._normal = partial(normal, dtype=self._dtype, device=self._device)
        self.checks: dict[str, Check] = {}
        self.products: dict[str, Product] = {}
        for op in operations(weights.sublayers):
            self._add_operation(op)
        for convolution in filter(None, (sublayer.convolution for sublayer in weights.sublayers)):
            self._add_product(convolution.projection)
            self.checks["convolution"] = Check(
                Kernel.ACTIVATION, partial(self._check_convolution, convolution)
            )
        self._add_product(weights.head, dtype=torch.float32)
        self.checks["norm"] = Check(Kernel.NORM, partial(self._check_norm, weights.norm))
        self.checks["hidden states"] = Check(Kernel.ATTENTION, self._check_stored_rows)
        self.checks["round"] = Check(Kernel.ROUND, lambda: check_round_kernels(self._cache(2)))
        if isinstance(weights.embedding, TritonTable):
            self.checks["table"] = Check(
                Kernel.QUANTISED_MATMUL, partial(self._check_table, weights.embedding)
            )
        if shard.size > 2:
            self.checks[f"sum of {shard.size}"] = Check(Kernel.MATMUL, self._check_sum)

    def _add_operation(self, op: SublayerOp) -> None:
        if isinstance(op, ExpertsLayer):
            signatures = [
                linear.signature for linear in op.experts[0].linears() if isinstance(linear, TritonLinear)
            ]
            self.checks[f"{op.router.spec} {signatures}"] = Check(
                Kernel.EXPERTS, partial(self._check_experts, op)
            )
            self._add_product(op.router.linear)
            self._add_activation(op.experts[0])
        elif isinstance(op, MlpLayer):
            self._add_product(op.up, gated=op if fused_gate(op) else None)
            self._add_product(op.down)
            self._add_activation(op)
        else:
            for linear in op.linears():
                self._add_product(linear)
        if isinstance(op, AttentionLayer):
            name = f"{replace(op.spec, source=None)} {op.stores} {op.heads}"
            self.checks[name] = Check(Kernel.ATTENTION, partial(self._check_attention, op))
        if isinstance(op, LinearAttentionLayer):
            self.checks[f"{op.spec} {op.heads}"] = Check(
                Kernel.LINEAR_ATTENTION, partial(self._check_linear, op)
            )
        if isinstance(op, LatentLayer):
            self.checks[f"{op.spec} {op.heads}"] = Check(Kernel.ATTENTION, partial(self._check_latent, op))
            for each in (op.into_latent, op.from_latent):
                self.checks[f"by head {each.weights.shape}"] = Check(
                    Kernel.MATMUL, partial(self._check_heads, each)
                )

    def _add_product(
        self, layer: LinearLayer, dtype: torch.dtype | None = None, gated: MlpLayer | None = None
    ) -> None:
        if lora := layer.lora:
            self.checks[f"LoRA {lora.a.shape} {lora.b.shape}"] = Check(
                Kernel.LORA, partial(check_lora, layer)
            )
        for part in layer.parts:
            assert isinstance(part, TritonLinear)
            name = f"{part.signature} {dtype} {gated and gated.spec}"
            product = self.products.setdefault(name, Product([], dtype, gated))
            product.layers.append(part)
            self.checks[name] = Check(part.kernel, product.check)

    def _add_activation(self, mlp: MlpLayer) -> None:
        if mlp.spec.gated:
            self.checks[str(mlp.spec)] = Check(Kernel.ACTIVATION, partial(self._check_activation, mlp))

    def _check_norm(self, norm: Norm) -> None:
        x, delta = self._normal(2, PROBE_ROWS, self._spec.width)
        total, normed = pointwise.add_and_norm(x, delta, norm)
        expect_close(total, x + delta, self._dtype)
        expect_close(normed, norm(x + delta), self._dtype)
        expect_close(pointwise.add_and_norm(x, None, norm)[1], norm(x), self._dtype)
        for rows in (1, 100):
            again = pointwise.add_and_norm(repeated(x, rows), repeated(delta, rows), norm)[1]
            expect_same(again, repeated(normed, rows))

    def _check_activation(self, mlp: MlpLayer) -> None:
        both = self._normal(PROBE_ROWS, mlp.up.outputs)
        result = pointwise.gate(both, mlp.spec)
        expect_close(result, mlp.activate(both.float()), self._dtype)
        x, gate = both.chunk(2, 1)
        expect_close(pointwise.times_sigmoid(x, gate), x * gate.float().sigmoid(), self._dtype)
        expect_same(pointwise.gate(both[-1:].clone(), mlp.spec), result[-1:])

    def _check_convolution(self, layer: BlockConvolutionLayer) -> None:
        x, changes = (self._normal(PROBE_ROWS, n) for n in (self._spec.width, layer.projection.outputs))
        result = pointwise.convolve_blocks(x, changes.chunk(2, 1)[1], layer.kernels[1], layer.spec)
        expect_close(result, layer.convolve(x, changes, 1), self._dtype)

    def _check_table(self, table: TritonTable) -> None:
        tokens = to_device(
            [0, 1 % table.section.outputs, table.section.outputs - 1], self._device, torch.int32
        )
        expect_close(table[tokens], table.section.weights(tokens, torch.float32), self._dtype)

    def _check_sum(self) -> None:
        parts = self._normal(self._shard.size, self._spec.width)
        pointwise.sum_parts(parts, total := torch.empty_like(parts[0]))
        expect_close(total, parts.float().sum(0), self._dtype)

    def _check_stored_rows(self) -> None:
        rows = self._normal(3, self._spec.width)
        cached = torch.zeros_like(rows)
        cache_writes.store_rows(rows, cached, to_device([1, -1, 0], self._device, torch.int32))
        expect_close(cached, torch.stack([rows[2], rows[0], 0 * rows[1]]), self._dtype)

    def _check_heads(self, layer: HeadwiseLinear) -> None:
        x = self._normal(PROBE_ROWS, len(layer.weights), layer.weights.shape[2])
        expect_close(result := layer(x), HeadwiseLinear(layer.weights)(x.float()), self._dtype)
        for rows in (1, 32, 64):
            expect_same(layer(repeated(x, rows)), repeated(result, rows))

    def _check_attention(self, layer: AttentionLayer) -> None:
        def run(batch: ForwardPass, projected: torch.Tensor) -> torch.Tensor:
            return batch.attend(layer, projected)

        # The scores get a deviation of 1, since a sharper softmax would magnify the queries' rounding.
        key_size = 1 / (layer.spec.scale * layer.spec.head_dim**0.5)
        self._check_paged(
            run, self._normal(_END - _START, layer.qkv.outputs), layer.index, key_size, layer.stores
        )

    def _check_latent(self, layer: LatentLayer) -> None:
        def run(batch: ForwardPass, given: torch.Tensor) -> torch.Tensor:
            queries, rotated = given[:, 1:].split([spec.rank, spec.rotary_dim], 2)
            return batch.attend_latent(layer, queries, batch.rotate(rotated, spec.rotary), given[:, :1])

        spec = layer.spec
        given = self._normal(_END - _START, 1 + layer.heads, spec.rank + spec.rotary_dim)
        given[:, 1:] /= spec.scale * given.shape[2] ** 0.5
        self._check_paged(run, given, layer.index, 1.0, stores=True)

    def _check_paged(
        self,
        run: Callable[[ForwardPass, torch.Tensor], torch.Tensor],
        projected: torch.Tensor,
        index: int,
        key_size: float,
        stores: bool,
    ) -> None:
        """Checks the attention that `run` does for the rows `projected`, over the cache of layer `index`."""
        blocks = list(reversed(range(blocks_for(_END + 1))))
        cache, count = self._cache(len(blocks)), _END - _START
        text = Span([0] * count, blocks, _START, _END)

        def refill() -> None:
            keys, values = self._normal(2, *cache.keys[index].shape)
            cache.values[index][:] = values
            cache.keys[index][:] = keys * key_size

        def attend(span: Span, rows: int, given: torch.Tensor) -> torch.Tensor:
            return run(self._pass(cache, span, rows), given.clone())

        refill()
        expected = run(ForwardPass([text], cache, self._shard, projected, None), projected.float())
        refill()
        result = attend(text, count, projected)
        expect_close(result, expected, self._dtype)
        expect_same(attend(Span([0], blocks, _END - 1, _END), 1, projected[-1:]), result[-1:])
        layouts = SPLIT_ROWS.value, SPLIT_ROWS.value + 1, BUCKETS[-1] + 1  # Each has another kernel.
        for rows in layouts[1:]:
            expect_same(attend(text, rows, projected), result)
        # The text's last rows become the second branch of a tree, so each is one slot past its position.
        branch = projected[_FORK - _START - 1 :]
        tree = Span([0] * len(branch), blocks, _FORK, _FORK, (ROOT, ROOT, *range(1, len(branch) - 1)))
        for rows in layouts if stores else ():
            expect_same(attend(tree, rows, branch)[1:], result[_FORK - _START :])

    def _check_linear(self, layer: LinearAttentionLayer) -> None:
        cache, count, fork, blocks = self._cache(2), BLOCK_TOKENS + 3, BLOCK_TOKENS - 1, range(2)
        projected = self._normal(count, next(iter(layer.linears())).outputs)

        def attend(span: Span, given: torch.Tensor) -> torch.Tensor:
            return self._pass(cache, span, len(given)).attend_linear(layer, given)

        text = Span([0] * count, blocks, 0, count)
        expected = ForwardPass([text], cache, self._shard, projected, None).attend_linear(
            layer, projected.float()
        )
        expect_close(result := attend(text, projected), expected, self._dtype)
        # The text's last rows become the second branch of a tree, and a later pass folds them in.
        expect_same(attend(Span([0] * fork, blocks, 0, fork), projected[:fork]), result[:fork])
        tree = Span([0] * 4, blocks, fork, fork, (ROOT, ROOT, 1, 2))
        expect_same(attend(tree, projected[fork - 1 : -1])[1:], result[fork:-1])
        cache.move(moves_into_place(blocks, fork, (1, 2, 3)))
        expect_same(attend(Span([0], blocks, count - 1, count), projected[-1:]), result[-1:])

    def _check_experts(self, layer: ExpertsLayer) -> None:
        spec, cache = layer.router.spec, self._cache(0)
        logits = normal(3, spec.count, dtype=torch.float32, device=self._device)
        x = self._normal(len(logits), layer.experts[0].up.inputs)

        def mix(rows: int) -> torch.Tensor:
            batch = self._pass(cache, Span([0] * rows, range(blocks_for(rows)), 0, rows), rows)
            return batch.fused_moe(
                layer, repeated(x, rows), *batch.route(layer.router, repeated(logits, rows))
            )

        expected, result = torch.zeros_like(x, dtype=torch.float32), mix(len(x))
        for row, (shares, chosen) in enumerate(zip(*layer.router.route(logits), strict=True)):
            for share, expert in zip(
                shares, (layer.experts[index] for index in chosen.tolist()), strict=True
            ):
                assert isinstance(expert.up, TritonLinear) and isinstance(expert.down, TritonLinear)
                inner = expert.activate(expert.up.in_torch(x[row, None].float()))
                expected[row] += share * expert.down.in_torch(inner)[0]
        expect_close(result, expected, self._dtype)
        # Past each of these, the pairs are sorted or the experts take a taller tile.
        for pairs in (0, FEW_PAIRS.value, 16 * spec.count, 128 * spec.count):
            rows = pairs // spec.per_token + 1
            expect_same(mix(rows), repeated(result, rows))

    def _cache(self, blocks: int) -> KVCache:
        """Sliding layers have fewer pages than blocks, as in a target, so that the same kernels run."""
        spec = self._spec if blocks else replace(self._spec, layers=())
        return KVCache(
            spec, self._shard, blocks + 1, self._dtype, self._device,
            sequences=1, window_pages=blocks, prefix_caching=False,
        )  # fmt: skip

    def _pass(self, cache: KVCache, span: Span, rows: int) -> TritonPass:
        """A pass with the kernels of `rows` rows, of which only the span's need to be given."""
        layout = replace(layout_of(self._spec, self._shard.size, self._dtype, rows), requests=1)
        metadata = layout.view(to_device(layout.pack([span]), self._device, torch.int32))
        x, epsilon = self._normal(0), self._spec.norms.epsilon
        return TritonPass([span], cache, self._shard, x, None, epsilon, layout, metadata, KernelChoices())
