"""What one sequence holds of the caches, and the maps through which kernels find a block's other parts."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

BLOCK_TOKENS = 32
NO_ADAPTER = -1  # the LoRA slot of a sequence that the base model serves


def blocks_for(slots: int) -> int:
    return -(-slots // BLOCK_TOKENS)


@dataclass(slots=True)
class BlockTable:
    """One sequence's KV blocks. The first `computed` slots are final, and later slots hold draft tokens."""

    salt: str = ""
    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    published: int = 0  # leading blocks that have been offered to the prefix cache
    digests: list[bytes] = field(default_factory=list)  # the prefix hash at each block's end
    resumed: int = 0  # the leading blocks that came from the prefix cache
    fork: int = 0  # the block at which the prompt leaves the longest cached prefix
    last_prompt_block: int = 0
    window: range = range(0)  # the indices of the blocks whose pages of sliding layers the sequence holds
    lora_slot: int = NO_ADAPTER  # where the weights of its adapter are, while it runs
    sequence: int | None = None  # the index of its recurrent state
    pending_snapshots: dict[int, int] = field(default_factory=dict)  # by the index of the block they enter
    latest_snapshot: bytes | None = None  # the digest of the last snapshot that it took within its answer

    @property
    def resume_points(self) -> tuple[int, int, int]:
        """The blocks at whose start later prompts are likely to resume, for sliding and recurrent layers.

        A chat's next turn may lack the last tokens of this prompt, since templates drop `<think>` from
        history. So one point is a block before the prompt's end.
        """
        return self.fork, self.last_prompt_block - 1, self.last_prompt_block

    def digest(self, index: int, tokens: Sequence[int]) -> bytes:
        while len(self.digests) <= index:
            start = len(self.digests) * BLOCK_TOKENS
            before = self.digests[-1] if self.digests else hashlib.sha256(self.salt.encode()).digest()
            content = array("i", tokens[start : start + BLOCK_TOKENS]).tobytes()
            self.digests.append(hashlib.sha256(before + content).digest())
        return self.digests[index]


class BlockMap:
    """A number for each block. The device's copy follows it just before the next pass."""

    def __init__(self, values: Sequence[int]) -> None:
        self._values = list(values)
        self.changes: dict[int, int] = {}  # what the device's copy lacks

    def __getitem__(self, block: int) -> int:
        return self._values[block]

    def __setitem__(self, block: int, value: int) -> None:
        if self._values[block] != value:
            self._values[block] = self.changes[block] = value
