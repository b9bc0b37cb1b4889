"""The actor that sums the cluster's statistics, and its client. Read `actor.py` first."""
