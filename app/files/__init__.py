"""Reads users' text files, such as those of `--prompts`. Read `reading.py` first."""
