"""Counts that sum over replicas, and their reports, without torch. Read `counts.py` first."""
