"""Keeps decode passes on vLLM's full CUDA graphs. Nothing here imports vLLM.

vLLM replays a pass whole only if all of its requests have the same number of rows, and only for
numbers that it expected at start. Any other pass launches each layer's attention from Python.
"""

from collections.abc import Collection, Mapping
from typing import Any

_GRAPH_ROWS = 1024  # a larger pass hides its launches behind its arithmetic
_FREE_ROWS = 128  # up to about here, a pass takes as long as reading the weights does


def depth_schedule(depth: int, seats: int) -> list[tuple[int, int, int]]:
    """(fewest requests, most requests, depth) ranges that make vLLM expect chains of every length.

    It captures a depth's graphs for all batches up to the end of that depth's range. Ranges cannot
    overlap, so each shallower depth takes one of the last seats.
    """
    deepest = min(depth, seats - 1)
    return [(1, seats - deepest, deepest), *[(seats - k, seats - k, k) for k in reversed(range(deepest))]]


def capture_limits(running: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """Engine arguments that bound the graphs, unless the user has chosen their sizes.

    Left alone, vLLM would capture nearly every batch size at every depth, but none above 512 rows.
    """
    compilation = given.get("compilation_config", {})
    if not isinstance(compilation, Mapping) or any("cudagraph_capture" in k for k in (*given, *compilation)):
        return {}
    limits = {
        "max_decode_cudagraph_capture_requests": running,
        "max_decode_cudagraph_capture_tokens": max(running, _GRAPH_ROWS),
    }
    return {"compilation_config": limits | dict(compilation)}


def cheap_to_pad(lengths: Collection[int]) -> bool:
    """Whether these chains differ in length, by less than a full graph is likely to save."""
    rows, padded = len(lengths) + sum(lengths), len(lengths) * (1 + max(lengths, default=0))
    return rows < padded <= max(_FREE_ROWS, rows + rows // 16)
