"""Describes a model as plain data. `engine/nn` runs it. Read `spec.py` first."""
