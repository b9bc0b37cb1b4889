"""Updates and adapters in Ray's object store. The Target deployment owns them, so they outlive any rank."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import ray

from engine.errors import ConfigError
from engine.model.spec import ModelSpec

if TYPE_CHECKING:
    from engine.loader.lora import LoraWeights
    from engine.native.loading import ModelLoader
    from engine.nn.weights import WeightLoader

WEIGHTS_LOST = "The updated weights were lost with the process or node that held them. Send them again."


@dataclass(frozen=True, slots=True)
class StagedWeights:
    key: str  # Each update has its own.
    name: str  # what messages call the update
    tensors: tuple["ray.ObjectRef[Any]", ...]  # each a `StagedTensor`
    files: ModelSpec | None = None  # the checkpoint that they were read from, if they came from one
    quantization: dict[str, Any] = field(default_factory=dict)  # the `quantization_config` that it states

    @contextmanager
    def opened(self, loader: "ModelLoader") -> Iterator["WeightLoader"]:
        """A rank's `WeightSource`. If the staged copy is lost, it reads the files, if they are unchanged."""
        from engine.loader.published.methods import quant_method
        from engine.native.loading import files_of

        with ExitStack() as stack:
            if staged := _fetched(list(self.tensors)):
                method = quant_method({"quantization_config": self.quantization})
                opened = loader.open_staged(self.name, staged, method)
            elif not self.files:
                raise ConfigError(WEIGHTS_LOST)
            else:
                try:
                    opened = stack.enter_context(files_of(self.files)(loader))
                except ConfigError:
                    raise ConfigError(WEIGHTS_LOST) from None
            yield opened


@dataclass(frozen=True, slots=True)
class StagedAdapter:
    id: str
    path: str
    weights: tuple["ray.ObjectRef[Any]", ...]  # its `LoraWeights`

    def fetch(self, target: ModelSpec) -> "LoraWeights":
        """If the staged copy is lost, it reads the files, if they are unchanged."""
        from engine.loader.lora import read_adapter

        fetched: list[LoraWeights] = _fetched(list(self.weights))
        adapter = fetched[0] if fetched else read_adapter(self.path, target.renames)
        if adapter.id != self.id:
            raise ConfigError(f"The adapter {self.path!r} has changed since it was loaded.")
        return adapter


@dataclass(frozen=True, slots=True)
class Staged:
    """What a rank needs besides the files that the server started with."""

    weights: StagedWeights | None = None
    adapters: Mapping[str, StagedAdapter] = field(default_factory=dict)  # by id

    def without_objects(self) -> "Staged":
        """What is left once the objects' owner has died."""
        adapters = {key: replace(each, weights=()) for key, each in self.adapters.items()}
        return Staged(self.weights and replace(self.weights, tensors=()), adapters)


async def staged_by(call: Any) -> tuple[tuple["ray.ObjectRef[Any]", ...], Any]:
    """Takes a rank's generator. Returns references to all but its last item, and that item's value."""
    *objects, last = [each async for each in call]
    return tuple(objects), await last  # If the generator has failed, its last item is the error.


def _fetched(objects: list["ray.ObjectRef[Any]"]) -> list[Any]:
    """The objects' values, or nothing if any is lost. Their arrays are views of shared memory."""
    try:
        return ray.get(objects)
    except ray.exceptions.ObjectLostError:
        return []
