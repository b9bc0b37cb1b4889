"""What the check at a model's start decided: which kernels may run, and with which tiles."""

from dataclasses import dataclass, field
from enum import StrEnum

from engine.cuda.tiles import Tile


class Kernel(StrEnum):
    """The kernels that are checked together, and replaced together by their torch definition."""

    MATMUL = "matmul"
    QUANTISED_MATMUL = "quantised matmul"
    NORM = "norm"
    ACTIVATION = "activation"
    ATTENTION = "attention"  # with RoPE and the writes to the caches
    LINEAR_ATTENTION = "linear attention"
    EXPERTS = "mixture-of-experts"
    LORA = "LoRA"
    ROUND = "round"  # a resident round's inputs, its walk down the trees, and its moves of KV


@dataclass(slots=True)
class KernelChoices:
    """All layers of one model share this. It must not change once the model has served a token."""

    faults: dict[Kernel, str] = field(default_factory=dict)  # a sentence for each kernel that must not run
    tiles: dict[tuple[str, int], Tile] = field(default_factory=dict)  # by a layer's signature and row class

    def allows(self, kernel: Kernel) -> bool:
        return kernel not in self.faults
