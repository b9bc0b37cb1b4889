"""Each model's passes, against the time that reading its weights and cache must take."""

import torch
import triton

from engine.model.benchmark import Load, measure_bandwidth, time_loads
from engine.model.spec import Runtime
from tests.benchmarks.gpu.scales import DEVICE

# Requests, and the rows of each.
BATCHES = {
    "target": [(1, 1), (1, 4), (1, 8), (1, 16), (1, 64), (32, 1), (32, 4), (32, 8)],
    "draft": [(1, 1), (1, 8), (32, 1)],
}


def report(scale):
    torch.set_num_threads(1)
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else "The CPU"
    bandwidth = measure_bandwidth(torch.device(DEVICE), scale.seconds_each)
    print(f"{name} reads {bandwidth / 1e9:.0f} GB/s (torch {torch.__version__}, triton {triton.__version__})")
    print("A pass includes the host's work and its picks. Its floor is the time to read weights and cache.")
    print(f"{'model':7}{'requests':>9}{'rows each':>10}{'context':>8}{'ms':>9}{'floor ms':>9}  of bandwidth")
    for model, batches in BATCHES.items():
        contexts = scale.context, scale.long_context
        loads = [Load(batch, rows, context) for context in contexts for batch, rows in batches]
        spec, runtime = getattr(scale, model), Runtime(device=DEVICE)
        timings = time_loads(spec, runtime, loads, bandwidth, scale.seconds_each)
        for load, timing in zip(loads, timings, strict=True):
            seconds, floor = timing.seconds, timing.floor_seconds
            print(
                f"{model:7}{load.batch:9}{load.rows:10}{load.context:8}"
                f"{1e3 * seconds:9.2f}{1e3 * floor:9.2f}{floor / seconds:14.0%}"
            )
