"""`outrider run-batch`: its options, and the server that it starts for the batch."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from app.batch import run
from app.batch.files import ResultFile, read_rows
from app.cli.options import FILE, NEW_FILE
from app.config.flags import read_flags
from app.config.vllm_arguments import RefusedArgumentsError, overlay
from app.launch.private import PRIVATE_SETTINGS
from app.launch.serve_config import serve_config
from app.launch.start import free_port, start


@click.command(context_settings={"ignore_unknown_options": True}, options_metavar="MODEL [OPTIONS]")
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="")
@click.option("-i", "--input-file", required=True, type=FILE, help="Requests in OpenAI's batch format.")
@click.option("-o", "--output-file", required=True, type=NEW_FILE, help="The results, which a run adds to.")
@click.option("--url", help="A running server to use, in place of MODEL.")
@click.option("--api-key", envvar="OUTRIDER_API_KEY", help="The key of the server at --url.")
@click.option(
    "--priority", default=0, help="For requests that state none. A higher value gives way to others."
)
@click.option(
    "--max-concurrency", type=click.IntRange(1), default=512, show_default=True, help="Requests at once."
)
def run_batch(
    words: tuple[str, ...],
    input_file: Path,
    output_file: Path,
    url: str | None,
    api_key: str | None,
    priority: int,
    max_concurrency: int,
) -> None:
    """Answer a file of requests with MODEL, which takes the flags of `outrider serve`.

    Requests that already have a result in the output file are skipped, so the same command resumes a run.
    """
    flags = read_flags(words)
    if url and flags:
        raise click.UsageError("--url names a server that is running, so it takes no MODEL or settings.")
    if not (url or flags.get("model")):
        raise click.UsageError("Missing argument 'MODEL'. Give it before the flags, or give --url.")
    rows = read_rows(input_file)
    results = ResultFile(output_file, rows)

    def answer(server: str, key: str | None) -> None:
        run.run_batch(results, len(rows), server, key, max_concurrency, priority)

    if results.pending and url:
        answer(url, api_key)
    elif results.pending:
        _with_own_server(flags, answer)
    if left := len(results.pending):
        raise click.ClickException(f"{left} requests have no result yet. The same command goes on with them.")
    results.rewrite()
    click.echo(f"{output_file} has {len(rows)} results, of which {results.failures} are errors.", err=True)


def _with_own_server(flags: dict[str, Any], answer: Callable[[str, str], None]) -> None:
    """The server listens on loopback, and only this process has its key."""
    model, key = str(flags.pop("model")), secrets.token_urlsafe()
    try:
        config = serve_config(model, overlay(PRIVATE_SETTINGS, flags), "127.0.0.1", free_port())
    except RefusedArgumentsError as error:
        raise click.ClickException(error.as_flags()) from None
    os.environ["OUTRIDER_API_KEY"] = key
    start(config, "local", lambda url: answer(url, key))
