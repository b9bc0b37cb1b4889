"""Counting, and reporting the counts. No torch."""
