"""Keeps decode passes on vLLM's full CUDA graphs. Nothing here imports vLLM.

vLLM replays a full graph only if all requests in the batch have the same query length, and only for
query lengths that it captured at start. Any other pass launches each layer's attention from Python.
"""

from collections.abc import Collection, Mapping
from typing import Any

_GRAPH_ROWS = 1024  # A larger pass hides its kernel launches behind its arithmetic.
_FREE_ROWS = 128  # Up to about this many tokens, a pass takes only as long as reading the weights.


def depth_schedule(depth: int, max_seqs: int) -> list[tuple[int, int, int]]:
    """Returns (fewest requests, most requests, depth) ranges that make vLLM capture every chain length.

    vLLM captures a depth's graphs for all batch sizes up to the end of that depth's range. Ranges cannot
    overlap, so each shallower depth takes one of the last batch sizes.
    """
    deepest = min(depth, max_seqs - 1)
    shallower = [(max_seqs - k, max_seqs - k, k) for k in reversed(range(deepest))]
    return [(1, max_seqs - deepest, deepest), *shallower]


def capture_limits(running: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns engine arguments that limit the captured graphs, unless the user has chosen their sizes.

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
    """Whether the chains differ in length, and padding them costs less than a full graph likely saves."""
    rows, padded = len(lengths) + sum(lengths), len(lengths) * (1 + max(lengths, default=0))
    return rows < padded <= max(_FREE_ROWS, rows + rows // 16)
