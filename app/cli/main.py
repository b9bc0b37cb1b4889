"""The `outrider` command."""

from importlib import import_module
from typing import Any

import click

from engine.errors import ConfigError

_COMMANDS = ["bench", "bench-engine", "check", "doctor", "run-batch", "serve", "train", "tune", "update"]


class _Commands(click.Group):
    """Imports a command only once click is running, so that an early Ctrl-C is click's to handle."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name.replace("-", "_")
        return getattr(import_module(f"app.cli.{name}"), name) if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click then ends quietly
        except (ConfigError, OSError) as error:  # An OSError's message has the path and the cause.
            raise click.ClickException(str(error)) from None
        except RuntimeError as error:
            if "home directory" not in str(error):  # pathlib has no error of its own for ~nobody
                raise
            raise click.ClickException("A path begins with ~, but names no user's home folder.") from None
        except MemoryError:
            raise click.ClickException("There is not enough memory.") from None


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="outrider")
def main() -> None:
    """A speculative-decoding LLM server."""
