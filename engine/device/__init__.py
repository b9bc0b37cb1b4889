"""A device's memory, batch limits and tensor-parallel group. Read `parallel.py` first."""
