"""The DFlash model. Every layer computes the context's keys and values from the target's hidden states."""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import torch

from engine.cache.batch import Span
from engine.errors import ConfigError
from engine.loader import hub
from engine.model.spec import DraftSpec, ModelSpec, Runtime
from engine.native.loading import ModelLoader
from engine.nn.decoder import Decoder
from engine.nn.weights import Layer, Weights
from proposers.heads.checkpoints import open_head, open_target
from proposers.heads.vocabulary import DraftLMHead, embedding

_MASK_FILE = "mask_embedding.pt"


class DFlashHead:
    """Drafts a whole block in one pass, from the last token followed by mask tokens."""

    def __init__(self, spec: DraftSpec, runtime: Runtime) -> None:
        settings, causal = spec.settings, spec.settings["causal"]
        mixed = len(set(causal)) > 1
        loader = ModelLoader(spec.model, replace(runtime, cuda_graphs=False) if mixed else runtime)
        own, target = open_head(loader, spec.model), open_target(loader, spec.target)
        self.block_size: int = settings["block_size"]
        self._mask: int = settings["mask"]
        self._depth = self.block_size - (not settings["from_anchor"])
        self._fc = own.linear("fc", spec.model.width, len(spec.aux_layers) * spec.target.width)
        self._norm = own.norm("hidden_norm")
        self._vocabulary = DraftLMHead.load(own, target, settings["reduced"], settings["logit_scale"])
        table = embedding(own, target, "embed_tokens.weight", self._mask + 1)
        if (learned := _mask_embedding(spec.model)) is not None:
            table[self._mask] = learned
        layers = [own.layer(f"layers.{index}", index) for index in range(spec.model.layer_count)]
        self.decoder = loader.decoder(Weights(table, layers, own.norm("norm"), self._vocabulary.head))
        # A pass is causal or not as a whole, so each run of layers of one kind is a separate pass.
        self._stages = [
            (kind, _stage(self.decoder, [layer for _, layer in run], runtime) if mixed else self.decoder)
            for kind, run in groupby(zip(causal, layers, strict=True), lambda pair: pair[0])
        ]

    def write_kv(self, spans: Sequence[Span], states: torch.Tensor) -> None:
        self.decoder.write_kv(self.decoder.norm(self._fc(states), self._norm), spans)

    def forward(self, requests: Sequence[tuple[int, Sequence[int], int]]) -> torch.Tensor:
        """Takes each request's last token, KV blocks and context length. Returns [requests, depth, vocab]."""
        size, x = self.block_size, None
        for causal, stage in self._stages:
            wanted = self._depth if stage is self._stages[-1][1] else 0
            spans = [
                Span([last, *[self._mask] * (size - 1)], blocks, start, start + size, (), wanted, causal)
                for last, blocks, start in requests
            ]
            result = stage.run(self.decoder.embed(spans) if x is None else x, spans)
            x = result.residual
        return self._vocabulary.to_target_vocab(result.logits).reshape(len(requests), self._depth, -1)


def _stage(whole: Decoder, layers: list[Layer], runtime: Runtime) -> Decoder:
    """A decoder that runs only `layers`, and shares the KV cache of `whole`."""
    parts = whole.spec, replace(whole.weights, layers=layers), whole.cache, whole.shard
    if whole.device.type != "cuda":
        return Decoder(*parts)
    from engine.cuda.decoder import cuda_decoder  # This import needs Triton.

    return cuda_decoder(*parts, runtime)


def _mask_embedding(spec: ModelSpec) -> torch.Tensor | None:
    """Some heads have learned the mask's embedding, and keep it in a file of its own."""
    if not (path := hub.locate(spec.name, [_MASK_FILE]) / _MASK_FILE).exists():
        return None
    try:
        stored = torch.load(path, "cpu", weights_only=True)
        vector: torch.Tensor = stored["embedding"] if isinstance(stored, dict) else stored
        return vector.reshape(spec.width)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, AttributeError):
        raise ConfigError(
            f"The {_MASK_FILE} of {spec.name!r} holds no embedding of width {spec.width}."
        ) from None
