"""Describes the multi-token prediction (MTP) layer that a family's checkpoints include."""

from dataclasses import dataclass

from engine.model.kinds import LayerSpec


@dataclass(frozen=True, slots=True)
class MtpNames:
    """The prefixes of an MTP layer's weight names. A checkpoint may leave out `embedding` and `head`."""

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
    implied: bool = False  # whether the layer exists even if the config states no count of MTP layers
