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
from engine.messages import NOT_FINITE, StepResult, Verdict
from engine.native.resident.draft import OpenDraft
from engine.native.resident.verify import VerifyProgram
from engine.native.scheduler import RequestState, Scheduler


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
        self._program, self._scheduler, self._requests = program, scheduler, requests
        self._depths, self._max_lengths, self._usual_seconds = depths, max_lengths, usual_seconds
        self._decoder, self._shape = program.batch.decoder, program.shape
        self._drafted = [row for row, depth in enumerate(depths) if depth]
        self._rows = np.array(self._drafted, np.intp)
        self._fused: tuple[OpenDraft, Callable[[], object]] | None = None
        self._launched: deque[tuple[float, Callable[[], list[NDArray[Any]]]]] = deque()
        self._ended = self._seconds = 0.0
        self._failed: list[str] = []
        self.has_room = True

    @torch.inference_mode()
    def fuse(self, draft: ResidentDraft) -> None:
        assert isinstance(draft, OpenDraft)
        program, own, device = self._program, draft.program, self._decoder.device
        # The target's rows take their trees from the draft's rows, and the draft's take their verdicts back.
        trees, verdicts = np.zeros(program.batch.size, np.int64), np.zeros((2, own.batch.size), np.int64)
        trees[self._rows] = np.arange(len(self._rows))
        verdicts[0, : len(self._rows)], verdicts[1, : len(self._rows)] = self._rows, 1

        def make() -> tuple[torch.Tensor, torch.Tensor, Callable[[], object]]:
            to_target, to_draft = to_device(trees, device), to_device(verdicts, device)

            def work() -> None:
                program.nodes[:] = own.passes.run().index_select(0, to_target)
                tokens, counts = (each.index_select(0, to_draft[0]) for each in program.verify())
                own.advance(tokens, counts * to_draft[1])

            return to_target, to_draft, self._decoder.replayable(work)

        # The graph lives with the draft's program, so that it is freed with a draft that is swapped out.
        key = program, program.batch.graph_key, own.batch.graph_key
        to_target, to_draft, replay = own.graphs.take(key, make)
        to_target[:], to_draft[:] = to_device(trees, device), to_device(verdicts, device)
        self._fused = draft, replay

    @torch.inference_mode()
    def launch(self, nodes: NDArray[np.int32] | None) -> None:
        began, program = perf_counter(), self._program
        if nodes is None:
            assert self._fused
            self._fused[1]()
        else:
            padded = np.zeros(program.nodes.shape, np.int64)
            padded[self._rows] = nodes.clip(0, self._decoder.spec.vocab_size - 1)
            program.nodes[:] = to_device(padded, self._decoder.device)
            program.graphs.take(program.batch.graph_key, lambda: self._decoder.replayable(program.verify))()
        # On a CPU a fetch is no copy, and the next round would overwrite the outcome.
        outcome = program.outcome.clone() if program.outcome.is_cpu else program.outcome
        self._launched.append((began, self._decoder.sampler.start_fetch([outcome])))

    def wait(self) -> NDArray[np.int32]:
        began, fetch = self._launched.popleft()
        self._outcome = fetch()[0][: len(self._requests)]
        began, self._ended = max(began, self._ended), perf_counter()
        self._seconds = self._ended - began
        return self._outcome[self._rows, : self._shape.depth + 2].astype(np.int32)

    @torch.inference_mode()
    def commit(self) -> tuple[StepResult, list[list[int]], Sequence[tuple[int, float]]]:
        depth, depths = self._shape.depth, self._shape.depths
        rows, verdicts, failed, new = self._outcome.tolist(), {}, {}, []
        for request, row, most, max_length in zip(
            self._requests, rows, self._depths, self._max_lengths, strict=True
        ):
            new.append(tokens := row[1 : 1 + row[0]])
            if not row[depth + 2] and tokens:
                failed[request.id] = NOT_FINITE
            elif tokens:
                verified = bisect_right(depths, min(most, max_length - len(request.tokens) - 1))
                verdicts[request.id] = Verdict(tuple(tokens), verified, request.cached_tokens)
        self._failed += failed
        self._program.batch.append(new)
        self.has_room = self.has_room and self._program.batch.reserve()
        seconds, passes = self._seconds, []
        if self._fused:  # One graph has one time, which is split in proportion to the usual costs.
            draft = self._fused[0]
            self.has_room &= draft.book([new[row] for row in self._drafted])
            drafting = sum([cost for _, cost in draft.pass_costs])
            passes = draft.split(drafting := seconds * drafting / (drafting + self._usual_seconds))
            seconds -= drafting
        occupancy, booking = (
            self._scheduler.occupancy,
            0.0 if self._launched else perf_counter() - self._ended,
        )
        result = StepResult(verdicts, (), failed, occupancy, 0, seconds, booking * bool(self._fused))
        return result, [rows[row][depth + 3 :] for row in self._drafted], passes

    def drop(self, ids: Sequence[str]) -> None:
        for request_id in ids:
            self._scheduler.drop(request_id)
        if ids and not self._scheduler.only_decodes:  # A waiting request can now be admitted.
            self.has_room = False

    def close(self) -> None:
        """Rounds that were launched but not committed are lost. They wrote only past the committed tokens."""
        for request in self._requests if self._launched else ():
            request.lease.release()  # Its penalty state has counted the lost tokens.
        self._program.batch.close(1)
        self.drop(self._failed)
