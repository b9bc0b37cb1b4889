"""Starts Ray and Serve for `outrider serve` and `LLM`. Read `start.py` first."""
