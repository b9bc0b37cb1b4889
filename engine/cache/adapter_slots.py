"""Allocates the device's few slots for LoRA adapters to the adapters of running requests."""

from collections import Counter
from collections.abc import Sequence


class AdapterSlots:
    """An adapter keeps its slot while a running request uses it, and then until another adapter needs it."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._slots: dict[str, int] = {}  # by adapter, with the least recently used first
        self._users: Counter[str] = Counter()
        self.to_load: dict[int, str] = {}  # the slots whose weights must be copied in before the next pass

    def has_room(self, adapter: str, released: Sequence[str] = ()) -> bool:
        """Whether the adapter could have a slot, if requests with the `released` adapters ended first."""
        if not adapter:  # The base model needs none.
            return True
        users = self._users - Counter(released)
        return adapter in users or len(users) < self._count

    def acquire(self, adapter: str) -> int:
        if (slot := self._slots.pop(adapter, None)) is None:
            unused = (each for each in self._slots if each not in self._users)
            slot = len(self._slots) if len(self._slots) < self._count else self._slots.pop(next(unused))
            self.to_load[slot] = adapter
        self._slots[adapter] = slot
        self._users[adapter] += 1
        return slot

    def release(self, adapter: str) -> None:
        if adapter:
            self._users -= Counter([adapter])
