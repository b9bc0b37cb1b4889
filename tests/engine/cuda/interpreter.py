"""Makes Triton's interpreter sum a `tl.dot` in one order, as a GPU does. This uses its private parts."""

import contextlib
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

TERMS = 16  # that a tensor core adds at once


@contextlib.contextmanager
def summing_in_order():
    """NumPy's matmul gives a row other bits in another place of a tile."""
    from triton.runtime import interpreter

    def numbers(handle):
        is_fp8 = handle.dtype.is_fp8()
        return torch.tensor(handle.data).view(torch.float8_e4m3fn).float().numpy() if is_fp8 else handle.data

    def to_fp8(_builder, source, kind, _rounding):
        """The interpreter's own conversion loses the carry when it rounds up."""
        assert kind.scalar.is_fp8e4nv()
        rounded = torch.tensor(source.data).to(torch.float8_e4m3fn).view(torch.uint8)
        return interpreter.TensorHandle(rounded.numpy(), kind.scalar)

    def dot(_builder, a, b, start, *_):
        left, right = (np.ascontiguousarray(each, np.float32) for each in (numbers(a).T, numbers(b)))
        total = start.data
        for first in range(0, len(left), TERMS):
            terms = left[first : first + TERMS, :, None] * right[first : first + TERMS, None, :]
            total = total + terms.sum(0)
        return interpreter.TensorHandle(total, start.dtype.scalar)

    launch, call, patched = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__, set()

    def launch_anew(executor, *args, **options):
        patched.clear()
        return launch(executor, *args, **options)

    def call_quickly(function, *args, **options):
        """The interpreter patches the language at every nested call, which takes most of its time."""
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **options)
        patched.add(function.fn.__module__)
        return call(function, *args, **options)

    builder = interpreter.interpreter_builder
    with (
        patch.object(interpreter.InterpreterBuilder, "create_dot", dot),
        patch.object(interpreter.InterpreterBuilder, "create_fp_to_fp", to_fp8),
        # It also computes every integer operation again in 64 bits, for an assertion that is switched off.
        patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        patch.object(interpreter.GridExecutor, "__call__", launch_anew),
        patch.object(interpreter.InterpretedFunction, "__call__", call_quickly),
    ):
        yield
