"""Checks and tunes the kernels at the first start on a device. Read `first_start.py` first."""
