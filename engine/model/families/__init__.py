"""One file for each family of models. No other file depends on a `model_type`. Read `llama.py` first.

A family's file has `MODEL_TYPES` (of the text model), `ARCHITECTURES`, and `build(config, outline)`, which
adds the layers to a model's outline. Each is tested against transformers: others can look right and be wrong.
A family whose MTP layer is not laid out as DeepSeek's also has `mtp(config, spec)`.
"""

import functools
import importlib
import pkgutil
from typing import Any, Protocol, cast

from engine.model.spec import ModelSpec

# Multimodal models that run any family's text model unchanged.
WRAPPERS = ("LlavaForConditionalGeneration", "Mistral3ForConditionalGeneration")


class Family(Protocol):
    MODEL_TYPES: tuple[str, ...]
    ARCHITECTURES: tuple[str, ...]

    def build(self, config: Any, outline: ModelSpec) -> ModelSpec: ...


@functools.cache
def _families() -> list[Family]:
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return [cast(Family, module) for module in modules if hasattr(module, "MODEL_TYPES")]


def architectures() -> list[str]:
    return sorted([*WRAPPERS, *(name for family in _families() for name in family.ARCHITECTURES)])


def find(model_type: Any) -> Family | None:
    return next((family for family in _families() if model_type in family.MODEL_TYPES), None)
