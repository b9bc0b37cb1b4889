"""The `outrider` command."""

import click

from app.cli.bench import bench
from app.cli.serve import serve


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="outrider")
def main() -> None:
    """A speculative-decoding LLM server."""


main.add_command(serve)
main.add_command(bench)
