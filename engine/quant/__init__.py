"""Matrices in GGUF's block types, and quantisation to them. Read `matrix.py` first."""
