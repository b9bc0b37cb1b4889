"""Probes the native backend on one of the target's GPUs, before any worker starts."""

import contextlib
import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

import engine
from deployments import placement
from deployments.resolved import ResolvedConfig
from engine.device.batch_limits import device_limits
from engine.host.folders import user_cache
from engine.loader import hub
from engine.logs import logger

_WAIT_SECONDS = 30.0  # for a GPU to be free


class NoFreeGpuError(Exception):
    pass


class _Prober:
    def is_placed(self) -> bool:
        return True

    def fault(self, resolved: ResolvedConfig, download_dir: str | None) -> str | None:
        place = placement.prepare_worker(resolved.hardware.cpu_cores)
        from engine.native.probe import probe  # This imports torch, so the threads are set up before it.

        runtime = resolved.with_limits(
            replace(resolved.runtime, device=place.device), device_limits(place.device)
        )
        with hub.download_to(download_dir):
            return probe(resolved.spec, runtime).fault


def native_fault(resolved: ResolvedConfig, download_dir: str | None) -> str | None:
    """Says why the native backend would be slow. A pass is remembered, and a failure is tried again."""
    if (passed := _record_of(resolved)).exists():
        return None
    logger.info("Trying the native backend's kernels for this model, as its first start on this device.")
    options = placement.actor_options(placement.bundle(resolved.hardware))
    prober: Any = ray.remote(_Prober).options(**options).remote()
    try:
        if not ray.wait([prober.is_placed.remote()], timeout=_WAIT_SECONDS)[0]:
            raise NoFreeGpuError
        fault: str | None = ray.get(prober.fault.remote(resolved, download_dir))
    except ray.exceptions.RayError as error:
        cause = str(getattr(error, "cause", None) or error).strip().splitlines() or [type(error).__name__]
        return f"The native backend could not run this model on the GPU: {cause[0]}"
    finally:
        ray.kill(prober)
    if not fault:
        with contextlib.suppress(OSError):  # With a read-only cache, every start probes.
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return fault


def _record_of(resolved: ResolvedConfig) -> Path:
    """An empty file whose name stands for the model, its settings, the cluster's GPUs and our kernels."""
    spec, runtime = resolved.spec, resolved.runtime
    gpus = sorted(name for name in ray.cluster_resources() if name.startswith("accelerator_type:"))
    settings = runtime.dtype, runtime.cuda_graphs, resolved.hardware.accelerator_type
    digest = hashlib.sha256(repr((spec.name, spec.layers, settings, gpus)).encode())
    for source in sorted(Path(engine.__file__).with_name("cuda").rglob("*.py")):
        digest.update(source.read_bytes())
    return user_cache() / "probes" / f"v1-{digest.hexdigest()[:32]}"
