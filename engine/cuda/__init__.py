"""The native runner on a GPU: Triton kernels and CUDA graphs."""
