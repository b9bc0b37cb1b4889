"""A draft model's passes over one shape of tree, which follow each other on the device with no wait."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from engine.cache.batch import UniformRows
from engine.device.memory import to_device
from engine.native.resident.batch import NodeSampler, ResidentBatch
from engine.nn.decoder import UniformPass
from engine.tree import ROOT
from engine.tree_shape import WIDEST


@dataclass(frozen=True, slots=True)
class _Pass:
    forward: UniformPass
    sample: NodeSampler
    nodes: torch.Tensor  # those that the pass runs
    children: slice  # the nodes that it gives tokens to
    picks: torch.Tensor  # where each child is among the best tokens of the pass's rows


class DraftPasses:
    """Fills in `nodes`, [requests, nodes]. The first pass runs the batch's window and any `given` nodes.

    Each later pass runs the nodes that got their tokens from the one before, so nodes must be in that order.
    """

    def __init__(
        self, batch: ResidentBatch, parents: Sequence[int], ranks: Sequence[int], given: int = 0
    ) -> None:
        self._batch, self._count = batch, WIDEST if any(ranks) else 1
        decoder, device = batch.decoder, batch.decoder.device
        self.nodes = torch.zeros(batch.size, len(parents), dtype=torch.long, device=device)
        self.rows: list[int] = []  # of each pass
        self._passes: list[_Pass] = []
        inner = sorted(set(parents) - {ROOT})  # Only the nodes with children take KV slots.
        slot_of = {node: slot for slot, node in enumerate([ROOT, *inner], ROOT)}
        slot_parents = tuple([slot_of[parents[node]] for node in inner])
        known, first_slot = range(given), 0
        while known.stop < len(parents):
            running = [node for node in inner if node in known]
            sampled = running if self._passes else [ROOT, *running]
            children = [node for node in range(known.stop, len(parents)) if parents[node] in sampled]
            known, end_slot = range(known.stop, known.stop + len(children)), first_slot + len(running)
            assert children == list(known)
            committed = 0 if self._passes else batch.window
            rows = UniformRows(committed, slot_parents[:end_slot], first_slot, len(sampled))
            picks = [sampled.index(parents[node]) * self._count + ranks[node] for node in children]
            forward = decoder.uniform_pass(rows, batch.size, batch.tables.shape[1])
            nodes, places = to_device(running, device), slice(known.start, known.stop)
            self._passes.append(
                _Pass(forward, NodeSampler(batch, parents, sampled), nodes, places, to_device(picks, device))
            )
            self.rows.append(batch.size * len(rows))
            first_slot = end_slot

    def open(self) -> None:
        for each in self._passes:
            each.sample.open()

    def run(self) -> torch.Tensor:
        """Runs on the device, and returns `nodes`."""
        batch = self._batch
        for each in self._passes:
            if each is not self._passes[0]:
                tokens = self.nodes.index_select(1, each.nodes)
            elif len(each.nodes):
                tokens = torch.cat([batch.last, self.nodes.index_select(1, each.nodes)], 1)
            else:
                tokens = batch.last
            best, _ = each.sample(each.forward(tokens, batch.lengths, batch.tables), self.nodes, self._count)
            self.nodes[:, each.children] = best.index_select(1, each.picks)
        return self.nodes
