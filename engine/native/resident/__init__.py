"""Rounds whose whole state is on the device, for a batch with one shape of tree. Read `batch.py` first."""
