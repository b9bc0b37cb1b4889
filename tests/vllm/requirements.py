"""Prints what the installed vLLM requires, less the packages that only a GPU needs."""

import re
from importlib.metadata import requires

_GPU_ONLY = (
    "torch|nvidia|flashinfer|PyNv|tilelang|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming"
)

if __name__ == "__main__":
    print("\n".join(line for line in requires("vllm") if not re.match(f"{_GPU_ONLY}|.*extra ==", line)))
