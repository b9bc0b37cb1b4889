import gzip
import io
import json
from collections import Counter

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from app.cli.main import main
from app.doctor.log_lines import read_lines
from engine.stats.counts import Acceptance
from engine.stats.summary import log_line
from tests.support.models import shared_data


def vllm(drafts, rates):
    accepted = round(drafts * sum(rates))
    return (
        f"INFO [metrics.py:101] SpecDecoding metrics: Mean acceptance length: {1 + sum(rates):.2f}, "
        "Accepted throughput: 1.00 tokens/s, Drafted throughput: 2.00 tokens/s, Accepted: "
        f"{accepted} tokens, "
        f"Drafted: {drafts * len(rates)} tokens, Per-position acceptance rate: "
        f"{', '.join(f'{rate:.3f}' for rate in rates)}, Avg Draft acceptance rate: 1.0%\n"
    )


def older(efficiency, drafted=None):
    line = f"Speculative metrics: Draft acceptance rate: 0.607, System efficiency: {efficiency}, "
    counts = f" Number of accepted tokens: 1, Number of draft tokens: {drafted}, Number of emitted tokens: 1."
    return f"{line}Number of speculative tokens: 4,{counts if drafted else ''}\n"


def doctor(log):
    result = CliRunner().invoke(main, ["doctor", "--json"], input=log)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def causes(log):
    return [finding["cause"] for finding in doctor(log)["findings"]]


def test_the_shared_log():
    path = shared_data("vllm_low_acceptance.log")
    first, second, third, *_ = (line for line in path.read_text().splitlines() if "SpecDecoding" in line)
    assert 1 <= doctor(first)["recommended_num_speculative_tokens"] <= 5
    assert causes(first) == ["depth_too_large"]
    for log in (second, third, f"{second}\n{third}"):
        assert "The drafter barely works" in doctor(log)["findings"][0]["message"]
    text = " ".join(CliRunner().invoke(main, ["doctor", str(path)]).stdout.split())
    assert "barely works in part of this log: line 2 (1.27 tokens a round), line 4" in text
    assert "Depth 15 is too large" in text


@pytest.mark.parametrize("rates", [[0.8], [0.75, 0.55], [0.7, 0.5, 0.35], [0.9, 0.82, 0.75, 0.68, 0.6]])
def test_a_last_position_that_is_often_accepted_gets_advice_to_go_deeper(rates):
    diagnosis = doctor(vllm(200, rates))
    assert diagnosis["recommended_num_speculative_tokens"] > len(rates)
    assert [finding["cause"] for finding in diagnosis["findings"]] == ["depth_too_small"]


def test_a_healthy_log_too_little_and_nothing():
    assert causes(vllm(200, [0.7, 0.45, 0.28, 0.16])) == []
    assert causes(vllm(5, [0.2, 0.0])) == ["too_little_data"]
    (finding,) = doctor("INFO started\n")["findings"]
    assert "Standard input has no speculative-decoding line" in finding["message"]
    result = CliRunner().invoke(main, ["doctor", "/no/such.log"])
    assert (result.exit_code, result.stdout) == (1, "")
    assert "No such file" in result.stderr


def test_lines_weigh_as_much_as_their_counts():
    diagnosis = doctor(vllm(900, [0.8, 0.6]) + vllm(100, [0.2, 0.1]))
    assert diagnosis["mean_acceptance_length"] == pytest.approx(0.9 * 2.4 + 0.1 * 1.3)
    assert diagnosis["draft_acceptance_rate"] == pytest.approx(1290 / 2000)


def test_vllms_older_line_which_counts_from_the_start():
    diagnosis = doctor(older("0.510"))
    assert (diagnosis["mean_acceptance_length"], diagnosis["draft_acceptance_rate"]) == pytest.approx(
        (2.55, 0.607)
    )
    restarted = doctor(older("0.900", 400) + older("0.600", 1200) + older("0.400", 400))
    assert (restarted["num_drafts"], restarted["mean_acceptance_length"]) == pytest.approx((400, 2.75))


