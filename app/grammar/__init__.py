"""Turns JSON schemas into llguidance grammars, and tests those. Read `schema_rules.py` first."""
