"""Runs the decoder with C kernels that are compiled at run time. Read `decoder.py` first."""
