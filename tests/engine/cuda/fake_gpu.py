"""Fake CUDA tensors, which have a shape and a device but no values. This uses private parts of torch."""

import contextlib

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# These operators choose the order of their sums by the size of the batch.
BATCH_DEPENDENT = {"mm", "addmm", "bmm", "linear", "matmul", "sum", "mean", "softmax", "_softmax", "rms_norm"}


def assert_on_the_gpu(what, values):
    assert all(each.is_cuda for each in tree_leaves(values) if isinstance(each, torch.Tensor)), what


class CapturedRegion(TorchDispatchMode):
    """Refuses what a CUDA graph cannot hold. A fake tensor itself refuses to give the host its values."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket.__name__ not in BATCH_DEPENDENT, operator
        result = operator(*args, **kwargs or {})
        assert_on_the_gpu(operator, (args, kwargs, result))
        return result


def _indexed(x, index):
    parts, dim = index if isinstance(index, tuple) else (index,), 0
    for place, part in enumerate(parts):
        if part is Ellipsis:
            dim = x.dim() - sum(later is not None for later in parts[place + 1 :])
        elif isinstance(part, int):
            x = aten.select(x, dim, part)
        elif isinstance(part, slice):
            x, dim = aten.slice(x, dim, part.start, part.stop, part.step or 1), dim + 1
        elif part is None:
            x, dim = aten.unsqueeze(x, dim), dim + 1
        else:
            x, dim = aten.index(x, [*[None] * dim, part]), dim + part.dim()
    return x


def _converted(x, *args, **options):
    device, dtype, *_ = torch._C._nn._parse_to(*args, non_blocking=options.get("non_blocking", False))
    return aten._to_copy(x, device=device or x.device, dtype=dtype or x.dtype)


class _WithoutDeviceGuards(TorchFunctionMode):
    """These methods select the tensor's device before they call an operator, which a CPU build cannot do."""

    METHODS = {
        "__getitem__": _indexed,
        "__setitem__": lambda x, index, value: aten.copy_(_indexed(x, index), value),
        "contiguous": aten.contiguous,
        "copy_": aten.copy_,
        "pin_memory": lambda x: torch.empty(x.shape, dtype=x.dtype),
        "to": _converted,
    }

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return self.METHODS.get(function.__name__, function)(*args, **kwargs or {})


@contextlib.contextmanager
def fake_tensors():
    with FakeTensorMode(), _WithoutDeviceGuards():
        yield
