"""What a family says of the multi-token prediction layer that its checkpoints carry."""

from dataclasses import dataclass

from engine.model.kinds import LayerSpec


@dataclass(frozen=True, slots=True)
class MtpNames:
    """How the names of its weights begin. A checkpoint may leave out `embedding` and `head`."""

    layer: str
    embedding_norm: str
    state_norm: str
    mix: str
    norm: str
    embedding: str
    head: str


@dataclass(frozen=True, slots=True)
class Mtp:
    layer: LayerSpec
    names: MtpNames
    implied: bool = False  # whether a config that does not count its MTP layers has one
