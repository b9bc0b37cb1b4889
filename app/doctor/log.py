"""Diagnoses speculation from a server's log. A log has no pass times, so a typical cost is assumed."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from app.doctor.depth import depth_finding
from app.doctor.diagnosis import PAYS_FROM, Diagnosis, Finding, summarize_speedup, too_little_data
from app.doctor.forecast import Forecast, extended
from app.doctor.log_lines import LLAMA_CPP, MetricsLine
from app.doctor.log_sums import ENOUGH_DRAFTS, MISMATCH_ADVICE, SHORT_ROUND, LogSums, judge_sums

TOKEN_COST = 0.08  # The cost of drafting and verifying one token, in rounds without speculation.
_LINES_NAMED = 8


@dataclass(slots=True)
class _PositionTotals:
    """Sums over the log lines that give acceptance by position."""

    drafts: float = 0.0
    emitted: float = 0.0
    fixed_drafts: float = 0.0
    timed_tokens: float = 0.0
    plain_rounds_taken: float = 0.0
    reached: Counter[int] = field(default_factory=Counter)  # by position, in thousandths of a draft
    hits: Counter[int] = field(default_factory=Counter)
    weak: list[MetricsLine] = field(default_factory=list)
    weak_count: int = 0
    engine: str = ""
    depth: int = 0  # The number of positions in the last line.

    def add(self, line: MetricsLine) -> None:
        self.drafts += line.drafts
        self.emitted += line.drafts * line.length
        self.fixed_drafts += line.drafts * line.fixed_depth
        self.engine = line.engine
        self.depth = len(line.rates)
        if line.speedup:
            self.timed_tokens += line.drafts * line.length
            self.plain_rounds_taken += line.drafts * line.length / line.speedup
        for position, rate in enumerate(line.rates):
            self.reached[position] += round(1000 * line.drafts)
            self.hits[position] += round(1000 * line.drafts * rate)
        if line.drafts >= ENOUGH_DRAFTS and _barely_works(line.rates[0], line.length):
            self.weak_count += 1
            self.weak += [line] * (len(self.weak) < _LINES_NAMED)

    @property
    def fixed_depth(self) -> bool:
        return self.fixed_drafts > self.drafts / 2

    @property
    def rates(self) -> list[float]:
        fixed = self.fixed_depth
        return [self.hits[p] / max(1, self.reached[p if fixed else 0]) for p in range(len(self.reached))]


def diagnose_log(lines: Iterable[MetricsLine | None], name: str, token_cost: float = TOKEN_COST) -> Diagnosis:
    totals, sums, found = _PositionTotals(), LogSums(), False
    for line in _counted_once(lines):
        found = True
        if line:
            sums.add(line)
            if line.rates:
                totals.add(line)
    if not found:
        message = (
            f"{name} has no speculative-decoding line. Looked for 'SpecDecoding metrics:', "
            "'Speculative metrics:', 'accept len:', 'draft acceptance' and 'SpeculativeDecodingStats('."
        )
        advice = "Check that speculation and the logging of statistics are on, and that there was traffic."
        finding = Finding("no_metrics", message, advice, severity="info")
        return Diagnosis("Nothing can be said.", findings=[finding])
    result = Diagnosis("It is too early to say whether speculation pays.")
    result.num_drafts = round(sums.drafts) if sums.counted else None
    result.mean_acceptance_length, result.draft_acceptance_rate = sums.length, sums.rate
    result.acceptance_per_position = totals.rates
    if totals.drafts >= ENOUGH_DRAFTS:
        _judge(result, totals, token_cost)
    elif sums.drafts > totals.drafts or not sums.counted:
        judge_sums(result, sums, token_cost)
    else:
        result.findings.append(
            too_little_data(f"{totals.drafts:.0f} drafts, where {ENOUGH_DRAFTS} are needed")
        )
    if result.pays is False and all(finding.severity == "info" for finding in result.findings):
        message = "The accepted tokens do not make up for the time that drafting and verifying take."
        advice = "Time the same prompts with speculation off, and with a cheaper or better drafter."
        result.findings.insert(0, Finding("does_not_pay", message, advice))
    return result


def _counted_once(lines: Iterable[MetricsLine | None]) -> Iterator[MetricsLine | None]:
    """Avoids double counting: of cumulative lines, keeps only the last before each server restart."""
    latest = None
    for line in lines:
        if line is None or not line.cumulative:
            yield line
            continue
        if latest and (line.drafted < latest.drafted or len(line.rates) != len(latest.rates)):
            yield latest
        latest = line
    if latest:
        yield latest


def _judge(result: Diagnosis, totals: _PositionTotals, token_cost: float) -> None:
    rates, fixed, length = extended(totals.rates), totals.fixed_depth, totals.emitted / totals.drafts
    forecast = Forecast(rates, [1 + token_cost * depth for depth in range(len(rates) + 1)], 0.0)
    result.speedup_is_measured = totals.timed_tokens > 0
    if result.speedup_is_measured:
        result.speedup = totals.timed_tokens / totals.plain_rounds_taken
    else:
        result.speedup = forecast.speedup(str(totals.depth))
    result.summary, result.pays = summarize_speedup(result.speedup, result.speedup_is_measured)
    result.num_speculative_tokens = totals.depth if fixed else "auto"
    result.recommended_num_speculative_tokens = result.num_speculative_tokens

    where = None
    if _barely_works(rates[0], length):
        where = f": its first token is accepted in {rates[0]:.0%} of rounds, for {length:.2f} tokens a round"
    elif totals.weak:
        more = f" and {totals.weak_count - len(totals.weak)} more" * (totals.weak_count > len(totals.weak))
        named = ", ".join(f"line {line.number} ({line.length:.2f} tokens a round)" for line in totals.weak)
        where = f" in part of this log: {named}{more}"
    if where:
        message = f"The drafter barely works{where}."
        result.findings.append(Finding("draft_mismatch", message, MISMATCH_ADVICE))
    often = rates[totals.depth - 1] >= 0.3
    best, gain = forecast.best_depth, forecast.speedup("auto") / forecast.speedup(str(totals.depth))
    if not fixed or best == totals.depth or gain < (1.0 if often else PAYS_FROM):
        return
    # The assumed cost must not overrule what the log shows.
    if (best > totals.depth and _barely_works(rates[0], length)) or (best == 0 and result.pays):
        return
    finding = depth_finding(rates, totals.depth, best, best).with_gain(gain)
    if totals.engine == LLAMA_CPP:
        flag = "llama.cpp calls it --spec-draft-n-max, or --draft-max in older builds."
        finding = replace(finding, advice=f"{finding.advice} {flag}")
    result.recommended_num_speculative_tokens = best
    result.findings.append(finding)


def _barely_works(first_rate: float, length: float) -> bool:
    return first_rate < 0.35 and length < SHORT_ROUND
