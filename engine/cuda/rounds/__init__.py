"""The kernels between the passes of a resident round. Read `tree_walk.py` first."""
