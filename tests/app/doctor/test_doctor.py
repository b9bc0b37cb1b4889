"""The doctor on mixed traffic, as the real router counts it on a scripted target and clock."""

import json
import random
import re
from dataclasses import replace

import pytest
from click.testing import CliRunner

from app.cli.main import main
from app.doctor.diagnosis import summarize_speedup
from app.doctor.outages import faults
from app.doctor.server import diagnose_server
from engine.samples import LearningStatus
from tests.support.curves import LEARNED
from tests.support.engine import Engine
from tests.support.local import LocalServer
from tests.support.scripted import scripted_router
from tests.support.traffic import Deployment, Wave


def diagnose(deployment, *waves, period=None):
    deployment.serve(*waves)
    return diagnose_server(deployment.stats(), period=period)


def causes(diagnosis):
    return [finding.cause for finding in diagnosis.findings]


def default():
    return Deployment().lookup().draft()


def test_healthy_traffic_gets_no_finding():
    diagnosis = diagnose(default(), Wave(times=3), Wave(depth=4, tag="code", times=3), Wave(temperature=0.7))
    assert (diagnosis.pays, diagnosis.findings) == (True, [])
    assert diagnosis.recommended_num_speculative_tokens == diagnosis.num_speculative_tokens
    assert 0 < diagnosis.draft_acceptance_rate < 1


def test_a_few_deep_requests_that_take_most_of_the_time_come_first_and_the_gains_come_true():
    usual, hot = Wave(0.8, times=36), Wave(0.3, temperature=1.5, times=6)
    deep = Wave(0.62, depth=16, times=15)
    deployment = default()
    seconds = deployment.serve(usual, hot, deep)
    by_depth = deployment.stats()["breakdowns"]["depth"]
    assert by_depth["16"]["num_rounds"] < by_depth["auto"]["num_rounds"] and by_depth["16"]["speedup"] < 0.8
    diagnosis = diagnose(deployment)
    assert causes(diagnosis) == ["depth_too_large", "high_temperature"]
    depth, temperature = diagnosis.findings
    best = depth.setting["num_speculative_tokens"]
    assert (diagnosis.num_speculative_tokens, diagnosis.recommended_num_speculative_tokens) == (16, best)
    assert depth.time_share > 0.5

    shallower = default().serve(usual, hot, replace(deep, depth=best))
    assert seconds / shallower == pytest.approx(depth.overall_gain, rel=0.1)
    cooler = default().serve(usual, replace(hot, rate=0.8, **temperature.setting), deep)
    assert seconds / cooler == pytest.approx(temperature.overall_gain, rel=0.05)


def test_a_large_gain_comes_first_although_it_is_too_uncertain_to_name():
    waves = Wave(0.8, times=12), Wave(0.3, temperature=1.5, times=2), Wave(0.65, depth=16, times=5)
    diagnosis = diagnose(default(), *waves)
    assert causes(diagnosis) == ["depth_too_large", "high_temperature"]
    depth = diagnosis.to_json()["findings"][0]
    assert not any(value for key, value in depth.items() if key.endswith(("gain", "speedup")))


def test_advice_gives_the_value_and_who_gains_how_much():
    (finding,) = diagnose(default(), Wave(0.8, times=20), Wave(0.3, temperature=1.5, times=2)).findings
    assert finding.predicted_gain > 1.8 > 1.25 > finding.overall_gain > 1.05
    assert finding.advice == (
        "Where the answers allow it, set temperature to 0.7 or less on those requests. "
        "The requests concerned, which take "
        f"{finding.time_share:.0%} of the decoding time, would run about "
        f"{finding.predicted_gain:.2f}x as fast as now. "
        f"Overall that is {finding.overall_gain:.2f}x as fast as now."
    )


@pytest.mark.parametrize(
    ("speedup", "words", "pays"),
    [(0.94, "does not pay", False), (1.04, "makes little difference", False), (1.046, "pays", True)],
)
def test_the_headline_agrees_with_its_figure(speedup, words, pays):
    assert summarize_speedup(speedup, True) == (
        f"Speculation {words}: it runs at {speedup:.2f}x the speed of plain decoding.",
        pays,
    )


