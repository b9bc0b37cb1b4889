"""A draft model's half of a resident round: one pass for each level of the shape, with no wait between."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch
from numpy.typing import NDArray

from engine.cache.batch import UniformRows
from engine.cache.block_pool import BlockPool
from engine.device.memory import to_device
from engine.native.resident.batch import Member, NodeSampler, RecentlyUsed, ResidentBatch
from engine.nn.decoder import Decoder, UniformPass
from engine.tree import ROOT
from engine.tree_shape import WIDEST, TreeShape


@dataclass(frozen=True, slots=True)
class _Level:
    forward: UniformPass
    sample: NodeSampler
    expanded: torch.Tensor | None  # the nodes that the pass runs, or None for the last committed tokens
    children: slice  # the nodes that it gives tokens to
    picks: torch.Tensor  # where each child is among the expanded nodes' best tokens


class DraftProgram:
    """Fills in the tokens of a batch's trees. It is kept and opened again for other requests.

    The draft's KV for accepted nodes is never moved. The first pass runs all the tokens that a round can
    accept again, or for a chain only the last two, since a chain's nodes are in place.
    """

    def __init__(self, decoder: Decoder, size: int, shape: TreeShape) -> None:
        window, device = 2 if shape.is_chain else shape.depth + 1, decoder.device
        self.batch, self.shape = ResidentBatch(decoder, size, shape, window), shape
        self.nodes = torch.zeros(size, len(shape), dtype=torch.long, device=device)
        self.pass_rows: list[int] = []
        self._count = WIDEST if any(shape.ranks) else 1
        self._verdicts = torch.zeros(size, shape.depth + 2, dtype=torch.long, device=device)
        self.graphs = RecentlyUsed()
        inner = sorted(set(shape.parents) - {ROOT})  # Only the nodes with children take KV slots.
        parents = tuple([ROOT if shape.parents[n] == ROOT else inner.index(shape.parents[n]) for n in inner])
        self._levels = []
        for depth in range(1, shape.depth + 1):
            children = [node for node, own in enumerate(shape.depths) if own == depth]
            expanded = sorted({shape.parents[node] for node in children})
            rows = UniformRows(window, num_logits=1)
            if depth > 1:
                first = inner.index(expanded[0])
                rows = UniformRows(0, parents[: first + len(expanded)], first, len(expanded))
            picks = [expanded.index(shape.parents[n]) * self._count + shape.ranks[n] for n in children]
            level = _Level(
                decoder.uniform_pass(rows, size, self.batch.tables.shape[1]),
                NodeSampler(self.batch, shape, expanded),
                to_device(expanded, device) if depth > 1 else None,
                slice(children[0], children[-1] + 1),
                to_device(picks, device),
            )
            self._levels.append(level)
            self.pass_rows.append(size * len(rows))

    def open(self, members: Sequence[Member], pool: BlockPool) -> bool:
        if fits := self.batch.open(members, pool):
            for level in self._levels:
                level.sample.open()
        return fits

    def draft(self) -> torch.Tensor:
        """Runs on the device. Returns the trees' tokens, [requests, nodes]."""
        batch = self.batch
        for level in self._levels:
            tokens = batch.last if level.expanded is None else self.nodes.index_select(1, level.expanded)
            best, _ = level.sample(
                level.forward(tokens, batch.lengths, batch.tables), self.nodes, self._count
            )
            self.nodes[:, level.children] = best if self._count == 1 else best.index_select(1, level.picks)
        return self.nodes

    def advance(self, tokens: torch.Tensor, counts: torch.Tensor) -> None:
        """Runs on the device. The target may have a few more tokens, which the last known one stands for."""
        self.batch.advance(tokens.clamp_max(self.batch.decoder.spec.vocab_size - 1), counts)

    def launch(self, verdicts: NDArray[np.int32]) -> None:
        """Queues a draft after these verdicts, each a count and then its tokens."""

        def work() -> None:
            self.advance(self._verdicts[:, 1:], self._verdicts[:, 0].contiguous())
            self.draft()

        decoder = self.batch.decoder
        padded = np.zeros(self._verdicts.shape, np.int64)
        padded[: len(verdicts)] = verdicts
        self._verdicts[:] = to_device(padded, decoder.device)
        self.graphs.take(self.batch.graph_key, lambda: decoder.replayable(work))()


class OpenDraft:
    """The `ResidentDraft` of a drafter: an open `DraftProgram`, and the host's books of its requests."""

    def __init__(
        self, program: DraftProgram, costs: Callable[[float], float], on_close: Callable[[], None]
    ) -> None:
        """`costs` is the usual time of a pass by its rows."""
        self.program, self.is_open, self._on_close = program, True, on_close
        self.pass_costs = [(rows, costs(rows)) for rows in program.pass_rows]
        self._has_room, self._vocab_size = True, program.batch.decoder.spec.vocab_size
        self._requests = len(program.batch.members)
        self._verdicts = np.zeros((self._requests, program.shape.depth + 2), np.int32)
        self._unbooked = self._launched = False  # both of `_verdicts`

    def advance(self, verdicts: NDArray[np.int32]) -> None:
        self.settle()
        if verdicts.shape != self._verdicts.shape or verdicts.min() < 0:
            raise ValueError("The verdicts do not fit the batch.")
        self._verdicts, self._unbooked, self._launched = verdicts, True, False

    @torch.inference_mode()
    def draft(self) -> tuple[NDArray[np.int32], Sequence[tuple[int, float]]] | None:
        if not (self.is_open and self._has_room):
            self.close()
            return None
        began, program = perf_counter(), self.program
        program.launch(self._verdicts)
        self._launched = True
        (nodes,) = program.batch.decoder.sampler.fetch([program.nodes])
        return nodes[: self._requests].astype(np.int32), self.split(perf_counter() - began)

    @torch.inference_mode()
    def settle(self) -> None:
        if self.is_open and self._unbooked:
            self._unbooked = False
            self.book([own[1 : 1 + own[0]] for own in self._verdicts.tolist()], self._launched)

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
