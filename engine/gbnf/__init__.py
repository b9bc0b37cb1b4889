"""Translates llama.cpp's GBNF into llguidance's dialect of Lark, so that it allows the very same texts."""

from engine.gbnf.translation import is_gbnf, to_lark

__all__ = ["is_gbnf", "to_lark"]
