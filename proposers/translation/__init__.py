"""Lets a model draft for a target that has another tokenizer. Read `drafter.py` first."""
