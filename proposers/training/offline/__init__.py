"""Trains a new MTP head on the target's answers, for `outrider train`. Read `run.py` first."""
