"""The sampler's Triton kernels: penalties, truncation and the noisy pick. Read `sampling.py` first."""