def test_a_slow_draft_is_not_promised_to_speed_up_a_lookups_requests():
    deployment = Deployment().lookup(every=50).draft(slowness=0.7)
    diagnosis = diagnose(deployment, Wave(times=8), Wave(method="suffix", times=3))
    assert "draft_too_slow" in causes(diagnosis) and "better_proposer" not in causes(diagnosis)
    assert not re.search(r"\dx|serve these", " ".join(finding.advice for finding in diagnosis.findings))


def test_a_quick_draft_is_and_the_promise_comes_true():
    usual, looked_up = Wave(times=8), Wave(method="suffix", times=6)
    (finding, *_) = diagnose(Deployment().lookup(every=50).draft(), usual, looked_up).findings
    assert finding.setting == {"method": "draft", "num_speculative_tokens": "auto"}
    before, after = (
        Deployment().lookup(every=50).draft().serve(replace(looked_up, method=m)) for m in ("suffix", "draft")
    )
    assert before / after == pytest.approx(finding.predicted_gain, rel=0.1)


def test_where_every_depth_loses_the_advice_is_off_and_it_holds():
    deployment = Deployment().draft(slowness=0.8)
    advised = [diagnose(deployment, Wave(0.5, depth=16, times=2))]
    advised += [diagnose(deployment, Wave(0.5, depth=0)) for _ in range(3)]
    assert advised[0].speedup < 0.25 and advised[0].summary.endswith("Turn it off.")
    assert [each.recommended_num_speculative_tokens for each in advised] == [0] * 4
    assert advised[0].findings[0].predicted_speedup == 1


def test_a_round_without_a_draft_is_a_plain_round_however_busy_the_host():
    deployment = Deployment().lookup(every=60)
    deployment.router.target._trip = 0.015
    diagnosis = diagnose(deployment, Wave(depth=1, batch=4, tokens=130))
    assert 0 < diagnosis.num_drafts < 10 and diagnosis.speedup == pytest.approx(1, abs=0.02)
    assert "does not pay" not in diagnosis.summary


def test_a_small_speedup_comes_with_a_decision():
    diagnosis = diagnose(Deployment().lookup(every=25), Wave(times=4))
    assert round(diagnosis.speedup, 2) in (1.03, 1.04) and "Keep it on" in diagnosis.summary
    assert diagnosis.recommended_num_speculative_tokens == "auto"


def test_thin_evidence_gets_advice_but_no_number():
    (finding, *_) = diagnose(default(), Wave(0.8, depth=16, tokens=75)).findings
    assert (finding.setting, finding.predicted_gain) == ({"num_speculative_tokens": "auto"}, None)
    assert "Too few guesses" in finding.advice and not re.search(r"\dx", finding.advice)


def test_every_depth_is_judged():
    diagnosis = diagnose(default(), Wave(0.8, times=20), Wave(0.8, depth=1, times=4), Wave(0.8, depth=32))
    assert sorted(causes(diagnosis)) == ["depth_too_large", "depth_too_small"]


def test_every_proposer_is_judged_and_none_is_blamed_on_its_requests():
    deployment = Deployment().draft("good").draft("stranger", skill=0.2).draft("slow", 0.8)
    stranger = Wave(method="stranger", depth=2, temperature=0.9, tag="trial", times=3)
    diagnosis = diagnose(deployment, Wave(method="good", times=20), stranger, Wave(method="slow", times=3))
    named = {
        f.cause: re.search("stranger|slow |good", f.message.partition(":")[2])[0]
        for f in diagnosis.findings
        if not f.setting
    }
    assert (named, diagnosis.pays) == ({"draft_mismatch": "stranger", "draft_too_slow": "slow "}, True)
    assert [f.setting["method"] for f in diagnosis.findings if f.setting] == ["good", "good"]
    assert all(f.predicted_gain is None for f in diagnosis.findings if not f.setting)


def test_a_draft_that_has_not_guessed_lately_is_still_the_one_that_is_judged():
    deployment = Deployment().lookup(every=1000).draft(slowness=8)
    costs = deployment.router.handles[-1].pass_seconds
    costs.observe(1, costs(1))  # A draft that had never been timed would get one probe.
    diagnosis = diagnose(deployment, Wave(tokens=150))
    assert deployment.stats()["speculation"]["guesses"] == 0
    assert causes(diagnosis) == ["draft_too_slow"]


