"""Changes the proposers of a running server. Read `cluster.py` first."""
