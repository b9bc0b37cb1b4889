"""The C structures of `decoder.c`, field for field."""

from ctypes import CFUNCTYPE, Structure, c_double, c_int, c_int64, c_void_p

AllReduce = CFUNCTYPE(None, c_int)


def _each(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Linear(Structure):
    _fields_ = _each(c_void_p, "weights scales bias") + _each(c_int64, "inputs outputs")


class Staged(Structure):
    _fields_ = _each(c_void_p, "values scales")


class Layer(Structure):
    _fields_ = (
        _each(Linear, "qkv out gate_up down")
        + _each(c_void_p, "attention_norm mlp_norm query_norm key_norm keys values")
        + _each(c_int64, "window tap")
    )


class Model(Structure):
    _fields_ = (
        _each(c_void_p, "layers")
        + _each(Linear, "head")
        + _each(c_void_p, "norm frequencies")
        + _each(AllReduce, "all_reduce")
        + _each(c_int64, "layer_count width heads kv_heads dim rotary_pairs threads")
        + _each(c_double, "epsilon rotary_scale")
    )


class Pass(Structure):
    _fields_ = (
        _each(c_void_p, "spans tables positions span_of wanted")
        + _each(c_void_p, "residual delta wide attended rotations scores logits tapped")
        + _each(Staged, "staged")
        + _each(c_int64, "span_count rows wanted_count scores_stride whole")
    )
