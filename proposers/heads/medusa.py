"""Medusa's model and proposer. They need no KV cache, only the hidden state that gave the last token."""

import time
from collections.abc import Sequence
from itertools import count, takewhile

import torch
import torch.nn.functional as F

from engine.contracts import DRAFT_LOST, Proposer
from engine.errors import ConfigError
from engine.messages import Ask, Proposal, ProposerInfo
from engine.model.spec import FINAL, DraftSpec, Runtime
from engine.native.loading import ModelLoader
from proposers.drafting import growth
from proposers.drafting.candidates import DraftRequest, grow_from_logits
from proposers.drafting.growth import DraftNode
from proposers.heads.checkpoints import open_head
from proposers.heads.drafter import fetch_states

_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
_TIMED_ROWS = (1, 2, 4, 8)


class MedusaHeads:
    """Residual MLPs with an LM head each. Head i predicts the token i + 1 positions after the last token."""

    def __init__(self, spec: DraftSpec, runtime: Runtime) -> None:
        loader, blocks = ModelLoader(spec.model, runtime), spec.settings["blocks"]
        own = open_head(loader, spec.model, _FILES)
        self.spec, self.device, self.dtype = spec.model, loader.device, loader.dtype
        self.sampler = loader.sampler()
        prefix = "medusa_head." if "medusa_head.0.0.linear.weight" in own.checkpoint else ""
        # Some checkpoints hold more heads than their config says.
        stored = takewhile(lambda head: f"{prefix}{head}.{blocks}.weight" in own.checkpoint, count())
        heads, width = range(max(spec.settings["heads"], len(list(stored)))), spec.model.width
        padded, first = spec.settings["padded"], f"{prefix}0.{blocks}.weight"
        self._blocks = [
            [own.linear(f"{prefix}{h}.{b}.linear", width, width) for b in range(blocks)] for h in heads
        ]
        if extra := len(own.checkpoint.read(first, (None, width), slice(padded, None))):
            raise ConfigError(
                f"The medusa head {spec.model.name!r} has {padded + extra} tokens, and the target {padded}."
            )
        self._outputs = [
            own.format.convert(own.head_rows(f"{prefix}{h}.{blocks}.weight"), None) for h in heads
        ]

    @torch.inference_mode()
    def forward(self, states: torch.Tensor, depth: int) -> torch.Tensor:
        """Maps hidden states [rows, width] to logits [rows, at most `depth`, vocab]."""
        levels = []
        for blocks, output in zip(self._blocks[:depth], self._outputs, strict=False):
            x = states
            for block in blocks:
                x = x + F.silu(block(x))
            levels.append(output(x).float())
        return torch.stack(levels, dim=1)


class MedusaProposer(Proposer):
    """Fetches each request's last hidden state, and builds its tree from one pass of the heads."""

    def __init__(self, heads: MedusaHeads) -> None:
        self._heads = heads
        self._requests: dict[str, DraftRequest] = {}
        timed = {rows: min(self._time(rows) for _ in range(3)) for rows in _TIMED_ROWS}
        self.info = ProposerInfo(
            heads.spec.max_model_len, max(timed), timed, reads_states=True, reads_text=False, one_pass=True
        )

    @torch.inference_mode()
    def propose(self, asks: Sequence[Ask]) -> Proposal:
        began, heads = time.perf_counter(), self._heads
        requests = [request for ask in asks if (request := self._update_request(ask))]
        last = {request.id: range(len(request.text) - 2, len(request.text) - 1) for request in requests}
        states = fetch_states(self, last, [FINAL], heads.device, heads.dtype)
        requests, started = [request for request in requests if request.id in states], time.perf_counter()
        if requests:
            depth = max(request.budget.depth for request in requests)
            logits = heads.forward(torch.cat([states[request.id] for request in requests]), depth)
            grow_from_logits(requests, logits, heads.sampler)
        lost = {ask.id: DRAFT_LOST for ask in asks if ask.id not in states}
        self.release(list(lost))
        trees = {request.id: growth.to_tree(request.root, request.budget) for request in requests}
        ended = time.perf_counter()
        passes = ((len(requests), ended - started),) if requests else ()
        return Proposal(trees, lost, passes=passes, seconds=ended - began)

    def release(self, ids: Sequence[str]) -> None:
        for request_id in ids:
            self._requests.pop(request_id, None)

    def _update_request(self, ask: Ask) -> DraftRequest | None:
        request = self._requests.get(ask.id)
        if not ask.start:
            request = self._requests[ask.id] = DraftRequest(ask, self.grammars)
        elif request is None or len(request.text) != ask.start:
            return None
        else:
            request.text += ask.tokens
        request.root, request.budget = DraftNode(request.text[-1]), ask.budget
        return request

    def _time(self, rows: int) -> float:
        heads, began = self._heads, time.perf_counter()
        states = torch.zeros(rows, heads.spec.width, dtype=heads.dtype, device=heads.device)
        heads.forward(states, 64)[0, 0, 0].item()  # Reading a value waits for the device.
        return time.perf_counter() - began
