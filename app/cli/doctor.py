"""`outrider doctor`."""

import json
import re
import textwrap
import time
import zlib
from pathlib import Path

import click

from app.bench.display import printable
from app.doctor.diagnosis import Diagnosis, DoctorError, Finding
from app.doctor.log import TOKEN_COST, diagnose_log
from app.doctor.log_lines import read_lines
from app.doctor.server import diagnose_server
from app.remote import Remote, RemoteError


@click.command(context_settings={"show_default": True})
@click.argument("source", metavar="URL_OR_LOG_FILE", default="-")
@click.option(
    "--watch", type=click.IntRange(1), metavar="SECONDS", help="Judge only the traffic of the next seconds."
)
@click.option(
    "--token-cost",
    type=click.FloatRange(0, 10),
    default=TOKEN_COST,
    help="For a log: what drafting and verifying one token costs, in plain decoding steps.",
)
@click.option("--api-key", envvar="OUTRIDER_API_KEY", help="The server's key.  [default: OUTRIDER_API_KEY]")
@click.option("--json", "as_json", is_flag=True, help="Print the diagnosis as JSON.")
def doctor(source: str, watch: int | None, token_cost: float, api_key: str | None, as_json: bool) -> None:
    """Say whether speculation pays, why not, and what to change.

    Give an Outrider's URL, or a log of Outrider, vLLM or LMDeploy. With neither, standard input is read.
    """
    try:
        if re.match(r"https?://|[\w.-]+:\d+(/|$)", source) and not Path(source).exists():
            remote = Remote(source, api_key)
            earlier = remote.stats() if watch else None
            time.sleep(watch or 0)
            diagnosis = diagnose_server(remote.stats(), earlier)
        else:
            diagnosis = _from_log(source, token_cost)
    except RemoteError as error:
        raise click.ClickException(str(error)) from None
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
    except DoctorError as error:
        advice = "Check that speculation and the logging of statistics are on, and that there was traffic."
        return Diagnosis(
            "Nothing can be said.", findings=[Finding("no_metrics", str(error), advice, severity="info")]
        )


def _as_text(diagnosis: Diagnosis) -> str:
    lines = [diagnosis.summary]
    if diagnosis.speedup and not diagnosis.speedup_is_measured:
        lines[0] += " That is an estimate, as are the gains below."
    if diagnosis.mean_acceptance_length and diagnosis.draft_acceptance_rate is not None:
        lines.append(
            f"Mean acceptance length {diagnosis.mean_acceptance_length:.2f}, draft acceptance rate "
            f"{diagnosis.draft_acceptance_rate:.1%}"
            + (f", over {diagnosis.num_drafts:,} drafts." if diagnosis.num_drafts else ".")
        )
        lines.append(
            "Accepted by position: " + " ".join(f"{rate:.0%}" for rate in diagnosis.acceptance_per_position)
        )
    if diagnosis.recommended_num_speculative_tokens is not None:
        lines.append(
            f"num_speculative_tokens is {diagnosis.num_speculative_tokens}; "
            f"recommended: {diagnosis.recommended_num_speculative_tokens}."
        )
    for finding in diagnosis.findings:
        gain = f" Predicted gain: {finding.predicted_gain:.2f}x." if finding.predicted_gain else ""
        lines += ["", f"{finding.severity.capitalize()}: {finding.message}", f"  {finding.advice}{gain}"]
    if not diagnosis.findings:
        lines += ["", "Nothing needs changing."]
    return "\n".join(textwrap.fill(printable(line), 100, subsequent_indent="  ") for line in lines)
