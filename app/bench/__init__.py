"""A benchmark client for any OpenAI-compatible server. Read `run.py` first."""
