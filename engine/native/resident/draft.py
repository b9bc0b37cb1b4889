"""A draft model's half of a resident round, and the host's books of its batch."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine.cache.block_pool import BlockPool
from engine.contracts import ShapedDraft
from engine.device.memory import to_device
from engine.native.resident.batch import Member, RecentlyUsed, ResidentBatch
from engine.native.resident.lookahead import Lookahead
from engine.native.resident.passes import DraftPasses
from engine.nn.decoder import Decoder
from engine.tree_shape import TreeShape


class DraftProgram:
    """Fills in the tokens of a batch's trees. It is kept and opened again for other requests.

    The draft's KV for accepted nodes is never moved. The first pass runs all the tokens that a round can
    accept again, or for a chain only the last two, since a chain's nodes are in place.
    """

    def __init__(self, decoder: Decoder, size: int, shape: TreeShape, ahead: bool = False) -> None:
        self.shape, self.graphs, self.lookahead = shape, RecentlyUsed(), Lookahead(shape) if ahead else None
        window, slots = 2 if shape.is_chain else shape.depth + 1, len(set((self.lookahead or shape).parents))
        self.batch = batch = ResidentBatch(decoder, size, window, shape.depth, slots)
        self.passes = DraftPasses(batch, shape.parents, shape.ranks)
        self.passes_ahead = None
        if self.lookahead:
            self.passes_ahead = DraftPasses(batch, self.lookahead.parents, self.lookahead.ranks, len(shape))
        self._verdicts = torch.zeros(size, shape.depth + 2, dtype=torch.long, device=decoder.device)

    def open(self, members: Sequence[Member], pool: BlockPool) -> bool:
        if fits := self.batch.open(members, pool):
            for passes in filter(None, (self.passes, self.passes_ahead)):
                passes.open()
        return fits

    def advance(self, tokens: torch.Tensor, counts: torch.Tensor) -> None:
        """Runs on the device. The target may have a few more tokens, which the last known one stands for."""
        self.batch.advance(tokens.clamp_max(self.batch.decoder.spec.vocab_size - 1), counts)

    def launch(self, passes: DraftPasses, verdicts: NDArray[np.int32]) -> Callable[[], list[NDArray[Any]]]:
        """Queues the passes after these verdicts, each a count and its tokens. Returns the wait for them."""

        def work() -> None:
            self.advance(self._verdicts[:, 1:], self._verdicts[:, 0].contiguous())
            passes.run()

        decoder = self.batch.decoder
        self.write(self._verdicts, verdicts)
        self.graphs.take((passes, self.batch.graph_key), lambda: decoder.replayable(work))()
        return decoder.sampler.start_fetch([passes.nodes])

    def write(self, tensor: torch.Tensor, rows: NDArray[Any]) -> None:
        """Uploads a row for each request, and zeros for the padding."""
        padded = np.zeros(tensor.shape, np.int64)
        padded[: len(rows)] = rows
        tensor[:] = to_device(padded, tensor.device)


class OpenDraft:
    """The `ResidentDraft` of a drafter: an open `DraftProgram`, and the host's books of its requests."""

    def __init__(
        self, program: DraftProgram, costs: Callable[[float], float], on_close: Callable[[], None]
    ) -> None:
        """`costs` is the usual time of a pass by its rows."""
        self.program, self.is_open, self._on_close = program, True, on_close
        self.pass_costs = [(rows, costs(rows)) for rows in program.passes.rows]
        self._has_room, self._vocab_size = True, program.batch.decoder.spec.vocab_size
        self._no_verdicts = np.zeros((len(program.batch.members), program.shape.depth + 2), np.int32)
        # The latest verdicts stay in each of these until the device, or the host, has taken them.
        self._for_device = self._for_host = self._no_verdicts
        self._verifying: NDArray[Any] | None = None  # the trees from which to draft ahead
        self._ahead: Callable[[], list[NDArray[Any]]] | None = None

    def advance(self, verdicts: NDArray[np.int32]) -> None:
        self.settle()
        if verdicts.shape != self._no_verdicts.shape or verdicts.min() < 0:
            raise ValueError("The verdicts do not fit the batch.")
        self._for_device = self._for_host = verdicts

    @torch.inference_mode()
    def draft(self) -> ShapedDraft | None:
        if not (self.is_open and self._has_room):
            self.close()
            return None
        began, program, ahead, self._ahead = perf_counter(), self.program, self._ahead, None
        nodes, passes = None, []
        if ahead and program.lookahead:
            nodes = program.lookahead.find(ahead()[0], self._for_device)
        if nodes is None:
            nodes = self._launch(program.passes)()[0][: len(self._no_verdicts)]
            passes = self.split(perf_counter() - began)
        self._verifying = nodes
        return nodes.astype(np.int32), passes

    @torch.inference_mode()
    def settle(self) -> None:
        if not self.is_open:
            return
        trees, self._verifying, program = self._verifying, None, self.program
        if trees is not None and program.passes_ahead:
            program.write(program.passes_ahead.nodes[:, : len(program.shape)], trees)
            self._ahead = self._launch(program.passes_ahead)
        if self._for_host is not self._no_verdicts:
            verdicts, self._for_host = self._for_host.tolist(), self._no_verdicts
            self.book([own[1 : 1 + own[0]] for own in verdicts], self._for_device is self._no_verdicts)

    def book(self, tokens: Sequence[Sequence[int]], counted: bool = True) -> bool:
        """Gives the host a round's tokens. Returns whether there is room for further rounds."""
        last = self._vocab_size - 1
        known = [own if max(own, default=0) <= last else [min(t, last) for t in own] for own in tokens]
        self.program.batch.append(known, counted)
        self._has_room = self._has_room and counted and self.program.batch.reserve()
        return self._has_room

    def split(self, seconds: float) -> list[tuple[int, float]]:
        """Splits the time of a draft among its passes, in proportion to their usual costs."""
        whole = sum([cost for _, cost in self.pass_costs])
        return [(rows, seconds * cost / whole) for rows, cost in self.pass_costs]

    def close(self) -> None:
        if self.is_open:
            self.settle()
            self.is_open = False
            self.program.batch.close(self.program.batch.window)
            self._on_close()

    def _launch(self, passes: DraftPasses) -> Callable[[], list[NDArray[Any]]]:
        verdicts, self._for_device = self._for_device, self._no_verdicts
        return self.program.launch(passes, verdicts)
