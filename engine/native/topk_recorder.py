"""Records the target's top-k logprobs at each committed token, for the requests that a drafter trains on."""

import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from numpy.typing import NDArray

from engine.device.memory import to_device
from engine.messages import Sampling
from engine.native.scheduler import ScheduledRequest
from engine.native.verification import VerifyOutput
from engine.samples import TOP_TOKENS
from engine.sampling.logits_processors import SamplingRow
from engine.sampling.sampler import Sampler
from engine.sampling.topk_logprobs import estimated_seconds, pack

_PLAIN = SamplingRow(Sampling(), (), 0)


class TopkRecorder:
    """Takes one pass's top-k logprobs: of accepted rows on a CPU, of whole trees on a GPU to avoid a sync."""

    def __init__(self, works: Sequence[ScheduledRequest], logits: torch.Tensor, sampler: Sampler) -> None:
        self._logits, self._sampler = logits, sampler
        ends = accumulate(work.span.num_logits for work in works)
        self._trees = {  # by index in the batch, the logit rows of a request's root and nodes
            index: range(end - 1 - len(work.tree.tokens), end)
            for index, (work, end) in enumerate(zip(works, ends, strict=True))
            if work.request.recorded and work.gives_verdict
        }
        self._rows = [row for own in self._trees.values() for row in own]
        self._wait = self._start(self._rows) if self._rows and sampler.asynchronous else None

    def finish(self, outputs: Sequence[VerifyOutput]) -> float:
        """Adds the top-k logprobs to the outputs, and returns the seconds that recording has cost."""
        if not self._trees:
            return 0.0
        began, vocab_size = time.perf_counter(), self._logits.shape[1]
        paths = {i: [own[0], *(own[1 + n] for n in outputs[i].path)] for i, own in self._trees.items()}
        scored = self._rows if self._wait else [row for path in paths.values() for row in path]
        tokens, logprobs = (self._wait or self._start(scored))()
        packed, places = pack(tokens, logprobs, vocab_size), {row: place for place, row in enumerate(scored)}
        for index, path in paths.items():
            outputs[index].topk_logprobs = packed.take([places[row] for row in path]).tobytes()
        seconds = time.perf_counter() - began
        if self._wait:
            seconds += estimated_seconds(len(scored), vocab_size, self._logits.device)
        return seconds

    def _start(self, rows: list[int]) -> Callable[[], list[NDArray[Any]]]:
        logits = self._logits
        if len(rows) < len(logits):
            logits = logits.index_select(0, to_device(rows, logits.device))
        best = self._sampler.best(logits.log_softmax(1), [_PLAIN] * len(rows), TOP_TOKENS)
        return self._sampler.start_fetch(best)