def test_of_two_causes_that_overlap_the_one_that_fits_is_named():
    weak = Wave(0.2, 3, temperature=0.9, tag="poems", times=3)
    assert causes(diagnose(default(), Wave(depth=3, times=6), weak))[0] == "high_temperature"
    also_warm = Wave(depth=3, temperature=0.9, times=4)
    found = causes(diagnose(default(), Wave(depth=3, times=6), weak, also_warm))
    assert "weak_category" in found and "high_temperature" not in found


def test_only_an_adapter_that_is_guessed_badly_is_named():
    deployment = default()
    waves = Wave(times=4), Wave(adapter="close", times=4), Wave(0.3, adapter="far", times=4)
    (finding,) = [each for each in diagnose(deployment, *waves).findings if each.cause == "weak_adapter"]
    assert "'far'" in finding.message and "`learn" in finding.advice
    by_adapter = deployment.stats()["breakdowns"]["adapter"]
    assert by_adapter["far"]["hit_rate"] < 0.4 < 0.65 < by_adapter["close"]["hit_rate"]


def test_speculation_is_not_turned_off_for_all_because_some_requests_are_guessed_badly():
    waves = Wave(0.95, 3, times=2), Wave(0.0, 3, tag="runes", times=4)
    diagnosis = diagnose(Deployment().draft(slowness=0.3), *waves)
    assert (causes(diagnosis), diagnosis.pays) == (["weak_category", "depth_too_large"], False)
    assert diagnosis.recommended_num_speculative_tokens == "auto" and "Keep it on" in diagnosis.summary


def test_the_load_and_the_drafts_context():
    (load,) = diagnose(default(), Wave(times=3), Wave(batch=24, tokens=20)).findings
    assert load.cause == "load_too_high" and load.setting["num_replicas"] > 1
    (context,) = diagnose(Deployment().draft(context=100), Wave(times=4), Wave(prompt=120)).findings
    assert (context.cause, context.setting) == ("long_context", {"max_model_len": 8192})
    assert context.predicted_gain > 2 > context.overall_gain > 1.1


def test_the_period_is_the_one_asked_for_and_is_named():
    deployment = default()
    deployment.serve(Wave(0.8, times=40))
    deployment.idle(61)
    deployment.serve(Wave(0.5, depth=16, tokens=80))
    stats = deployment.stats()
    for period, when, pays in (
        ("1m", "last minute", False),
        ("10m", "ten minutes", True),
        ("all", "started", True),
    ):
        diagnosis, view = diagnose_server(stats, period=period), stats["recent"].get(period, stats)
        assert (diagnosis.period, diagnosis.pays) == (period, pays)
        assert when in diagnosis.summary and f"{view['speculation']['speedup']:.2f}x" in diagnosis.summary
    assert diagnose_server(stats).period == "10m"
    deployment.idle(601)
    assert (diagnose(deployment).period, causes(diagnose(deployment, period="10m"))) == (
        "all",
        ["too_little_data"],
    )
    deployment.serve(Wave(0.8, times=2))
    watched = diagnose_server(deployment.stats(), stats)
    assert (watched.period, watched.findings) == ("watched", [])


@pytest.mark.parametrize("waves", [(), (Wave(times=3),)])
def test_a_failed_swap_and_a_draft_that_is_down_are_named_with_or_without_traffic(waves):
    deployment = default()
    deployment.details["proposer_error"] = "/no/such/draft has no config.json"
    failed = diagnose(deployment, *waves).findings[0]
    assert failed.cause == "proposer_error" and "/no/such/draft has no config.json" in failed.message
    assert failed.advice.endswith("served with suffix, draft.")
    deployment.router.target.down.add("draft")
    diagnosis = diagnose(deployment, *waves)
    assert causes(diagnosis)[:2] == ["proposer_error", "draft_lost"]
    assert causes(diagnosis).count("draft_lost") == 1
    deployment.router.set_handles([])
    assert "no_proposer" not in causes(diagnosis := diagnose(deployment))
    assert causes(diagnosis)[0] == "proposer_error"


def test_a_server_whose_only_speculation_is_prediction():
    deployment = Deployment()
    assert causes(diagnose(deployment, Wave())) == ["no_proposer"]
    assert causes(diagnose(deployment, Wave(predicted=True, tokens=10))) == ["too_little_data"]
    diagnosis = diagnose(deployment, Wave(predicted=True, tokens=200))
    assert (diagnosis.pays, diagnosis.findings) == (True, [])
    assert 0 < diagnosis.draft_acceptance_rate < 1


