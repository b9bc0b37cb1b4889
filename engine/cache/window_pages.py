"""Allocates the pages of sliding-window layers, which a sequence gives up as they leave its window.

A page holds one block's keys and values for all sliding layers. A block stays in its table without a page,
since the layers with full attention still read it. A cached prefix is of use only where the blocks of the
window before its end still have their pages.
"""

from collections import Counter, OrderedDict
from collections.abc import Container, Sequence

from engine.cache.block_table import BLOCK_TOKENS, BlockMap, BlockTable, blocks_for


def pages_per_sequence(window: int) -> int:
    """A window may begin and end inside a block, and a tree may reach into one more."""
    return blocks_for(window) + 2


class WindowPages:
    """Counts references to pages by their blocks. Pages of cached blocks are kept until room is needed."""

    def __init__(self, size: int, window: int, page_of: BlockMap) -> None:
        self.size, self._window, self._page_of = size, window, page_of
        self._ref_counts: dict[int, int] = {}  # for each block that has a page
        self._empty = list(reversed(range(size)))
        self._reusable: OrderedDict[int, None] = OrderedDict()  # blocks whose pages are evicted in this order

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._reusable)

    def __contains__(self, block: int) -> bool:
        return block in self._ref_counts

    def resumable(self, prefix: Sequence[int]) -> list[bool]:
        """For each length in blocks, from 0 to the whole prefix's, whether a sequence can start there."""
        result, first_paged = [True], 0
        for length, block in enumerate(prefix, 1):
            first_paged = first_paged if block in self else length
            result.append(first_paged <= self._first_in_window(length * BLOCK_TOKENS))
        return result

    def surely_fits(self, spare: int) -> bool:
        return self.free >= 2 * pages_per_sequence(self._window) + spare

    def fits(self, prefix: Sequence[int], blocks: int, spare: int, released: Sequence[BlockTable]) -> bool:
        """Whether `admit` would leave `spare` pages free, if these tables gave up theirs first."""
        given_up = Counter(other.blocks[index] for other in released for index in other.window)
        free = self.free + sum(self._ref_counts[block] == holders for block, holders in given_up.items())
        shared = prefix[self._first_in_window(len(prefix) * BLOCK_TOKENS) :]
        unheld = sum(self._ref_counts[block] == given_up[block] for block in shared)
        return unheld + min(blocks - len(prefix), pages_per_sequence(self._window)) + spare <= free

    def admit(self, table: BlockTable) -> None:
        """Shares the window before the cached prefix's end, and takes a window's worth of new pages."""
        table.window = range(self._first_in_window(table.computed), table.published)
        for index in table.window:
            self._reusable.pop(table.blocks[index], None)
            self._ref_counts[table.blocks[index]] += 1
        self.extend(table, min(len(table.blocks), table.published + pages_per_sequence(self._window)))

    def reach(self, table: BlockTable) -> int:
        """How many of the table's leading blocks could have had pages, if it took all that are free."""
        return table.window.stop + self.free

    def extend(self, table: BlockTable, end: int) -> None:
        """Gives pages to the table's blocks before the index `end`, which must be within its `reach`."""
        for block in table.blocks[table.window.stop : end]:
            if not self._empty:
                self.drop(next(iter(self._reusable)))
            self._page_of[block], self._ref_counts[block] = self._empty.pop(), 1
        table.window = range(table.window.start, max(end, table.window.stop))

    def slide(self, table: BlockTable, cached: Container[int]) -> None:
        """Gives up the pages that no token after the computed ones attends to."""
        start = self._first_in_window(table.computed)
        for index in range(table.window.start, start):
            is_likely = any(
                self._first_in_window(end * BLOCK_TOKENS) <= index < end for end in table.resume_points
            )
            self._release(table.blocks[index], cached, first_to_go=not is_likely)
        if start > table.window.start:
            table.window = range(start, table.window.stop)

    def truncate(self, table: BlockTable, end: int, cached: Container[int]) -> None:
        """Gives up the pages from the index `end` on."""
        for index in reversed(range(max(end, table.window.start), table.window.stop)):
            self._release(table.blocks[index], cached)
        table.window = range(min(end, table.window.start), min(end, table.window.stop))

    def drop(self, block: int) -> None:
        """Frees the page of a block that no sequence holds, if it has one."""
        if self._ref_counts.pop(block, None) is not None:
            self._reusable.pop(block, None)
            self._empty.append(self._page_of[block])

    def _first_in_window(self, computed: int) -> int:
        return max(0, computed - self._window) // BLOCK_TOKENS

    def _release(self, block: int, cached: Container[int], first_to_go: bool = False) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block] == 0 and block in cached:
            self._reusable[block] = None
            self._reusable.move_to_end(block, last=not first_to_go)
        elif self._ref_counts[block] == 0:
            self.drop(block)
