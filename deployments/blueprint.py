"""A checked configuration, with everything resolved that the roles need in order to start."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from tokenizers import Tokenizer

from engine.model.spec import ModelSpec, Runtime
from proposers.options import Hardware


@dataclass(frozen=True, slots=True)
class Blueprint:
    instance: str  # tells this deployment's statistics from those of any other
    served_model_name: str
    spec: ModelSpec
    runtime: Runtime
    hardware: Hardware
    tensor_parallel_size: int
    num_replicas: int
    max_waiting_requests: int
    packed_tokenizer: bytes
    draft_specs: Mapping[str, ModelSpec]  # of the configured drafts, by their options as JSON

    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(zlib.decompress(self.packed_tokenizer).decode())
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


def pack_tokenizer(tokenizer: Tokenizer) -> bytes:
    return zlib.compress(tokenizer.to_str().encode(), 1)
