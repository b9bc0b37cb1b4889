"""Finds, downloads and reads configs, tokenizers and weights. Read `checkpoint.py` first."""
