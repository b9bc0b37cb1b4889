"""The C structures of the kernels, field for field."""

from ctypes import CFUNCTYPE, Structure, c_double, c_int, c_int64, c_void_p

AllReduce = CFUNCTYPE(None, c_int)
KINDS = ("attention", "silu", "gelu_tanh")
BLOCK_TYPES = ("Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K")
GROUP = 32


def _each(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Part(Structure):
    _fields_ = _each(c_void_p, "panels") + _each(c_int64, "type outputs")


class Linear(Structure):
    _fields_ = _each(c_void_p, "weights parts bias") + _each(c_int64, "inputs outputs groups lead types")


class Sublayer(Structure):
    _fields_ = (
        _each(Linear, "up down")
        + _each(c_void_p, "norm post_norm query_norm key_norm sinks frequencies keys values")
        + _each(c_int64, "kind tap heads kv_heads dim rotary_pairs window stores value_norm gated")
        + _each(c_double, "stream_scale scale rotary_scale")
    )


class Model(Structure):
    _fields_ = (
        _each(c_void_p, "sublayers")
        + _each(Linear, "head")
        + _each(c_void_p, "norm")
        + _each(AllReduce, "all_reduce")
        + _each(c_int64, "count narrowing width threads")
        + _each(c_double, "epsilon")
    )


class Stretch(Structure):
    _fields_ = _each(c_void_p, "mixed gates earlier conv rates decay_bias state out closing") + _each(
        c_int64, "sequences slots history key_heads heads key_dim value_dim"
    )


class Pass(Structure):
    _fields_ = (
        _each(c_void_p, "spans tables positions span_of wanted")
        + _each(c_void_p, "residual delta wide attended rotations scores logits tapped staged")
        + _each(c_int64, "span_count rows wanted_count scores_stride")
    )
