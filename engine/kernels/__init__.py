"""CPU kernels in C, compiled at run time."""