def test_lmdeploys_line():
    line = (
        "SpeculativeDecodingStats(num_spec_tokens=3, num_drafts={}, num_draft_tokens={}, "
        "num_accepted_tokens={}, "
        "draft_acceptance_rate={}%, mean_acceptance_length={}, per_position_acceptance_rate={})\n"
    )
    idle = line.format(0, 0, 0, "nan", "nan", "nan, nan, nan")
    diagnosis = doctor(idle + line.format(100, 300, 120, "40.00", "2.20", "0.700, 0.350, 0.150"))
    assert (diagnosis["mean_acceptance_length"], diagnosis["acceptance_per_position"]) == (
        2.2,
        [0.7, 0.35, 0.15],
    )
    assert causes(idle) == ["too_little_data"]


def test_our_own_line_has_a_measured_speedup_and_trees_get_no_depth_advice():
    trees = Acceptance(100, 250, 100, 700, seconds=10, plain_seconds=18)
    trees.proposed, trees.accepted = Counter({3: 90, 12: 10}), Counter({0: 25, 2: 75})
    diagnosis = doctor(log_line(trees, 5))
    assert (diagnosis["speedup"], diagnosis["speedup_is_measured"]) == (pytest.approx(1.8), True)
    assert (diagnosis["recommended_num_speculative_tokens"], diagnosis["findings"]) == ("auto", [])


LOG = "started\n\n" + vllm(200, [0.6, 0.3, 0.1, 0.0, 0.0, 0.0]) + vllm(50, [0.7, 0.4, 0.2, 0.1, 0.0, 0.0])
COLOURED = LOG.replace("INFO", "llm-1  | \x1b[1;36m(APIServer pid=1)\x1b[0;0m INFO").replace(
    "0.600", "\x1b[1m0.600\x1b[0m"
)


@pytest.mark.parametrize(
    "saved",
    [
        COLOURED.encode(),
        "".join(
            json.dumps({"log": line, "stream": "stdout"}) + "\n" for line in COLOURED.splitlines(True)
        ).encode(),
        LOG.replace("\n", "\r\n").encode("utf-8-sig"),
        LOG.replace("\n", "\r").encode(),
        LOG.replace("\n", "\r\n").encode("utf-16"),
        LOG.encode("utf-16-le"),
        LOG.encode("utf-16-be"),
        gzip.compress(LOG.encode()),
        b"\xff\x00" + b"x" * 200_000 + b"\n" + LOG.encode() + vllm(9000, [0.9, 0.8]).encode()[:-45],
    ],
    ids=["colours", "docker", "crlf", "cr", "utf-16", "le", "be", "gzip", "junk and a cut line"],
)
def test_how_a_log_was_saved_makes_no_difference(saved):
    assert doctor(saved) == doctor(LOG)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_lines_keep_their_numbers_in_any_encoding(encoding):
    saved = f"\ufeff{LOG}".replace("\n", "\r\n").encode(encoding)
    assert [line.number for line in read_lines(io.BytesIO(saved))] == [3, 4]


def as_text(log):
    return " ".join(CliRunner().invoke(main, ["doctor"], input=log).stdout.split())


@pytest.mark.parametrize("counts", [", Accepted: 305 tokens, Drafted: 500 tokens", ""])
def test_a_line_with_only_a_rate_gives_that_and_says_what_it_cannot_tell(counts):
    line = f"SpecDecoding metrics: Draft acceptance rate: 61.0%{counts}"
    diagnosis, text = doctor(line), as_text(line)
    assert diagnosis["draft_acceptance_rate"] == pytest.approx(0.61)
    unknown = ("num_drafts", "mean_acceptance_length", "pays", "recommended_num_speculative_tokens")
    assert [diagnosis[key] for key in unknown] == [None] * 4
    assert "61.0%" in text and "do not tell the tokens per round" in text
    assert "0 drafts" not in text and "Nothing needs changing" not in text


def sglang(running, length, rate=""):
    return (
        f"[2026-01-01 00:00:00 TP0] Decode batch, #running-req: {running}, #token: 512, token usage: 0.01, "
        f"accept len: {length}, {rate}cuda graph: True, gen throughput (token/s): 95.33, #queue-req: 0\n"
    )


