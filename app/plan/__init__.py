"""Decides from a config what will run, and checks that it can. Read `plan.py` first."""
