"""Chooses a replica by its load and by how much of the prompt it has probably cached."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

from engine.cache.block_table import BLOCK_TOKENS

Replica = TypeVar("Replica", bound=Hashable)

_TOKENS_PER_REQUEST = 128  # a request under way weighs as much as a prefill of this length
_REMEMBERED_BLOCKS = 1 << 16


class PrefixAffinity(Generic[Replica]):
    """Prefix-aware routing in the ingress. It remembers which prompt blocks it sent to which replica."""

    def __init__(self) -> None:
        self._sent: OrderedDict[tuple[Replica, int], None] = OrderedDict()

    def rank(self, prompt: Sequence[int], loads: Mapping[Replica, int]) -> list[Replica]:
        """Returns the replicas, best first, and records the prompt as sent to the best one."""
        prefixes = [0]
        for end in range(BLOCK_TOKENS, len(prompt), BLOCK_TOKENS):
            prefixes.append(hash((prefixes[-1], *prompt[end - BLOCK_TOKENS : end])))

        def cost(replica: Replica) -> int:
            cached = sum((replica, prefix) in self._sent for prefix in prefixes[1:])
            return loads[replica] * _TOKENS_PER_REQUEST - cached * BLOCK_TOKENS

        ranked = sorted(loads, key=cost)
        for prefix in reversed(prefixes[1:]):
            self._sent[ranked[0], prefix] = None
            self._sent.move_to_end((ranked[0], prefix))
        while len(self._sent) > _REMEMBERED_BLOCKS:
            self._sent.popitem(last=False)
        return ranked