def test_sglangs_lines_weigh_as_much_as_their_requests():
    log = sglang(3, "3.00", "accept rate: 0.60, ") + sglang(1, "2.00", "accept rate: 0.20, ")
    diagnosis = doctor(log)
    assert (diagnosis["mean_acceptance_length"], diagnosis["draft_acceptance_rate"]) == (2.75, 0.5)
    assert (diagnosis["speedup"], diagnosis["num_drafts"], causes(log)) == (None, None, ["log_incomplete"])
    started = "server_args=ServerArgs(speculative_num_steps=5, speculative_num_draft_tokens=6)\n"
    assert doctor(started + log)["speedup"] == pytest.approx(2.75 / 1.4)
    assert "Mean acceptance length 1.10." in as_text(sglang(1, "1.10"))
    assert causes(sglang(1, "1.10")) == ["draft_mismatch", "log_incomplete"]


OLD_LLAMA = "draft acceptance rate = 0.57576 (  171 accepted /   297 generated)\n"
LLAMA = (
    "0.11.873.131 I slot print_timing: id  0 | task 0 | "
    "draft acceptance = 0.85000 (  170 accepted /   200 generated), mean len =  2.70\n"
)


def test_llama_cpps_lines_tell_more_as_they_hold_more():
    old = doctor(OLD_LLAMA + "draft acceptance rate = 0.00000 (    0 accepted /     3 generated)\n")
    assert (old["draft_acceptance_rate"], old["mean_acceptance_length"]) == (0.57, None)
    new = doctor(LLAMA * 2)
    assert (new["num_drafts"], new["recommended_num_speculative_tokens"]) == (200, None)
    assert (new["draft_acceptance_rate"], new["speedup"]) == pytest.approx((0.85, 2.7 / 1.16))
    traced = doctor(LLAMA + "T slot print_timing: id  0 | task 0 |      acc per pos = (0.900, 0.800)\n")
    assert traced["acceptance_per_position"] == [0.9, 0.8]
    assert traced["recommended_num_speculative_tokens"] > 2
    assert "--spec-draft-n-max" in traced["findings"][0]["advice"]
    assert causes(OLD_LLAMA.replace("171", "17")) == ["low_acceptance", "log_incomplete"]


@pytest.mark.parametrize("log", [LLAMA, sglang(2, "2.50")], ids=["llama.cpp", "SGLang"])
def test_other_engines_logs_are_read_however_they_were_saved(log):
    for saved in (json.dumps({"log": log}).encode("utf-8-sig"), gzip.compress(log.encode("utf-16"))):
        assert doctor(saved) == doctor(log)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.integers(5, 99), st.integers(5, 99), st.integers(1, 8))
def test_advice_on_a_log_agrees_with_itself(first, pace, depth):
    log = vllm(1000, [round(first / 100 * (pace / 100) ** n, 3) for n in range(depth)])
    diagnosis, found = doctor(log), causes(log)
    changes = diagnosis["recommended_num_speculative_tokens"] != depth
    assert changes == any(cause.startswith("depth_") for cause in found)
    assert not {"draft_mismatch", "depth_too_small"} <= set(found)
    assert ("Nothing needs changing" in as_text(log)) == (not found)
    assert found or diagnosis["pays"]


def test_a_mistaken_argument_is_refused():
    for args, cause in [
        (["--token-cost", "nan"], "not a number"),
        (["--watch", "5", "some.log"], "not for a log"),
        (["http://"], "not a server's URL"),
        (["http://127.0.0.1:99999"], "not a server's URL"),
        (["a" * 5000], "cannot be read"),
    ]:
        result = CliRunner().invoke(main, ["doctor", "--json", *args])
        assert (type(result.exception), result.stdout) == (SystemExit, "") and cause in result.stderr


@given(
    st.sampled_from([vllm(40, [0.5, 0.25]), older("0.5", 400), LLAMA, sglang(2, "2.50")]),
    st.integers(0, 260),
    st.integers(0, 9),
    st.text("0.9, ", max_size=4),
)
def test_a_damaged_line_never_crashes_it(line, at, length, junk):
    assert "findings" in doctor(line[:at] + junk + line[at + length :])
