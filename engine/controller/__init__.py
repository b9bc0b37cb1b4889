"""Decides how much to speculate in each round, without torch. Read `controller.py` first."""
