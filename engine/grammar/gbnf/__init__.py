"""Translates llama.cpp's GBNF into an equivalent llguidance grammar. Read `translation.py` first."""

from engine.grammar.gbnf.translation import is_gbnf, to_lark

__all__ = ["is_gbnf", "to_lark"]
