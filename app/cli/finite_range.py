"""A click parameter type for finite real numbers."""

import math
from typing import Any

import click


class FiniteRange(click.FloatRange):
    """Also refuses nan and inf, which `FloatRange` can let through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a number.", param, ctx)
        return number
