"""Measures the acceptance of one version of a drafter, by replaying training samples through it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.overrides import TorchFunctionMode

from engine.lessons import Lesson
from engine.model.blocks import BLOCK_TOKENS
from engine.model.memory import return_freed_memory
from engine.model.spec import DraftSpec, Runtime
from engine.stats.counts import Acceptance
from proposers.options import LearningOptions
from proposers.training.replay import Transcript, replay

DEPTH = 4
_MOST_BATCH, _CACHE_TOKENS = 16, 4096
_PASS_ROWS = 128  # Scoring can pause only between forward passes, so they are kept short.


class Scorer:
    """Loads a version as a draft worker would, with the same quantisation, and frees it after the replay."""

    def __init__(
        self, options: LearningOptions, spec: DraftSpec, runtime: Runtime, give_way: Callable[[], None]
    ) -> None:
        self._options, self._spec, self._runtime, self._give_way = options, spec, runtime, give_way

    def score(self, overlay: str | None, lessons: Sequence[Lesson]) -> Sequence[Acceptance]:
        """Returns the acceptance on each sample. With no `overlay`, the original weights are scored."""
        if not lessons:
            return ()
        room = max(len(lesson.tokens) for lesson in lessons) + 2 * BLOCK_TOKENS
        batch = max(1, min(_MOST_BATCH, _CACHE_TOKENS // room))
        runtime = replace(
            self._runtime,
            overlay=overlay,
            kv_cache_tokens=batch * room,
            max_num_seqs=batch,
            max_num_batched_tokens=_PASS_ROWS,
            cuda_graphs=False,  # Capturing the graphs would take longer than they save.
        )
        transcripts = [_transcript(index, lesson) for index, lesson in enumerate(lessons)]
        with _GivingWay(self._give_way):
            drafter = self._options.build(self._spec, runtime)
        scores = replay(drafter, transcripts, DEPTH, batch, self._give_way).each
        del drafter
        return_freed_memory()
        return scores


class _GivingWay(TorchFunctionMode):
    """Calls `give_way` before each torch call in this thread, so that a slow model load can pause too."""

    def __init__(self, give_way: Callable[[], None]) -> None:
        self._give_way = give_way

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._give_way()
        return func(*args, **(kwargs or {}))


def _transcript(index: int, lesson: Lesson) -> Transcript:
    sampling = lesson.sampling
    # Truncated samples with equal tokens can have different hidden states, so they must not share a prefix.
    if sampling.cut_tokens and lesson.states:
        sampling = replace(sampling, cache_salt=str(index))
    return Transcript(lesson.tokens, lesson.prompt_length, sampling, lesson.states)