def test_the_route_and_the_command_take_a_period(tiny):
    with LocalServer(Engine(tiny(), [{"method": "ngram"}])) as server:
        answers = {period: server.http.get(f"/doctor?period={period}") for period in ("1m", "all", "2h")}
        assert [answers[period].json()["period"] for period in ("1m", "all")] == ["1m", "all"]
        assert answers["2h"].status_code == 400 and "10m" in answers["2h"].text
        printed = CliRunner().invoke(main, ["doctor", server.url, "--period", "1m", "--json"]).stdout
        assert json.loads(printed)["period"] == "1m"


def naming(diagnosis, words):
    return [finding.cause for finding in diagnosis.findings if words in finding.advice]


@pytest.mark.parametrize(
    ("deployment", "waves", "tune", "learn"),
    [
        (Deployment, [Wave()], ["no_proposer"], []),
        (lambda: Deployment().lookup(every=50), [Wave(times=3)], ["few_matches"], []),
        (lambda: Deployment().draft(), [Wave(0.25, 1, times=4)], ["draft_mismatch"], ["draft_mismatch"]),
        (lambda: Deployment().draft(), [Wave(0.0, times=4)], ["draft_mismatch"], []),
        (lambda: Deployment().draft(slowness=0.8), [Wave(0.6, prompt=200, times=6)], ["draft_too_slow"], []),
        (default, [Wave(times=6), Wave(0.25, tag="poems", times=3)], [], ["weak_category"]),
        (default, [Wave(0.5, times=10)], [], []),
    ],
)
def test_tuning_and_learning_are_named_where_they_could_help(deployment, waves, tune, learn):
    diagnosis = diagnose(deployment(), *waves)
    assert (naming(diagnosis, "`outrider tune "), naming(diagnosis, "`learn: {folder")) == (tune, learn)


@pytest.mark.parametrize(
    ("rate", "change", "learns", "found"),
    [
        (0.5, {}, False, ["could_learn"]),
        (0.8, {}, False, []),
        (0.5, {}, True, []),
        (0.5, {"method": "eagle3"}, False, []),
        (0.5, {"method": "mtp", "inside_target": True}, False, []),
    ],
)
def test_narrow_traffic_suggests_learning_to_a_draft_with_room_to_improve(rate, change, learns, found):
    deployment = Deployment().draft()
    deployment.cluster.learning |= {"draft": LEARNED} if learns else {}
    deployment.serve(Wave(rate, times=14))
    stats = deployment.stats()
    tokens = stats["recent"]["10m"]["tokens"]
    tokens["cached"] = 0.75 * tokens["prompt"]
    stats["replicas"][0]["proposers"][0] |= change
    diagnosis = diagnose_server(stats)
    assert causes(diagnosis) == found and 0 < diagnosis.draft_acceptance_rate < 1
    for finding in diagnosis.findings:
        assert (finding.severity, finding.predicted_gain, "75%" in finding.message) == ("info", None, True)


@pytest.mark.parametrize("waves", [(), (Wave(times=3),)])
def test_a_trainer_that_is_down_or_failing_is_named_with_or_without_traffic(waves):
    deployment, full = default(), "No space left on device"
    deployment.cluster.learning |= {
        "draft": replace(LEARNED, error=full),
        "b": LearningStatus("down", error="Killed"),
    }
    failing, down, *_ = diagnose(deployment, *waves).findings
    assert (failing.cause, down.cause) == ("trainer_error", "trainer_down")
    assert failing.message.endswith(full) and failing.advice.endswith("with version 4.")
    assert down.message == "The trainer of b is down: Killed"


def test_a_trainer_is_starved_only_if_it_gives_way_for_minutes_on_end():
    deployment, found = default(), []
    deployment.serve(Wave(times=3))
    for state in ("giving_way", "training", "giving_way", "giving_way", "scoring"):
        deployment.cluster.learning["draft"] = LearningStatus(state)
        deployment.idle(200)
        found.append(naming(diagnose(deployment), "a device of its own"))
    assert found == [[], [], [], ["trainer_starved"], []]


def test_a_server_that_does_not_report_on_learning():
    deployment = default()
    deployment.serve(Wave(times=3))
    assert diagnose_server({k: v for k, v in deployment.stats().items() if k != "learning"}).pays


