"""What each kind of layer keeps, and how a model's memory for caches is divided between the kinds."""

from dataclasses import dataclass, replace

from engine.cache.block_table import BLOCK_TOKENS, blocks_for
from engine.cache.state_slots import RING_TOKENS, SNAPSHOTS_PER_SEQUENCE
from engine.cache.window_pages import pages_per_sequence
from engine.model.kinds import PagedCacheSpec, RecurrentSpec
from engine.model.spec import ModelSpec, Runtime

# If memory is short, blocks and sliding layers' pages run out together when requests are this many windows
# long. A greater number suits longer requests, and holds fewer that are shorter than a window.
_USUAL_WINDOWS = 8
_MOST_RECURRENT_SHARE = 0.4  # of the memory for caches


def paged_layers(spec: ModelSpec, ranks: int) -> dict[int, PagedCacheSpec]:
    cached = (layer[0].kind.cached(ranks) for layer in spec.layers)
    return {index: each for index, each in enumerate(cached) if isinstance(each, PagedCacheSpec)}


def recurrent_layers(spec: ModelSpec, ranks: int) -> dict[int, RecurrentSpec]:
    cached = (layer[0].kind.cached(ranks) for layer in spec.layers)
    return {index: each for index, each in enumerate(cached) if isinstance(each, RecurrentSpec)}


@dataclass(frozen=True, slots=True)
class CacheCosts:
    """The bytes that one rank's caches take."""

    token_bytes: int  # in the layers with full attention, and in the hidden states for heads
    window_token_bytes: int  # in the sliding layers
    window: int  # the longest of the sliding layers', or 0
    sequence_bytes: int  # in the recurrent layers: a state, its ring and its snapshots
    max_model_len: int
    runtime: Runtime

    @classmethod
    def of(cls, spec: ModelSpec, runtime: Runtime, ranks: int, itemsize: int) -> "CacheCosts":
        layers = paged_layers(spec, ranks).values()
        full, sliding = (
            sum(each.numbers for each in layers if bool(each.window) == b) for b in (False, True)
        )
        snapshots = SNAPSHOTS_PER_SEQUENCE * runtime.enable_prefix_caching
        return cls(
            (full + len(runtime.aux_layers) * spec.width) * itemsize,
            sliding * itemsize,
            max((each.window for each in layers), default=0),
            sum(
                4 * (1 + snapshots) * each.state
                + (RING_TOKENS * each.row + snapshots * each.history * each.channels) * itemsize
                for each in recurrent_layers(spec, ranks).values()
            ),
            spec.max_model_len,
            runtime,
        )

    def sequences(self, room: float) -> int:
        """How many sequences can run at once. A recurrent state is as large as thousands of tokens' KV."""
        most = self.runtime.max_num_seqs
        fitting = int(_MOST_RECURRENT_SHARE * room) // self.sequence_bytes if self.sequence_bytes else most
        return max(1, min(most, fitting))

    def for_sequences(self, count: int) -> "CacheCosts":
        return replace(self, runtime=replace(self.runtime, max_num_seqs=count))

    @property
    def recurrent_bytes(self) -> int:
        """There are snapshots for one sequence more than can run."""
        return (1 + self.runtime.max_num_seqs) * self.sequence_bytes

    def window_pages(self, blocks: int) -> int:
        """The pages that a full batch can use. It is `blocks` if sliding layers would save nothing."""
        return min(blocks, self._pages_for(self.runtime.max_num_seqs)) if self.window else blocks

    def divide(self, room: int) -> tuple[int, int]:
        """Returns the blocks and the pages of sliding layers that fit in `room` bytes."""
        block_bytes, page_bytes = (
            BLOCK_TOKENS * each for each in (self.token_bytes, self.window_token_bytes)
        )
        most = self.runtime.max_num_seqs * blocks_for(self.max_model_len)
        alike = min(most, room // max(1, block_bytes + page_bytes))
        if not self.window or alike <= self._pages_for(1):
            return alike, alike
        usual, own = blocks_for(min(self.max_model_len, _USUAL_WINDOWS * self.window)), self._own_pages
        sequences = min(self.runtime.max_num_seqs, room // (usual * block_bytes + own * page_bytes))
        pages = min(alike, self._pages_for(sequences))
        return (min(most, (room - pages * page_bytes) // block_bytes) if block_bytes else most), pages

    @property
    def _own_pages(self) -> int:
        return pages_per_sequence(self.window)

    def _pages_for(self, sequences: int) -> int:
        """Besides each sequence's pages, there are a pass's prefill and one cached prefix's window."""
        return (max(1, sequences) + 1) * self._own_pages + blocks_for(self.runtime.max_num_batched_tokens)
