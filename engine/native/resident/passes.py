"""A drafter's passes over one shape of tree, which follow each other on the device with no wait."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from engine.cache.batch import UniformRows
from engine.device.memory import to_device
from engine.lookahead import NO_TREE
from engine.native.resident.batch import NodeSampler, ResidentBatch
from engine.native.resident.draft_model import DraftForward, ResidentModel
from engine.tree import ROOT


@dataclass(frozen=True, slots=True)
class _Pass:
    forward: DraftForward
    sample: NodeSampler
    nodes: torch.Tensor  # those that the pass runs
    parents: torch.Tensor  # where each node's parent is among the nodes that the pass before has sampled
    children: torch.Tensor  # the part of all nodes that it gives tokens to
    count: int  # how many of each row's best tokens it needs
    picks: torch.Tensor  # [requests, children]: where each child is among those tokens
    takes_all: bool  # whether those tokens are the children, in order, as in a chain
    runs_all: bool  # whether its nodes are all the children of the pass before


class DraftPasses:
    """Fills in `nodes`, [requests, nodes]. The first pass runs the batch's window and any `given` nodes.

    Each later pass runs the nodes that got their tokens from the one before, so nodes must be in that order.
    """

    def __init__(
        self,
        model: ResidentModel,
        batch: ResidentBatch,
        parents: Sequence[int],
        ranks: Sequence[int],
        given: int = 0,
    ) -> None:
        self._batch, device = batch, batch.decoder.device
        self.nodes = torch.zeros(batch.size, len(parents), dtype=torch.long, device=device)
        self.rows: list[int] = []  # of each pass
        self._passes: list[_Pass] = []
        inner = sorted(set(parents) - {ROOT})  # Only the nodes with children take KV slots.
        slot_of = {node: slot for slot, node in enumerate([ROOT, *inner], ROOT)}
        slot_parents = tuple([slot_of[parents[node]] for node in inner])
        known, first_slot, sampled = range(given), 0, list[int]()
        while known.stop < len(parents):
            running = [node for node in inner if node in known]
            above = [sampled.index(parents[node]) for node in running if self._passes]
            runs_all, sampled = running == list(known), running if self._passes else [ROOT, *running]
            children = [node for node in range(known.stop, len(parents)) if parents[node] in sampled]
            known, end_slot = range(known.stop, known.stop + len(children)), first_slot + len(running)
            assert children == list(known)
            committed, count = 0 if self._passes else batch.window, 1 + max(ranks[n] for n in children)
            rows = UniformRows(committed, slot_parents[:end_slot], first_slot, len(sampled))
            picks = np.array([sampled.index(parents[node]) * count + ranks[node] for node in children])
            if not self._passes:
                # Without given nodes, the root's new children are its best tokens, and not the next best.
                at_root = np.array([parents[node] == ROOT for node in children])
                self._first_picks = np.array([picks, picks - at_root * parents[:given].count(ROOT)])
            self._passes.append(
                _Pass(
                    model.uniform_forward(rows, batch.size, batch.tables.shape[1]),
                    NodeSampler(batch, parents, sampled),
                    to_device(running, device),
                    to_device(above, device),
                    self.nodes[:, known.start : known.stop],
                    count,
                    to_device(np.tile(picks, (batch.size, 1)), device),
                    not given and picks.tolist() == list(range(len(sampled) * count)),
                    runs_all,
                )
            )
            self.rows.append(batch.size * len(rows))
            first_slot = end_slot
        if model.block_size:  # As in a draft that is not resident, the one pass counts by its new states.
            self.rows = self.rows[:1]

    def open(self) -> None:
        for each in self._passes:
            each.sample.open()

    def give(self, trees: NDArray[np.int32]) -> None:
        """Uploads the tokens of the `given` nodes. A request may have `NO_TREE`."""
        batch, (requests, given) = self._batch, trees.shape
        tokens = trees.clip(0, batch.decoder.spec.vocab_size - 1)
        picks = self._first_picks[(trees[:, 0] == NO_TREE).astype(np.intp)]
        both = to_device(np.concatenate([tokens, picks], 1), batch.decoder.device)
        self.nodes[:requests, :given], self._passes[0].picks[:requests] = both[:, :given], both[:, given:]

    def run(self, states: torch.Tensor | None = None) -> torch.Tensor:
        """Runs on the device, and returns `nodes`. A head needs the target's `states` for the window."""
        batch, first = self._batch, self._passes[0]
        tokens = (
            torch.cat([batch.last, self.nodes.index_select(1, first.nodes)], 1)
            if len(first.nodes)
            else batch.last
        )
        for each in self._passes:
            if each is not first:
                tokens = tokens if each.runs_all else self.nodes.index_select(1, each.nodes)
                states = None if states is None else states.index_select(1, each.parents)
            logits, states = each.forward(tokens, states, batch.lengths, batch.tables)
            best, _ = each.sample(logits, self.nodes, each.count)
            each.children.copy_(tokens := best if each.takes_all else best.gather(1, each.picks))
        return self.nodes
