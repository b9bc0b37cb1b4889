"""Loads a drafter into the serving layers, with weights that get gradients.

The layers' matrices, biases and norms are trained. Embeddings, the LM head, MoE routers and routed experts
stay frozen.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from engine.cache.kv_cache import KVCache
from engine.loader.checkpoint import Shape, Tensors
from engine.model.spec import ModelSpec, Runtime
from engine.native.loading import ModelLoader
from engine.nn.linear import EmbeddingTable, LinearLayer
from engine.nn.norm import Norm
from engine.nn.weight_format import WeightFormat
from engine.nn.weight_slice import WeightSlice
from engine.nn.weights import WeightLoader, Weights
from proposers.training.cacheless_decoder import CachelessDecoder

GiveWay = Callable[[], None]  # It blocks while the server has requests, which pauses training.


class TrainableFormat(WeightFormat):
    """A weight format of float32 parameters. Its linear layers call `give_way` before each matmul."""

    def __init__(self, device: torch.device, give_way: GiveWay) -> None:
        super().__init__(device, torch.float32)
        self.parameters: dict[str, torch.Tensor] = {}  # by tensor name, in the checkpoint's shapes
        self.offsets: dict[str, float] = {}  # what is added on loading, such as 1 for Gemma's norms
        self._give_way = give_way

    def parameter(self, tensors: Tensors, key: str, shape: Shape, offset: float = 0.0) -> torch.Tensor:
        if key not in self.parameters:
            self._give_way()
            self.parameters[key] = tensors.read(key, shape).to(self.device).add_(offset).requires_grad_()
            self.offsets[key] = offset
        return self.parameters[key]

    def load(self, tensors: Tensors, pieces: Sequence[WeightSlice]) -> LinearLayer:
        if not _are_trained(pieces):
            return super().load(tensors, pieces)
        matrices = {}
        for piece in pieces:
            weight = self.parameter(tensors, piece.key, piece.shape[:: -1 if piece.transposed else 1])
            bias = None
            if piece.bias and piece.bias in tensors:
                bias = self.parameter(tensors, piece.bias, piece.shape[:1])
            matrices[piece.key] = weight, bias
        return _TrainedLinear(pieces, matrices, self._give_way)

    def _plain(self, weight: torch.Tensor, bias: torch.Tensor | None) -> LinearLayer:
        self._give_way()
        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        bias = None if bias is None else bias.to(self.device, dtype)
        return _FrozenLinear(weight.to(self.device, dtype), bias, self._give_way)


class TrainableLoader(ModelLoader):
    """Loads the original weights in float32, with no overlay and no quantisation."""

    format: TrainableFormat
    own: Tensors  # the checkpoint of the model itself, and not of a head's target

    def __init__(
        self, spec: ModelSpec, runtime: Runtime, give_way: GiveWay, dropout: Mapping[str, float]
    ) -> None:
        """`dropout` maps a norm's name to the dropout rate of that norm's output."""
        self._give_way, self._dropout = give_way, dropout
        plain = replace(runtime, dtype="float32", quantization=None, cpu_kernels=False, overlay=None)
        super().__init__(spec, plain)

    def _format(self) -> TrainableFormat:
        return TrainableFormat(self.device, self._give_way)

    def reading(self, spec: ModelSpec, tensors: Tensors) -> WeightLoader:
        if spec is self.spec:
            self.own = tensors
        return _TrainableReader(spec, tensors, self.shard, self.format, self._dropout)

    def decoder(self, weights: Weights, target: bool = False) -> CachelessDecoder:
        unused = KVCache(replace(self.spec, layers=()), self.shard, 0, self.dtype, self.device)
        return CachelessDecoder(self.spec, weights, unused, self.shard)


@dataclass(frozen=True)
class _TrainableReader(WeightLoader):
    format: TrainableFormat
    dropout: Mapping[str, float]

    def norm(self, name: str, width: int | None = None) -> Norm:
        norms, shape = self.spec.norms, (width or self.spec.width,)
        weight = self.format.parameter(self.checkpoint, f"{name}.weight", shape, norms.offset)
        bias = self.format.parameter(self.checkpoint, f"{name}.bias", shape) if norms.centred else None
        return _TrainedNorm(weight, norms.epsilon, bias, self.dropout.get(name, 0.0))


@dataclass(frozen=True)
class _TrainedNorm(Norm):
    dropout: float = 0.0

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return F.dropout(super().__call__(x), self.dropout)


class _TrainedLinear(LinearLayer):
    """A fused projection such as QKV. It joins the outputs and not the weights, so no matrix is copied."""

    def __init__(
        self,
        pieces: Sequence[WeightSlice],
        matrices: dict[str, tuple[torch.Tensor, torch.Tensor | None]],
        give_way: GiveWay,
    ) -> None:
        self._pieces, self._matrices, self._give_way = pieces, matrices, give_way
        self.outputs, self.inputs = sum(map(_outputs, pieces)), pieces[0].shape[-1] or 0
        self.nbytes = sum(weight.nbytes for weight, _ in matrices.values())

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        transposed = self._pieces[0].transposed
        whole = {
            key: _product(x, weight.T if transposed else weight, bias, self._give_way)
            for key, (weight, bias) in self._matrices.items()
        }
        parts = [whole[piece.key][:, piece.outputs] for piece in self._pieces]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class _FrozenLinear(LinearLayer):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, give_way: GiveWay) -> None:
        super().__init__(weight, bias)
        self._give_way = give_way

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return _product(x.to(self.weight.dtype), self.weight, self.bias, self._give_way).to(x.dtype)

    def table(self) -> EmbeddingTable:
        return self.weight


def _product(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, give_way: GiveWay
) -> torch.Tensor:
    def before_backward(_: torch.Tensor) -> None:
        give_way()

    give_way()
    y = F.linear(x, weight, bias)
    if y.requires_grad:
        y.register_hook(before_backward)
    return y


def _outputs(piece: WeightSlice) -> int:
    return len(range(piece.shape[-2] or 0)[piece.outputs])


def _are_trained(pieces: Sequence[WeightSlice]) -> bool:
    """False for experts, which are large and see few tokens, and for a matrix that several layers slice."""
    first = pieces[0]
    return ".experts." not in first.key and sum(map(_outputs, pieces)) >= (first.shape[-2] or 0)
