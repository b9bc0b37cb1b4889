"""Measures the acceptance of one version of a drafter, by replaying training samples through it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.overrides import TorchFunctionMode

from engine.cache.block_table import BLOCK_TOKENS
from engine.host import heap
from engine.model.spec import DraftSpec, Runtime
from engine.samples import TrainingSample
from engine.stats.counts import Acceptance
from proposers.options import LearningOptions
from proposers.training.replay import RecordedRequest, replay

DEPTH = 4
_MOST_BATCH, _CACHE_TOKENS = 16, 4096
_PASS_ROWS = 128  # Scoring can pause only between forward passes, so they are kept short.


class VersionScorer:
    """Loads a version as a draft worker would, with the same quantisation, and frees it after the replay."""

    def __init__(
        self, options: LearningOptions, spec: DraftSpec, runtime: Runtime, give_way: Callable[[], None]
    ) -> None:
        self._options, self._spec, self._runtime, self._give_way = options, spec, runtime, give_way

    def score(self, overlay: str | None, samples: Sequence[TrainingSample]) -> Sequence[Acceptance]:
        """Returns the acceptance on each sample. With no `overlay`, the original weights are scored."""
        if not samples:
            return ()
        room = max(len(sample.tokens) for sample in samples) + 2 * BLOCK_TOKENS
        batch = max(1, min(_MOST_BATCH, _CACHE_TOKENS // room))
        runtime = replace(
            self._runtime,
            overlay=overlay,
            kv_cache_tokens=batch * room,
            max_num_seqs=batch,
            max_num_batched_tokens=_PASS_ROWS,
            cuda_graphs=False,  # Capturing the graphs would take longer than they save.
        )
        recordings = [_recorded_request(index, sample) for index, sample in enumerate(samples)]
        with _GivingWay(self._give_way):
            drafter = self._options.build(self._spec, runtime)
        scores = replay(drafter, recordings, DEPTH, batch, self._give_way).each
        del drafter
        heap.trim()
        return scores


class _GivingWay(TorchFunctionMode):
    """Calls `give_way` before each torch call in this thread, so that a slow model load can pause too."""

    def __init__(self, give_way: Callable[[], None]) -> None:
        self._give_way = give_way

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._give_way()
        return func(*args, **(kwargs or {}))


def _recorded_request(index: int, sample: TrainingSample) -> RecordedRequest:
    sampling = sample.sampling
    # Truncated samples with equal tokens can have different hidden states, so they must not share a prefix.
    if sampling.cut_tokens and sample.states:
        sampling = replace(sampling, cache_salt=str(index))
    return RecordedRequest(sample.tokens, sample.prompt_length, sampling, sample.states)
