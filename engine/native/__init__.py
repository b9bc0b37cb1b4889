"""The native target, and the one place that chooses CPU or CUDA kernels. Read `target.py` first."""