def random_mix(seed):
    pick, deployment = random.Random(seed).choice, Deployment()
    names = pick([["a"], ["a", "suffix"], ["a", "b"], ["a", "b", "suffix"], ["suffix"], []])
    for name in names:
        if name == "suffix":
            deployment.lookup(every=pick([2, 50]))
        else:
            share = (0, 1) if "b" not in names else (0, 0.5) if name == "a" else (0.5, 1)
            options = pick([0.02, 0.1, 0.6]), pick([1, 1, 0.3]), pick([None, None, 130])
            deployment.draft(name, *options, share=share, depth=pick(["auto", "auto", 2, 12]))
    for _ in range(pick([2, 3, 5])):
        batch = pick([1, 1, 1, 2, 10])
        wave = Wave(
            rate=pick([0.1, 0.4, 0.75, 0.75, 0.95]),
            depth=pick([None, None, None, "auto", 0, 1, 4, 16, 40]),
            temperature=pick([0, 0, 0.8, 1.5]),
            tag=pick([None, "x", "y"]),
            method=pick([None, None, *names]),
            tokens=pick([12, 50, 90]) if batch < 10 else 14,
            prompt=pick([8, 8, 140]),
            batch=batch,
            times=pick([1, 2]),
            predicted=pick([False] * 5 + [True]),
        )
        deployment.serve(wave)
    return deployment


@pytest.mark.parametrize("seed", range(60))
def test_on_any_mix_the_diagnosis_agrees_with_itself(seed):
    stats = random_mix(seed).stats()
    diagnosis = diagnose_server(stats)
    json.dumps(diagnosis.to_json(), allow_nan=False)
    findings, shown = diagnosis.findings, round(diagnosis.speedup or 0, 2)
    assert diagnosis.pays or findings
    if diagnosis.speedup_is_measured:
        assert diagnosis.speedup == pytest.approx(stats["speculation"]["speedup"] or diagnosis.speedup)
        assert f"{shown:.2f}x" in diagnosis.summary
        assert ("does not pay" in diagnosis.summary, diagnosis.pays) == (shown < 0.95, shown >= 1.05)

    gains = [each.overall_gain for each in findings if each.severity == "warning" and each.overall_gain]
    assert gains == sorted(gains, reverse=True)
    for finding in findings:
        assert all(f" to {value}" in finding.advice for value in finding.setting.values())
        assert finding.predicted_gain or not finding.setting or "how much that gains" in finding.advice
        if gain := finding.predicted_gain:
            assert 0 < finding.time_share <= 1 < finding.overall_gain <= gain + 1e-9
            assert 1 - 1 / finding.overall_gain == pytest.approx(finding.time_share * (1 - 1 / gain))
            assert f"{gain:.2f}x" in finding.advice
            assert finding.time_share > 0.995 or f"{finding.overall_gain:.2f}x" in finding.advice
    assert causes(diagnosis).count("load_too_high") <= 1
    assert len(naming(diagnosis, "outrider tune")) <= 1

    changes = [finding for finding in findings if "num_speculative_tokens" in finding.setting]
    assert sum(finding.time_share for finding in changes) <= 1 + 1e-9
    for finding in changes:
        best, ran = finding.setting["num_speculative_tokens"], re.search(r"ran at ([\d.]+)x", finding.message)
        now = float(ran[1]) if ran else diagnosis.speedup
        assert best == "auto" or (best == 0 and now <= 1)
        if finding.predicted_gain:
            assert finding.predicted_speedup / finding.predicted_gain == pytest.approx(now, abs=0.02)
    recommended = (
        changes[0].setting["num_speculative_tokens"] if changes else diagnosis.num_speculative_tokens
    )
    assert diagnosis.recommended_num_speculative_tokens == recommended
    assert bool(re.search("Keep it on|Turn it off", diagnosis.summary)) == (
        bool(shown) and not diagnosis.pays
    )


def test_a_kernel_that_failed_its_check_is_named_with_its_model():
    router, _ = scripted_router()
    router.target.info = replace(router.target.info, kernel_faults=("The norm kernel cannot run.",))
    router.handles[0].info = replace(router.handles[0].info, kernel_faults=("The matmul kernel differs.",))
    found = [(each.cause, each.message) for each in faults([router.describe()])]
    assert found == [
        ("kernel_fault", "A kernel failed its check for the target: The norm kernel cannot run."),
        ("kernel_fault", "A kernel failed its check for scripted: The matmul kernel differs."),
    ]
