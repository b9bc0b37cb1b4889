"""Ties a request's state in a sampler to the request's life. The scheduler holds it, so it needs no torch."""

from typing import Any

MAX_NOISE_POSITIONS = 480  # A slot holds noise keys for at most this many positions past the end of its text.


class SlotLease:
    """One request's claim on a slot of a sampler's tables, which is taken when the request is first sampled.

    The slot is a cache of the request's text, which may only grow. It is given back by `release`, or when the
    last reference to the lease goes, and a released lease takes a new slot if it is used again.
    """

    __slots__ = ("counted", "keyed", "needs", "owner", "slot", "taken")

    def __init__(self) -> None:
        self.owner: Any = None  # the tables that the slot belongs to
        self.slot = 0
        self.needs = 0  # the steps of sampling that the request needs
        self.counted = 0  # how many tokens of the text are in the penalty state
        self.keyed = 0  # the first position that has no noise key yet
        self.taken: list[tuple[list[int], int]] = []  # each index that it holds, after that index's free list

    def mark_counted(self, length: int) -> None:
        """Notes that `Sampler.commit` has counted the text's first `length` tokens on the device."""
        self.counted = length

    def release(self) -> None:
        self.owner = None
        while self.taken:
            free, index = self.taken.pop()
            free.append(index)

    __del__ = release
