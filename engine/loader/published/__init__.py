"""Reads quantised safetensors as their makers publish them. Read `methods.py`, then `checkpoint.py`."""
