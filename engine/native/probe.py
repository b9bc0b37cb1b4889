"""Tries a model's kernels on a device before a server commits to them, with only a few of its layers."""

from dataclasses import dataclass, replace
from itertools import cycle

from engine.loader.checkpoint import download_weights
from engine.loader.identity import verified_weights
from engine.model.spec import ModelSpec, Runtime
from engine.native.benchmark import Load, measure_bandwidth, time_load
from engine.native.loading import ModelLoader
from engine.nn.layers.experts import ExpertsLayer
from engine.nn.layers.residual import operations

_LEAST_LAYERS = 4  # Together they must not fit in the device's own cache.
_LOAD = Load(batch=1, rows=1, context=256)
_SECONDS = 0.5
_DENSE_LIMIT, _MIXTURE_LIMIT = 2, 3  # times a pass's floor
# Each layer is allowed this long to start its kernels, which can outweigh small or 4-bit weights.
_LAYER_SECONDS = 40e-6


@dataclass(frozen=True, slots=True)
class ProbeResult:
    kernel_faults: tuple[str, ...]
    seconds: float  # of a plain pass
    floor_seconds: float  # that it takes to read what the pass needs
    is_mixture: bool
    layers: int

    @property
    def fault(self) -> str | None:
        """Says why the native backend would be slow, if it would."""
        factor = _MIXTURE_LIMIT if self.is_mixture else _DENSE_LIMIT
        limit = factor * self.floor_seconds + self.layers * _LAYER_SECONDS
        if self.kernel_faults or self.seconds <= limit:
            return " ".join(self.kernel_faults) or None
        return (
            f"A pass of the native backend takes {1e3 * self.seconds:.1f} ms on this GPU. Reading its "
            f"weights takes {1e3 * self.floor_seconds:.1f} ms, so the limit is {1e3 * limit:.1f} ms."
        )


def probe(spec: ModelSpec, runtime: Runtime) -> ProbeResult:
    """Loads the first layers, up to one of each kind, and repeats them to the model's depth on one rank."""
    count = max(_LEAST_LAYERS, 1 + max(map(spec.layers.index, spec.layers)))
    first, tokens = replace(spec, layers=spec.layers[:count]), 2 * _LOAD.context
    runtime = replace(runtime, kv_cache_tokens=tokens, max_num_seqs=1, aux_layers=(), footprint=None)
    loader = ModelLoader(first, runtime)
    bandwidth = measure_bandwidth(loader.device, _SECONDS)
    with verified_weights(spec) as source:
        download_weights(source)
        weights = loader.open(first, target=True, source=source).load()
    pairs = list(zip(first.layers, weights.layers, strict=True))
    alike = {kind: cycle([layer for own, layer in pairs if own == kind]) for kind in first.layers}
    decoder = loader.decoder(replace(weights, layers=[next(alike[kind]) for kind in spec.layers]))
    timing = time_load(decoder, _LOAD, bandwidth, _SECONDS)
    is_mixture = any(isinstance(op, ExpertsLayer) for op in operations(weights.sublayers))
    return ProbeResult(
        decoder.kernel_faults, timing.seconds, timing.floor_seconds, is_mixture, len(spec.layers)
    )
