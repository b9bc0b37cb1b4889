"""Computes the token masks of structured output, without torch. Read `matcher.py` first."""
