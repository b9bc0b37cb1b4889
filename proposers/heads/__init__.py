"""Models that draft from the target's hidden states. Read `drafter.py` first."""
