"""Counts the tokens and timings of one response, which each API reports under its own names."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from app.api.output_buffer import OutputBuffer
from engine.requests.request import Ending, Generation
from engine.stats.counts import Acceptance
from engine.stats.summary import response_json


class Usage:
    def __init__(
        self,
        generations: Sequence[Generation],
        n: int = 1,
        count_reasoning: Callable[[Sequence[int]], int] = lambda tokens: 0,
    ) -> None:
        """`count_reasoning` says how many tokens of a whole answer are thinking."""
        self._n, self._count_reasoning = n, count_reasoning
        self.prompt_tokens = sum(len(each.prompt) for each in generations[::n])  # A prompt counts once.
        self.completion_tokens = self.cached_tokens = self.reasoning_tokens = 0
        self.predicted = Acceptance()
        self._answers: defaultdict[int, list[int]] = defaultdict(list)
        self._endings: list[Ending] = []

    def add(self, index: int, output: OutputBuffer) -> None:
        if index not in self._answers and not index % self._n:
            self.cached_tokens += output.cached_tokens
        self._answers[index] += output.tokens
        self.completion_tokens += len(output.tokens)
        if ending := output.ending:
            self._endings.append(ending)
            self.predicted.add(ending.predicted)
            self.reasoning_tokens += self._count_reasoning(self._answers[index])

    def metrics(self) -> dict[str, Any]:
        """vLLM's `metrics` field, for a response whose generations have all ended."""
        acceptance, timings = Acceptance(), [ending.timing for ending in self._endings]
        for ending in self._endings:
            acceptance.add(ending.acceptance)
        depth = max(ending.fixed_depth for ending in self._endings)
        scheduled, first = min(t.scheduled for t in timings), min(t.first_token for t in timings)
        metrics = {
            "queue_time_ms": 1000 * scheduled,
            "time_to_first_token_ms": 1000 * (first - scheduled),
            "generation_time_ms": 1000 * (max(t.last_token for t in timings) - first),
            "speculative_decoding": response_json(acceptance, depth) if self._n == 1 else None,
        }
        return {"metrics": metrics}
