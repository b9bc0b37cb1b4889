"""The drafters that run heads. They fetch the target's hidden states for tokens not yet in their cache."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from engine.cache.batch import Span, UniformRows
from engine.cache.hidden_states import unpack
from engine.contracts import Proposer
from engine.device.memory import to_device
from engine.model.spec import DraftSpec, Runtime
from engine.native.resident.draft_model import ResidentModel
from engine.nn.decoder import Decoder
from proposers.drafting.candidates import grow_by_path, grow_from_logits
from proposers.drafting.drafter import Drafter, DraftInput
from proposers.drafting.growth import DraftNode
from proposers.drafting.state import DraftState
from proposers.heads.assistant import AssistantHead
from proposers.heads.autoregressive import AutoregressiveHead, ResidentHead
from proposers.heads.block_logits import Features
from proposers.heads.dflash import DFlashHead

_LAST_SLOT = UniformRows(1, num_logits=1)


def fetch_states(
    head: Proposer,
    positions: Mapping[str, range],
    aux_layers: Sequence[int],
    device: torch.device,
    dtype: torch.dtype,
) -> dict[str, torch.Tensor]:
    if not positions:
        return {}
    if head.device_states:
        return {i: own.to(device, dtype) for i, own in head.device_states(positions, aux_layers).items()}
    assert head.states
    return unpack(head.states(positions, aux_layers), device, dtype)


class _HeadDrafter(Drafter):
    _is_head = True

    def __init__(self, decoder: Decoder, spec: DraftSpec, runtime: Runtime) -> None:
        self._aux_layers, self._width = spec.aux_layers, len(spec.aux_layers) * spec.target.width
        self._fetched: dict[str, torch.Tensor] = {}
        super().__init__(decoder, runtime)

    def _states_at(self, positions: Mapping[str, range]) -> dict[str, torch.Tensor]:
        return fetch_states(self, positions, self._aux_layers, self._decoder.device, self._decoder.dtype)

    def _fetch_states(self, inputs: Sequence[DraftInput]) -> list[DraftState]:
        positions = {draft.id: range(span.start, span.end) for draft, span, _ in inputs}
        self._fetched = self._states_at(positions)
        return [draft for draft, _, _ in inputs if draft.id not in self._fetched]

    def _zeros(self, span: Span) -> torch.Tensor:
        decoder = self._decoder
        return torch.zeros(len(span.tokens), self._width, dtype=decoder.dtype, device=decoder.device)


class AutoregressiveDrafter(_HeadDrafter):
    """Drafts level by level, and feeds each node the hidden state that the head gave its parent."""

    def __init__(self, head: AutoregressiveHead, spec: DraftSpec, runtime: Runtime) -> None:
        self._head = head
        super().__init__(head.decoder, spec, runtime)

    def _resident_model(self) -> ResidentModel:
        return ResidentHead(self._head, self._aux_layers, self._width)

    def _forward(self, inputs: Sequence[DraftInput], guessed: torch.Tensor | None) -> torch.Tensor:
        hidden = [
            self._head.combine_states(self._fetched.pop(draft.id))
            if span.start < span.committed_len
            else torch.stack([node.parent.state for node in nodes if node.parent])
            for draft, span, nodes in inputs
        ]
        spans = [span for _, span, _ in inputs]
        logits, states = self._head.forward(spans, self._decoder.embed(spans, guessed), torch.cat(hidden))
        for node, state in zip((node for _, _, own in inputs for node in own), states, strict=True):
            node.state = state
        return logits

    @torch.inference_mode()
    def _dummy_run(self, span: Span) -> torch.Tensor:
        states = self._head.combine_states(self._zeros(span))
        return self._head.forward([span], self._decoder.embed([span]), states)[0]


class AssistantDrafter(_HeadDrafter):
    """Caches the target's keys and values, and runs each node as one row after the committed text."""

    def __init__(self, head: AssistantHead, spec: DraftSpec, runtime: Runtime) -> None:
        self._head = head
        super().__init__(head.decoder, spec, runtime)

    def _resident_model(self) -> ResidentModel:
        return self._head

    def _forward(self, inputs: Sequence[DraftInput], guessed: torch.Tensor | None) -> torch.Tensor:
        final = {}
        if texts := [(draft, span) for draft, span, _ in inputs if span.start < span.committed_len]:
            states = torch.cat([self._fetched.pop(draft.id) for draft, _ in texts])
            rows = self._head.write_kv([span for _, span in texts], states)
            final = {
                d: own[-1]
                for (d, _), own in zip(texts, rows.split([len(s.tokens) for _, s in texts]), strict=True)
            }
        nodes = [(draft, node) for draft, _, own in inputs for node in own]
        if not nodes:
            return torch.empty(0, self._vocab_size)
        spans = [_LAST_SLOT.span([node.token], d.table.blocks, len(d.tokens)) for d, node in nodes]
        hidden = torch.stack([node.parent.state if node.parent else final[draft] for draft, node in nodes])
        logits, states = self._head.forward(spans, guessed, hidden)
        for (_, node), state in zip(nodes, states, strict=True):
            node.state = state
        return logits

    @torch.inference_mode()
    def _dummy_run(self, span: Span) -> torch.Tensor:
        states = self._head.write_kv([span], self._zeros(span))
        return self._head.forward([_LAST_SLOT.span([0], span.blocks, span.end)] * len(states), None, states)[
            0
        ]


class BlockDrafter(_HeadDrafter):
    """Caches the target's hidden states as KV, and drafts every level of the tree in one pass."""

    def __init__(self, head: DFlashHead, spec: DraftSpec, runtime: Runtime) -> None:
        self._head = head
        super().__init__(head.decoder, spec, runtime)
        self.info = replace(self.info, one_pass=True, max_depth=head.depth)

    def _resident_model(self) -> ResidentModel:
        return self._head

    def _run(self, inputs: Sequence[DraftInput], async_draft: bool = False) -> list[int]:
        states = torch.cat([self._fetched.pop(draft.id) for draft, _, _ in inputs])
        self._head.write_kv([span for _, span, _ in inputs], states)
        self._mark_computed(inputs)
        size = self._head.block_size
        if ready := [d for d, _, nodes in inputs if nodes and self._pool.grow(d.table, len(d.tokens) + size)]:
            features = self._head.forward([(d.tokens[-1], d.table.blocks, len(d.tokens)) for d in ready])
            self._grow(ready, features)
        return [len(states)]

    def _grow(self, drafts: Sequence[DraftState], features: Features) -> None:
        head, sampler, device = self._head, self._decoder.sampler, self._decoder.device

        def logits_after(rows: Sequence[int], tokens: Sequence[int]) -> torch.Tensor:
            index = to_device(rows, device)
            return head.logits(tuple([each[index] for each in features]), to_device(tokens, device))

        if head.logits.depends_on_path:
            grow_by_path(drafts, head.depth, logits_after, sampler)
        else:
            grow_from_logits(drafts, features[0].unflatten(0, (-1, head.depth)), sampler)

    def _node_inputs(self, to_expand: Mapping[DraftState, Sequence[DraftNode]]) -> list[DraftInput]:
        return []

    @torch.inference_mode()
    def _dummy_run(self, span: Span) -> torch.Tensor:
        self._head.write_kv([span], self._zeros(span))
        head, features = self._head, self._head.forward([(0, range(self._decoder.cache.blocks), 0)])
        token = to_device([0], self._decoder.device)
        return torch.cat(
            [head.logits(own, token) for own in zip(*(each.split(1) for each in features), strict=True)]
        )
