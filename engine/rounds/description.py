"""Describes a replica's settings and the costs that its controller has learned, as JSON for `/stats`."""

from collections.abc import Sequence
from typing import Any

from engine.controller.proposer_handle import ProposerHandle
from engine.controller.timing import TimingEstimator
from engine.messages import TargetInfo

_DESCRIBED_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 64, 128, 256, 512)


def describe_replica(
    target: TargetInfo, timing: TimingEstimator, handles: Sequence[ProposerHandle]
) -> dict[str, Any]:
    rows = [n for n in _DESCRIBED_ROWS if n <= target.max_rows]
    return {
        "max_model_len": target.max_model_len,
        "max_num_seqs": target.max_running,
        "pass_seconds": {str(n): timing.pass_seconds(n) for n in rows},
        "overhead_seconds": timing.overhead,
        "request_seconds": timing.request_seconds,
        "kernel_faults": list(target.kernel_faults),
        "proposers": [
            {
                "name": handle.name,
                "method": handle.options.method,
                "num_speculative_tokens": handle.options.depth,
                "share": handle.options.share[1] - handle.options.share[0],
                "draft_ahead": handle.options.ahead,
                "one_pass": handle.info.one_pass,
                "inside_target": handle.info.inside_target,
                "available": handle.available,
                "kernel_faults": list(handle.info.kernel_faults),
                "pass_seconds": {str(n): handle.pass_seconds(n) for n in rows} if handle.runs_model else None,
                "call_seconds": {str(n): handle.call_seconds(n, timing) for n in rows},
            }
            for handle in handles
        ],
    }
