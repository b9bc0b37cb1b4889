"""The `outrider` command."""

import click

from app.cli.bench import bench
from app.cli.bench_engine import bench_engine
from app.cli.check import check
from app.cli.doctor import doctor
from app.cli.serve import serve
from app.cli.train import train


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="outrider")
def main() -> None:
    """A speculative-decoding LLM server."""


main.add_command(serve)
main.add_command(bench)
main.add_command(bench_engine)
main.add_command(doctor)
main.add_command(check)
main.add_command(train)
