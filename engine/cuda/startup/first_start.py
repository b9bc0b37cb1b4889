"""Checks a model's kernels and chooses their tiles, unless an earlier start on this device has done so."""

import time
from collections.abc import Mapping

import torch

from engine.cuda.choices import Kernel
from engine.cuda.matmul.linear import TritonLinear
from engine.cuda.startup.checks import Check, ModelChecks
from engine.cuda.startup.comparison import CheckFailed, KernelFault
from engine.cuda.startup.products import choose_tiles
from engine.cuda.startup.saved_tiles import SavedTiles
from engine.device.parallel import Shard
from engine.host.pauses import pause_point
from engine.logs import logger
from engine.model.spec import ModelSpec
from engine.nn.weights import Weights

_SECONDS = 45.0  # This long after the checks began, no further tile is tried.
_REASONS = {
    KernelFault.OTHER_BITS: "gives a token other bits in another batch",
    KernelFault.WRONG: "differs from its definition",
    KernelFault.CANNOT_RUN: "cannot run",
}


@torch.inference_mode()
def check_and_tune(spec: ModelSpec, weights: Weights, shard: Shard, max_rows: int) -> None:
    """Fills in the `KernelChoices` that these weights share. Every rank must call this.

    A kernel that fails on one rank is replaced on all, since their replicated results must be equal. Ranks
    may choose different tiles. A failure is not saved, so the next start checks again.
    """
    assert isinstance(weights.head, TritonLinear)
    choices = weights.head.choices
    began, model, device = time.monotonic(), ModelChecks(spec, weights, shard), weights.embedding.device
    saved = SavedTiles(device, [*model.checks, spec.width, spec.norms, max_rows])
    tiles, failures = saved.read(), {}
    if tiles is None:
        failures = _failures(model.checks)
        sound = [each for each in model.products.values() if each.layers[0].kernel not in failures]
        tiles = choose_tiles(sound, max_rows, began + _SECONDS)
        if not failures:
            saved.write(tiles)
        logger.info("Checked and tuned the GPU kernels of %r in %.0f s.", spec.name, time.monotonic() - began)
    choices.tiles = tiles
    for kernel, code in zip(
        Kernel, shard.maximum([failures.get(each, 0) for each in Kernel], device), strict=True
    ):
        if code:
            effect = "" if kernel is Kernel.ROUND else " and lets a seeded text depend on the batch"
            choices.faults[kernel] = (
                f"The {kernel} kernel {_REASONS[KernelFault(code)]} on this GPU, so torch runs in its place, "
                f"which is slower{effect}."
            )
            logger.warning("%s", choices.faults[kernel])


def _failures(checks: Mapping[str, Check]) -> dict[Kernel, KernelFault]:
    failures: dict[Kernel, KernelFault] = {}
    for name, (kernel, run) in checks.items():
        pause_point()
        try:
            if kernel not in failures:
                run()
        except torch.OutOfMemoryError:  # That is no fault of the kernel.
            raise
        except Exception as error:
            failures[kernel] = error.failure if isinstance(error, CheckFailed) else KernelFault.CANNOT_RUN
            logger.warning("The check of the %s kernel failed for %.200s: %s", kernel, name, error)
    return failures
