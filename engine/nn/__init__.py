"""The forward pass in torch, which the CPU and CUDA kernels are tested against. Read `decoder.py` first."""
