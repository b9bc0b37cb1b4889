"""Grows token trees with a draft model or a head. Read `drafter.py` first."""
