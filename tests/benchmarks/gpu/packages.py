"""What each stage needs installed, under the names that pip knows."""

from importlib.util import find_spec

_MODEL = ("torch", "triton", "numpy", "safetensors", "huggingface_hub", "msgspec", "gguf")
_ROUTER = (*_MODEL, "tokenizers", "llguidance")
_PYDANTIC = ("pydantic", "pydantic_core", "annotated_types", "typing_inspection")
_NEEDS = {
    "tests": (*_ROUTER, *_PYDANTIC, "transformers", "pytest", "hypothesis", "click"),
    "overview": _MODEL,
    "published": _MODEL,
    "passes": _MODEL,
    "rounds": (*_ROUTER, "pyzmq"),
    "quantised": _MODEL,
}
_MODULES = {"pyzmq": "zmq"}


def missing(stages):
    needed = dict.fromkeys(name for stage in stages for name in _NEEDS[stage])
    return [name for name in needed if not find_spec(_MODULES.get(name, name))]
