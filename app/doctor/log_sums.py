"""Diagnoses a log whose lines give only totals, and no acceptance by position."""

from dataclasses import dataclass

from app.doctor.diagnosis import Diagnosis, Finding, summarize_speedup, too_little_data
from app.doctor.log_lines import LLAMA_CPP, SGLANG, MetricsLine

ENOUGH_DRAFTS = 20
SHORT_ROUND = 1.45  # A mean acceptance length below this suggests that the drafter barely works.
MISMATCH_ADVICE = (
    "Check that the drafter was made for this very model and chat template, then the temperature, the "
    "context length, and that the prompts are not random tokens."
)
_ENOUGH_TOKENS = 60
_LOW_RATE = 0.35
_FOR_MORE = {
    SGLANG: "Time the same prompts at two values of --speculative-num-steps, and with speculation off.",
    LLAMA_CPP: "Recent builds log the acceptance by position at trace verbosity.",
    "": "Recent releases of vLLM log the acceptance by position.",
}


@dataclass(slots=True)
class LogSums:
    """Totals over a log's metrics lines. Each field sums only the lines that give that figure."""

    drafts: float = 0.0
    emitted: float = 0.0
    drafted: float = 0.0
    rate_weight: float = 0.0
    rate_sum: float = 0.0
    sized_drafts: float = 0.0  # Drafts from the lines that also count draft tokens.
    sized_tokens: float = 0.0
    counted: bool = True
    engine: str = ""

    def add(self, line: MetricsLine) -> None:
        self.drafts += line.drafts
        self.emitted += line.drafts * line.length
        self.drafted += line.drafted
        if line.rate is not None or line.drafted:
            weight = line.drafted or line.drafts or 1
            self.rate_weight += weight
            self.rate_sum += line.accepted if line.rate is None else weight * line.rate
        if line.drafts and line.drafted:
            self.sized_drafts += line.drafts
            self.sized_tokens += line.drafted
        self.counted &= line.counted
        self.engine = line.engine

    @property
    def length(self) -> float | None:
        return self.emitted / self.drafts if self.drafts else None

    @property
    def rate(self) -> float | None:
        return self.rate_sum / self.rate_weight if self.rate_weight else None


def judge_sums(result: Diagnosis, sums: LogSums, token_cost: float) -> None:
    if sums.drafts < ENOUGH_DRAFTS and 0 < sums.drafted < _ENOUGH_TOKENS:
        lack = f"{sums.drafted:.0f} drafted tokens, where {_ENOUGH_TOKENS} are needed"
        result.findings.append(too_little_data(lack))
        return
    length, rate, unknown = sums.length, sums.rate, "the acceptance by position, so no depth is recommended"
    result.summary = "This log does not tell whether speculation pays."
    if length and sums.sized_drafts:
        result.speedup = length / (1 + token_cost * sums.sized_tokens / sums.sized_drafts)
        result.summary, result.pays = summarize_speedup(result.speedup, False)
    elif length:
        result.summary = f"Speculation pays if a round takes less time than {length:.2f} plain steps."
        unknown = f"how many tokens a round drafts, nor {unknown}"
    else:
        unknown = f"the tokens per round, nor {unknown}"

    if length and length < SHORT_ROUND and (rate is None or rate < _LOW_RATE or sums.engine == SGLANG):
        message = f"The drafter barely works: a round gives {length:.2f} tokens."
        result.findings.append(Finding("draft_mismatch", message, MISMATCH_ADVICE))
    elif not length and rate is not None and rate < _LOW_RATE:
        message = f"Only {rate:.0%} of drafted tokens are accepted: drafts are long, or the drafter is weak."
        advice = f"Time the same prompts with shorter drafts. If the rate stays low: {MISMATCH_ADVICE}"
        result.findings.append(Finding("low_acceptance", message, advice))
    message = f"These lines do not tell {unknown}."
    if sums.engine == SGLANG and rate is not None:
        message += " The rate is SGLang's own, which in some releases counts the bonus token."
    advice = f"{_FOR_MORE[sums.engine]} `outrider bench --peer URL` times any server."
    result.findings.append(Finding("log_incomplete", message, advice, severity="info"))
