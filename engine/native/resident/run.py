"""The host's side of resident rounds on the target: it queues each round, and books it when it has ended."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine.contracts import ResidentDraft
from engine.device.memory import to_device
from engine.lookahead import NO_TREE
from engine.messages import NOT_FINITE, StepResult, Verdict
from engine.native.request_queue import RequestState
from engine.native.resident.draft import OpenDraft
from engine.native.resident.fused import fused_round
from engine.native.resident.verify import VerifyProgram
from engine.native.scheduler import Scheduler


class OpenRun:
    """The `ResidentRun` of the native target. Its requests belong to it until `close`."""

    def __init__(
        self,
        program: VerifyProgram,
        scheduler: Scheduler,
        requests: Sequence[RequestState],
        depths: Sequence[int],
        max_lengths: Sequence[int],
        usual_seconds: float,
    ) -> None:
        self._program, self._scheduler, self._usual_seconds = program, scheduler, usual_seconds
        self._requests = dict(enumerate(zip(requests, max_lengths, strict=True)))  # by row
        self._row_of = {request.id: row for row, request in enumerate(requests)}
        self._decoder, self._shape = program.batch.decoder, program.shape
        self._drafted = np.flatnonzero(depths)  # the rows that get trees
        self._depths = np.array(depths)[self._drafted]
        self._fused: tuple[OpenDraft, Callable[[], object]] | None = None
        self._launched: deque[tuple[Callable[[], float], Callable[[], list[NDArray[Any]]]]] = deque()
        self._ended = self._seconds = 0.0
        self.has_room = True

    @torch.inference_mode()
    def fuse(self, draft: ResidentDraft) -> bool:
        assert isinstance(draft, OpenDraft)
        draft.flush()
        if draft.has_room:
            self._fused = draft, fused_round(self._program, draft.program, self._drafted)
        return draft.has_room

    @torch.inference_mode()
    def launch(self, nodes: NDArray[np.int32] | None, guesses: int = 0) -> None:
        program, sampler = self._program, self._decoder.sampler
        if nodes is None:
            assert self._fused
            seconds = sampler.timed(self._fused[1])
        else:
            # A row has the greatest depth that its request may accept, and then its nodes.
            rows = np.zeros((program.batch.size, 1 + nodes.shape[1]), np.int64)
            rows[self._drafted, 0] = self._depths * (1 if guesses else nodes[:, 0] != NO_TREE)
            rows[self._drafted, 1:] = np.minimum(np.maximum(nodes, 0), self._decoder.spec.vocab_size - 1)
            seconds = sampler.timed(lambda: program.launch(to_device(rows, self._decoder.device), guesses))
        # On a CPU a fetch is no copy, and the next round would overwrite the outcome.
        outcome = program.outcome.clone() if program.outcome.is_cpu else program.outcome
        self._launched.append((seconds, sampler.start_fetch([outcome])))

    def wait(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        seconds, fetch = self._launched.popleft()
        self._outcome, self._seconds, self._ended = fetch()[0], seconds(), perf_counter()
        drafted, depth = self._outcome[self._drafted].astype(np.int32), self._shape.depth
        nodes = drafted[:, depth + 4 :]
        nodes[drafted[:, depth + 3] == 0] = NO_TREE
        return drafted[:, : depth + 2], nodes

    @torch.inference_mode()
    def commit(self) -> tuple[StepResult, Sequence[tuple[int, float]]]:
        depth, depths = self._shape.depth, self._shape.depths
        rows, verdicts, failed = self._outcome[:, : depth + 4].tolist(), {}, {}
        new = [row[1 : 1 + row[0]] for row in rows]
        for row, (request, max_length) in self._requests.items():
            tokens, (finite, deepest) = new[row], rows[row][-2:]
            if tokens and not finite:
                failed[request.id] = NOT_FINITE
            elif tokens:
                verified = bisect_right(depths, min(deepest, max_length - len(request.tokens) - 1))
                verdicts[request.id] = Verdict(tuple(tokens), verified, request.cached_tokens)
        self._program.batch.append(new)
        self.remove(list(failed))
        self.drop(list(failed))
        self.has_room = self.has_room and self._program.batch.reserve()
        rows_run = len(rows) * (1 + len(self._shape))
        seconds, passes, booking = self._seconds, [], 0.0
        if self._fused:  # A fused round has one time, which is split in proportion to the usual costs.
            draft = self._fused[0]
            self.has_room &= draft.book([new[row] for row in self._drafted.tolist()])
            drafting = seconds * draft.usual_seconds / (draft.usual_seconds + self._usual_seconds)
            passes, seconds = draft.split_fused(drafting), seconds - drafting
            booking = 0.0 if self._launched else perf_counter() - self._ended
        return StepResult(
            verdicts, (), failed, self._scheduler.occupancy, 0, seconds, booking, padded_rows=rows_run
        ), passes

    @torch.inference_mode()
    def remove(self, ids: Sequence[str]) -> None:
        if rows := [self._row_of.pop(request_id) for request_id in ids if request_id in self._row_of]:
            self._forget_launched([self._requests.pop(row)[0] for row in rows])
            self._program.remove(rows)

    def drop(self, ids: Sequence[str]) -> None:
        for request_id in ids:
            self._scheduler.drop(request_id)
        if ids and not self._scheduler.only_decodes:  # A waiting request can now be admitted.
            self.has_room = False

    def close(self) -> None:
        self._forget_launched([request for request, _ in self._requests.values()])
        self._program.batch.close()

    def _forget_launched(self, requests: Sequence[RequestState]) -> None:
        """A round that is not committed wrote KV only past the text, but it counted its tokens' penalties."""
        for request in requests if self._launched else ():
            request.lease.release()
