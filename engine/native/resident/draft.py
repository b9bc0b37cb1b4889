"""A drafter's half of a resident round, and the host's books of its batch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine.cache.block_pool import BlockPool
from engine.contracts import ShapedDraft
from engine.device.memory import to_device
from engine.lookahead import lookahead_of
from engine.native.resident.batch import Member, RecentlyUsed, ResidentBatch
from engine.native.resident.draft_model import ResidentModel
from engine.native.resident.passes import DraftPasses
from engine.tree_shape import TreeShape

FetchStates = Callable[[Mapping[str, range]], Mapping[str, torch.Tensor]]


class DraftProgram:
    """Fills in the tokens of a batch's trees. It is kept and opened again for other requests.

    The draft's KV for accepted nodes is never moved. The first pass runs all the tokens that a round can
    accept again. For a draft model's chain it runs only the last two, since the nodes are in place. A head
    runs them all in any case, now with the target's hidden states.
    """

    def __init__(self, model: ResidentModel, size: int, shape: TreeShape, guesses: int = 0) -> None:
        self.model, self.shape, self.graphs = model, shape, RecentlyUsed()
        decoder, is_head = model.decoder, bool(model.aux_layers)
        ahead = lookahead_of(shape, guesses) if guesses else None
        window = 2 if shape.is_chain and not is_head else shape.depth + 1
        slots = model.block_size or len(set((ahead or shape).parents))
        self.batch = batch = ResidentBatch(decoder, size, window, shape.depth, slots, skipped=int(is_head))
        self.passes = DraftPasses(model, batch, shape.parents, shape.ranks)
        self.passes_ahead = (
            DraftPasses(model, batch, ahead.parents, ahead.ranks, len(shape)) if ahead else None
        )
        # The counts come first and then the tokens, so that one upload leaves both contiguous.
        self._verdicts = torch.zeros(size * (shape.depth + 2), dtype=torch.long, device=decoder.device)
        self._counts, self._tokens = self._verdicts[:size], self._verdicts[size:].view(size, -1)

    @functools.cached_property
    def states(self) -> torch.Tensor | None:
        """For a head that is not fused with its target: the target's states in the window."""
        batch, width = self.batch, self.model.states_width
        size = batch.size, batch.window, width
        return torch.zeros(size, dtype=batch.decoder.dtype, device=batch.decoder.device) if width else None

    def open(self, members: Sequence[Member], pool: BlockPool) -> bool:
        if fits := self.batch.open(members, pool):
            for passes in filter(None, (self.passes, self.passes_ahead)):
                passes.open()
        return fits

    def advance(self, tokens: torch.Tensor, counts: torch.Tensor) -> None:
        """Runs on the device. The target may have a few more tokens, which the last known one stands for."""
        self.batch.advance(tokens.clamp_max(self.batch.decoder.spec.vocab_size - 1), counts)

    def apply(self, verdicts: NDArray[np.int32]) -> None:
        """Advances by these verdicts, each a count and its tokens."""
        self._upload(verdicts)
        self.batch.advance(self._tokens, self._counts)

    def launch(self, passes: DraftPasses, verdicts: NDArray[np.int32]) -> Callable[[], list[NDArray[Any]]]:
        """Queues the passes after these verdicts. Returns the wait for them."""

        def work() -> None:
            self.batch.advance(self._tokens, self._counts)
            passes.run(self.states)

        decoder = self.batch.decoder
        self._upload(verdicts)
        self.graphs.take((passes, self.batch.graph_key), lambda: decoder.replayable(work))()
        return decoder.sampler.start_fetch([passes.nodes])

    def _upload(self, verdicts: NDArray[np.int32]) -> None:
        padded, size = np.zeros(len(self._verdicts), np.int64), self.batch.size
        padded[: len(verdicts)] = verdicts[:, 0]
        tokens = np.minimum(verdicts[:, 1:], self.batch.decoder.spec.vocab_size - 1)
        padded[size : size + tokens.size] = tokens.ravel()
        self._verdicts.copy_(to_device(padded, self._verdicts.device))


