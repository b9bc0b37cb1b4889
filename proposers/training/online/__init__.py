"""Trains a drafter on the traffic that it serves. Read `learner.py` first."""
