"""The parameter types and options that several commands share."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import click

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)

# A command calls one of these to declare the option, and adds its own `help`.
device_option = partial(click.option, "--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
prompts_option = partial(click.option, "--prompts", "prompt_file", type=FILE)
skip_option = partial(click.option, "--skip", type=click.IntRange(0), default=0)


class FiniteRange(click.FloatRange):
    """Also refuses nan and inf, which `FloatRange` can let through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a number.", param, ctx)
        return number
