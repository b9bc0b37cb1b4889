"""Opens a head's checkpoint, and the target's checkpoint for the embedding and LM head that they share."""

from dataclasses import replace

from engine.loader.gguf.model import find_gguf
from engine.loader.tensor_files import open_tensors
from engine.model.spec import ModelSpec
from engine.native.loading import ModelLoader
from engine.nn.weights import WeightLoader

# These patterns map the embedding and LM head of targets that only vLLM runs to the usual names.
_RENAMES = (
    (r"^(backbone\.|model\.|transformer\.)?(embed|wte|(word_|tok_)?embeddings)\.", "model.embed_tokens."),
    (r"^(model\.lm_head|output|head)\.", "lm_head."),
)


def open_head(loader: ModelLoader, spec: ModelSpec, other_files: tuple[str, ...] = ()) -> WeightLoader:
    own = open_tensors(spec.name, loader.dtype, other_files, spec.renames)
    return loader.reading(spec, loader.overlaid(spec, own))


def open_target(loader: ModelLoader, spec: ModelSpec) -> WeightLoader:
    if find_gguf(spec.name):
        return loader.open(spec)
    return open_head(loader, replace(spec, renames=_RENAMES), ("consolidated.safetensors",))
