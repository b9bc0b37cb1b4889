"""`outrider doctor`: prints the diagnosis of a running server or of a log."""

import json
import os
import re
import textwrap
import time
import zlib
from typing import get_args

import click

from app.bench.display import printable
from app.cli.options import FiniteRange
from app.doctor.diagnosis import Diagnosis, Period
from app.doctor.log import TOKEN_COST, diagnose_log
from app.doctor.log_lines import read_lines
from app.doctor.server import diagnose_server
from app.server_client import ServerClient


@click.command(context_settings={"show_default": True})
@click.argument("source", metavar="URL_OR_LOG_FILE", default="-")
@click.option(
    "--watch",
    type=click.IntRange(1, 10**6),
    metavar="SECONDS",
    help="Judge only the traffic of the next seconds.",
)
@click.option(
    "--period",
    type=click.Choice(get_args(Period)),
    help="For a server: the traffic to judge.  [default: 10m, or all if that is too little]",
)
@click.option(
    "--token-cost",
    type=FiniteRange(0, 10),
    default=TOKEN_COST,
    help="For a log: what drafting and verifying one token costs, in plain decoding steps.",
)
@click.option("--api-key", envvar="OUTRIDER_API_KEY", help="The server's key.  [default: OUTRIDER_API_KEY]")
@click.option("--json", "as_json", is_flag=True, help="Print the diagnosis as JSON.")
def doctor(
    source: str,
    watch: int | None,
    period: Period | None,
    token_cost: float,
    api_key: str | None,
    as_json: bool,
) -> None:
    """Say whether speculation pays, why not, and what to change.

    Give an Outrider's URL, or a log of Outrider, vLLM, SGLang, llama.cpp or LMDeploy. With neither,
    standard input is read.
    """
    if watch and period:
        raise click.UsageError("Give --watch or --period, not both.")
    if re.match(r"\w+://|([\w.-]+|\[[\da-f:]+\]):\d+(/|$)", source) and not os.path.exists(source):
        remote = ServerClient(source, api_key)
        earlier = remote.stats() if watch else None
        if watch:
            click.echo(f"Watching for {watch} seconds.", err=True)
            time.sleep(watch)
        diagnosis = diagnose_server(remote.stats(), earlier, period)
    elif watch or period:
        flag = "--watch" if watch else "--period"
        raise click.UsageError(f"{flag} is for a server's URL, and not for a log.")
    else:
        diagnosis = _from_log(source, token_cost)
    click.echo(json.dumps(diagnosis.to_json(), indent=1) if as_json else _as_text(diagnosis))


def _from_log(source: str, token_cost: float) -> Diagnosis:
    name = "Standard input" if source == "-" else source
    try:
        with click.open_file(source, "rb") as stream:
            if stream.isatty():
                raise click.UsageError("Give a URL or a log file, or pipe a log in.")
            return diagnose_log(read_lines(stream), name, token_cost)
    except (OSError, EOFError, zlib.error) as error:
        raise click.ClickException(
            f"{name} cannot be read: {getattr(error, 'strerror', None) or error}"
        ) from None


def _figures(diagnosis: Diagnosis) -> str:
    length, rate = diagnosis.mean_acceptance_length, diagnosis.draft_acceptance_rate
    known = [f"mean acceptance length {length:.2f}"] if length else []
    if rate is not None:
        known.append(f"draft acceptance rate {rate:.1%}")
    if known and diagnosis.num_drafts:
        known.append(f"over {diagnosis.num_drafts:,} drafts")
    return ", ".join(known)


def _as_text(diagnosis: Diagnosis) -> str:
    lines = [diagnosis.summary]
    if diagnosis.speedup and not diagnosis.speedup_is_measured:
        lines[0] += " That is an estimate, as are the gains below."
    if figures := _figures(diagnosis):
        lines.append(f"{figures[0].upper()}{figures[1:]}.")
    if rates := diagnosis.acceptance_per_position:
        lines.append("Accepted by position: " + " ".join(f"{rate:.0%}" for rate in rates))
    now, best = diagnosis.num_speculative_tokens, diagnosis.recommended_num_speculative_tokens
    if best is not None:
        lines.append(f"num_speculative_tokens is {now}" + ("." if best == now else f"; recommended: {best}."))
    for finding in diagnosis.findings:
        lines += ["", f"{finding.severity.capitalize()}: {finding.message}", f"  {finding.advice}"]
    if not diagnosis.findings and diagnosis.pays and best in (None, now):
        lines += ["", "Nothing needs changing."]
    return "\n".join(textwrap.fill(printable(line), 100, subsequent_indent="  ") for line in lines)
