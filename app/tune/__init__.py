"""Ranks proposers for a user's prompts on this hardware, without a cluster. Read `run.py` first."""
