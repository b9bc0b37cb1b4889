"""Runs the decoder with Triton kernels and CUDA graphs. Read `decoder.py` first."""
