"""Matrices in quantised blocks, and quantisation to GGUF's types. Read `matrix.py` first."""