class OpenDraft:
    """The `ResidentDraft` of a drafter: an open `DraftProgram`, and the host's books of its requests."""

    def __init__(
        self,
        program: DraftProgram,
        ids: Sequence[str],
        costs: Callable[[float], float],
        fetch_states: FetchStates,
        on_leave: Callable[[Sequence[str]], None],
    ) -> None:
        """`costs` is the usual time of a pass by its rows. `on_leave` is told who has been handed back."""
        self.program, self._rows = program, {request_id: row for row, request_id in enumerate(ids)}
        self._costs, self._fetch_states, self._on_leave = costs, fetch_states, on_leave
        self._pass_costs = [(rows, costs(rows)) for rows in program.passes.rows]
        self._prefills: list[tuple[int, float]] = []
        self._prefill_seconds = 0.0
        self._fetched_ends = [0] * len(ids)  # by row: the position after the last state that a head has
        self._has_room, self._vocab_size = True, program.batch.decoder.spec.vocab_size
        self._no_verdicts = np.zeros((len(ids), program.shape.depth + 2), np.int32)
        # The latest verdicts stay in each of these until the device, or the host, has taken them.
        self._for_device = self._for_host = self._no_verdicts

    @property
    def usual_seconds(self) -> float:
        """Of a draft's own passes, without any prefill before them."""
        return sum([cost for _, cost in self._pass_costs])

    def note_prefill(self, rows: int, seconds: float) -> None:
        """Counts a pass that was launched just before the batch opened as part of the first draft."""
        self._prefills, self._prefill_seconds = [(rows, self._costs(rows))], seconds

    def advance(self, verdicts: NDArray[np.int32]) -> None:
        self.settle()
        if verdicts.shape != self._no_verdicts.shape or verdicts.min() < 0:
            raise ValueError("The verdicts do not fit the batch.")
        self._for_device = self._for_host = verdicts

    @torch.inference_mode()
    def draft(self, verifying: NDArray[np.int32] | None = None) -> ShapedDraft | None:
        began, program = perf_counter() - self._prefill_seconds, self.program
        if not (self.has_room and self._load_states()):
            self.close()
            return None
        passes, verdicts, self._for_device = program.passes, self._for_device, self._no_verdicts
        if verifying is not None:
            if not program.passes_ahead or verifying.shape != (len(verdicts), len(program.shape)):
                raise ValueError("The trees do not fit the batch.")
            (passes := program.passes_ahead).give(verifying)
        nodes = program.launch(passes, verdicts)()[0][: len(verdicts)].astype(np.int32)
        return nodes, self.split(perf_counter() - began) if verifying is None else []

    @torch.inference_mode()
    def settle(self) -> None:
        if self._rows and self._for_host is not self._no_verdicts:
            verdicts, self._for_host = self._for_host.tolist(), self._no_verdicts
            self.book([own[1 : 1 + own[0]] for own in verdicts], self._for_device is self._no_verdicts)

    def flush(self) -> None:
        """Gives the device and the host the latest verdicts, so that fused rounds can follow."""
        verdicts, self._for_device = self._for_device, self._no_verdicts
        if verdicts is not self._no_verdicts:
            self.program.apply(verdicts)
        self.settle()

    def book(self, tokens: Sequence[Sequence[int]], counted: bool = True) -> bool:
        """Gives the host a round's tokens by row. Returns whether there is room for further rounds."""
        last = self._vocab_size - 1
        known = [own if max(own, default=0) <= last else [min(t, last) for t in own] for own in tokens]
        self.program.batch.append(known, counted)
        self._has_room = self._has_room and counted and self.program.batch.reserve()
        return self.has_room

    @property
    def has_room(self) -> bool:
        return bool(self._rows) and self._has_room

    def split(self, seconds: float) -> list[tuple[int, float]]:
        """Splits the time of a draft among its passes, in proportion to their usual costs."""
        passes = [*self._prefills, *self._pass_costs]
        whole = sum([cost for _, cost in passes])
        self._prefills, self._prefill_seconds = [], 0.0
        return [(rows, seconds * cost / whole) for rows, cost in passes]

    def split_fused(self, seconds: float) -> list[tuple[int, float]]:
        """As `split`, for a time that leaves out the prefill. That is taken to be as much slower as usual."""
        prefill = sum([cost for _, cost in self._prefills])
        return self.split(seconds * (1 + prefill / self.usual_seconds))

    @torch.inference_mode()
    def remove(self, ids: Sequence[str]) -> None:
        if len(ids) == len(self._rows):
            return self.close()
        self.program.batch.remove([self._rows.pop(request_id) for request_id in ids])
        self._on_leave(ids)

    def close(self) -> None:
        if self._rows:
            self.settle()
            ids, self._rows = list(self._rows), {}
            self.program.batch.close()
            self._on_leave(ids)

    def _load_states(self) -> bool:
        """Moves a head's window on, and fetches its new states. Returns False if the target gives none."""
        states, members = self.program.states, self.program.batch.members
        if states is None:
            return True
        (size, window, _), new, wanted = states.shape, self._for_host[:, 0].tolist(), {}
        for request_id, row in self._rows.items():
            end = len(members[row].tokens) + new[row]
            if own := range(max(self._fetched_ends[row], end - window), end):
                wanted[request_id] = own
        if not (fetched := self._fetch_states(wanted)):  # A request that was just dropped may be left out.
            return not wanted
        # The new rows follow the old windows in one tensor, from which each request's window is gathered.
        index, first = np.arange(size * window).reshape(size, window), size * window
        for request_id in fetched:
            row, count = self._rows[request_id], len(wanted[request_id])
            index[row] = [*index[row, count:], *range(first, first + count)]
            self._fetched_ends[row], first = wanted[request_id].stop, first + count
        states[:] = torch.cat([states.flatten(0, 1), *fetched.values()])[to_device(index, states.device)]
        return True
