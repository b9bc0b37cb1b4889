"""Launches the kernels of a pass, with programmatic dependent launch (PDL) on the GPUs that have it.

Under PDL a kernel starts while the one before it still runs. Every program must therefore call
`await_inputs` before it writes anything, and before it reads anything but weights.
"""

import functools
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_HOPPER = 90


@functools.cache
def has_dependent_launch() -> bool:
    if triton.knobs.runtime.interpret:
        return False
    target = triton.runtime.driver.active.get_current_target()
    return bool(target.backend == "cuda" and target.arch >= _HOPPER)


@functools.cache
def shared_memory_bytes() -> int:
    """The most shared memory that one program may take. The interpreter has no limit."""
    if triton.knobs.runtime.interpret:
        return 1 << 30
    driver = triton.runtime.driver.active
    return int(driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"])


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Waits until the previous kernel has ended, and then lets the next kernel start."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launches a kernel whose last parameter is `PDL`.

    The compiler may not fuse a multiplication with an addition, since it could do so for one tile and not
    for another, which would round differently.
    """
    pdl = has_dependent_launch()
    kernel[grid](*arguments, PDL=pdl, launch_pdl=pdl, enable_fp_fusion=False, **options)
