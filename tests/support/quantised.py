"""Quantised matrices for tests."""

from engine.model.quantised.random import random_blocks

__all__ = ["random_blocks"]
