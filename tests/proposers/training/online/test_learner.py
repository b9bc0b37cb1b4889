import json
import logging
import resource
import shutil
import struct
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from engine.errors import ConfigError
from engine.loader.overlay import FILE
from engine.logs import logger
from proposers.training.online.comparison import PairedComparison
from proposers.training.online.learner import ENOUGH_NEW
from proposers.training.online.version_store import RECORD, VersionStore
from tests.support import heads
from tests.support.curves import CURVE
from tests.support.drafts import WORDY_VOCAB, with_pieces, with_words
from tests.support.engine import Engine, speculated
from tests.support.files import open_to_others, umask
from tests.support.learning import (
    as_noise,
    described,
    learner_of,
    learning_pair,
    narrow_prompts,
    plain_sample,
    samples_of,
    study,
)
from tests.support.models import VOCAB


@pytest.fixture(scope="module")
def pair(tiny):
    return learning_pair(tiny)


@pytest.fixture(scope="module")
def samples(pair):
    return samples_of(pair[0], narrow_prompts(160))


@pytest.fixture
def start(pair, tmp_path):
    """Starts a learner, after ending the last one."""
    started = []

    def start(folder=tmp_path / "learned", **options):
        for learner in started:
            learner.close()
        started.append(learner_of(pair[0], folder, **{"model": pair[1]} | options))
        return started[-1]

    yield start
    started[-1].close()


@pytest.fixture
def wait(monkeypatch):
    """Moves the clock on."""

    def wait(seconds):
        now = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: now() + seconds)

    return wait


def outcomes(status):
    return [trial.outcome for trial in status.curve]


def promoted(status):
    return status.promotions > 0


def work_until_it_wants_a_swap(learner, samples=()):
    serving = learner.wanted
    for sample in samples:
        learner.add(sample)
    while learner.wanted == serving:
        assert learner.work()


def served(target, proposer):
    return Engine(target, [proposer]).favour_speculation().run(narrow_prompts(16, seed=9), 24, depth=4)


def rate(outputs):
    counts = [each.ending.acceptance for each in outputs]
    return sum(each.tokens for each in counts) / sum(each.rounds for each in counts)


@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_a_drafter_learns_takes_over_holds_up_and_goes_quiet(pair, start, tmp_path, method):
    target, head = pair[0], method == "mtp"
    proposer = {"method": method, "model": heads.with_mtp(target, tmp_path / "mtp") if head else pair[1]}
    states = set()
    learner = start(**proposer)
    status = study(
        learner, samples_of(target, narrow_prompts(160), with_states=head), lambda s: states.add(s.state)
    )
    assert status.promotions == outcomes(status).count("promoted") > 0 and len(status.curve) >= 3
    assert (status.state, status.buffered, status.error) == ("collecting", 160, None)
    assert 25 < status.set_aside < 40 and status.curve[-1].trained_on == 160 - status.set_aside
    assert states == {"collecting", "training", "scoring"} and not learner.work()
    before, after = served(target, proposer), served(target, proposer | {"weights": learner.wanted})
    assert [each.tokens for each in before] == [each.tokens for each in after] and speculated(after)
    assert rate(after) > 1.25 * rate(before)

    fresh = samples_of(target, narrow_prompts(ENOUGH_NEW, seed=1), with_states=head)
    checked = study(learner, fresh, lambda now: now.curve != status.curve)
    assert checked.rollbacks == 0 and checked.version >= status.version


def test_a_large_gain_is_served_early_and_training_goes_on_while_it_pays(start, samples):
    first, *later = (status := study(start(), samples)).curve
    assert (first.outcome, first.trained_on) == ("promoted", 40) and status.promotions >= 2
    assert max(trial.candidate for trial in later) > 1.05 * first.candidate


def test_a_good_copy_is_promoted_after_200_declined_tries(start, samples, tmp_path):
    learner = start()
    for _ in range(200):
        learner._manager.decline(replace(CURVE[0], outcome="declined"))
    study(learner)
    record = tmp_path / "learned" / RECORD  # A record of the first release also counts the tries.
    record.write_text(json.dumps(json.loads(record.read_text()) | {"tries": 200}))
    status = study(start(), samples, promoted)
    assert outcomes(status)[-2:] == ["declined", "promoted"] and status.curve[-2].time == CURVE[0].time


def test_the_status_says_how_far_the_training_is(start, samples):
    seen = []
    status = study(start(), samples, lambda now: seen.append(now) or promoted(now))
    steps = [each for each in seen if each.to_train]
    assert [(each.epoch, each.trained, each.to_train) for each in steps] == [
        (1, n, 40) for n in range(4, 41, 4)
    ]
    assert all(each.seconds_left > 0 for each in steps)
    assert (status.epoch, status.to_train, status.seconds_left) == (0, 0, None)


def test_a_draft_with_another_tokenizer_learns(tiny, tmp_path):
    target = with_words(tiny(vocab_size=WORDY_VOCAB), tmp_path / "target")
    draft = with_pieces(tiny(noise=0.25, vocab_size=WORDY_VOCAB), tmp_path / "draft")
    with closing(learner_of(target, tmp_path / "learned", model=draft)) as learner:
        assert study(learner, samples_of(target, narrow_prompts(120)), promoted).promotions
        before, after = (served(target, {"model": draft, "weights": each}) for each in (None, learner.wanted))
    assert [each.tokens for each in before] == [each.tokens for each in after] and speculated(after)
    assert any(token >= VOCAB for each in after for token in each.tokens) and rate(after) > 1.1 * rate(before)


def deferred(status):
    return outcomes(status)[-1:] == ["deferred"]


def test_a_deferred_winner_serves_after_a_restart(pair, start, samples, tmp_path):
    before = study(start(), samples, deferred)
    options, spec = described(pair[0], tmp_path / "learned", model=pair[1])
    best, learner = VersionStore(tmp_path / "learned", options, spec).best(), start()
    status = study(learner)
    assert (before.version, status.version, status.promotions, learner.wanted) == (1, 2, 2, best)
    assert (status.curve[-1].outcome, status.curve[-1].candidate) == ("promoted", before.curve[-1].candidate)
    first, second = (
        served(pair[0], {"model": pair[1], "weights": v}) for v in sorted(map(str, tmp_path.glob("*/v*")))
    )
    assert rate(second) > rate(first) and speculated(second)


def test_a_deferred_winner_takes_over_if_the_next_pass_spoils_the_copy(start, samples):
    learner = start()
    before = study(learner, samples, deferred)
    learner._student.reset(None)
    learner._segment = learner._segment[:1]
    status = study(learner, until=lambda status: status.promotions == 2)
    assert outcomes(status)[-3:] == ["deferred", "declined", "promoted"] and status.version == 2
    assert status.curve[-1].candidate == before.curve[-1].candidate


DAMAGE = {
    "folder deleted": (shutil.rmtree, 0),
    "version deleted": (lambda folder: shutil.rmtree(folder / "v000001"), 0),
    "version cut": (lambda folder: (folder / "v000001" / FILE).write_bytes(b"cut"), 0),
    "record deleted": (lambda folder: (folder / RECORD).unlink(), 1),
    "record cut": (lambda folder: (folder / RECORD).write_bytes(b"{"), 1),
    "lock deleted": (lambda folder: (folder / "lock").unlink(), 1),
}


@pytest.fixture(scope="module")
def once_promoted(pair, samples, tmp_path_factory):
    learner = learner_of(pair[0], folder := tmp_path_factory.mktemp("once"), model=pair[1])
    study(learner, samples, promoted)
    learner.close()
    return folder


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_running_trainer_mends_its_folder_and_wants_only_what_is_there(
    pair, start, once_promoted, tmp_path, kind
):
    (damage, version), folder = DAMAGE[kind], shutil.copytree(once_promoted, tmp_path / "learned")
    learner = start()
    assert study(learner).version == 1
    damage(folder)
    with umask(0):
        assert study(learner).version == version and not open_to_others(folder)
    with pytest.raises(ConfigError, match="another trainer"):
        learner_of(pair[0], folder, model=pair[1])
    assert start().status().version == version


def test_learning_goes_on_after_its_folder_is_deleted(start, samples, once_promoted, tmp_path):
    folder, learner = shutil.copytree(once_promoted, tmp_path / "learned"), start()
    shutil.rmtree(folder)
    with umask(0):
        assert study(learner, samples, lambda status: status.promotions == 2).version == 2
    assert Path(learner.wanted, FILE).exists() and not open_to_others(folder)


def test_it_waits_for_enough_lessons_that_differ_and_gives_way_first(start, samples):
    seen = []
    learner = start(give_way=lambda: seen and seen.append(learner.status().state))
    seen.append("started")
    study(learner, [*samples[: ENOUGH_NEW - 1], plain_sample([1, 2, 3], [4, 5])])
    assert seen == ["started"] and learner.status().buffered == ENOUGH_NEW - 1
    study(learner, samples[ENOUGH_NEW:40], lambda status: status.state == "training")
    assert set(seen[1:]) == {"giving_way"}
    assert study(start(), samples[:7] * 20).curve == ()


def test_near_duplicates_of_what_it_learned_by_heart_are_not_scored(pair, start):
    prompts, learner = narrow_prompts(40), start()
    copies = [(*prompt, *extra) for extra in ((), (7,), ()) for prompt in prompts]
    status = study(learner, samples_of(pair[0], copies), lambda status: status.curve)
    sides = {}
    for buffered in learner._buffer.buffered():
        sides.setdefault(buffered.sample.tokens[:32], set()).add(buffered.prompt.group.set_aside)
        assert not (buffered.trained and buffered.prompt.group.set_aside)
    assert len(sides) == 40 and all(len(own) == 1 for own in sides.values())
    assert status.curve[0].scored_on == status.set_aside == 3 * sum(True in own for own in sides.values())


@pytest.mark.parametrize("seed", range(3))
def test_a_copy_trained_on_noise_does_not_come_into_service(tiny, start, seed):
    target, draft = tiny("llama"), tiny("llama", noise=0.15)
    taught = as_noise(samples_of(target, narrow_prompts(5 * 28, seed), 12, temperature=0.2 * seed), seed)
    learner = start(model=draft)
    for first in range(0, len(taught), 28):
        status = study(learner, taught[first : first + 28])
    assert len(status.curve) >= 5 and set(outcomes(status)) == {"declined"} and learner.wanted is None
    assert all(1.2 < trial.serving < 5 for trial in status.curve)
    assert any(trial.candidate != trial.serving for trial in status.curve)


def test_a_copy_trained_on_noise_that_was_promoted_by_luck_does_not_stay(tiny, start, monkeypatch):
    target, learner = tiny("llama"), start(model=tiny("llama", noise=0.15))
    with monkeypatch.context() as luck:
        luck.setattr(PairedComparison, "repays_swap", True)
        assert study(learner, as_noise(samples_of(target, narrow_prompts(60)), 0), promoted).version == 1
    for seed in range(1, 6):
        fresh = samples_of(target, narrow_prompts(ENOUGH_NEW, seed))
        if (status := study(learner, fresh, lambda status: status.rollbacks)).rollbacks:
            break
    assert (status.version, outcomes(status)[-1]) == (0, "rolled_back")


def test_a_spoiled_copy_goes_back_to_the_serving_weights(tiny, start):
    target, learner = tiny("llama"), start(model=tiny("llama", noise=0.15))
    before = {key: tensor.clone() for key, tensor in learner._student.tensors().items()}
    status = study(learner, as_noise(samples_of(target, narrow_prompts(60)), 0))
    assert status.curve[-1].candidate < status.curve[-1].serving
    assert all(tensor.equal(before[key]) for key, tensor in learner._student.tensors().items())


def test_a_clear_gain_is_confirmed_on_the_next_requests(pair, start, samples):
    learner = start()
    before = study(learner, samples, promoted)
    fresh = samples_of(pair[0], narrow_prompts(ENOUGH_NEW, seed=1))
    status = study(learner, fresh, lambda now: now.curve != before.curve)
    assert (outcomes(status)[-1], status.version) == ("confirmed", 1)


def test_a_version_is_rolled_back_when_the_traffic_changes(pair, start, samples, tmp_path):
    learner = start()
    study(learner, samples, promoted)
    # This traffic suits the original drafter, because the answers are its own.
    changed = samples_of(pair[1], narrow_prompts(ENOUGH_NEW, seed=1, instruction=1))
    status = study(learner, changed, lambda status: status.rollbacks)
    assert outcomes(status)[-1] == "rolled_back" and status.curve[-1].candidate > status.curve[-1].serving
    assert (status.version, status.promotions, status.rollbacks, learner.wanted) == (0, 1, 1, None)
    assert start().status().rollbacks == 1 and not list(tmp_path.glob("learned/v*"))


def test_a_restart_resumes_from_the_best_version_that_is_intact(pair, start, samples, tmp_path):
    learner = start()
    before = study(learner, samples, lambda status: status.promotions == 2)
    with pytest.raises(ConfigError, match="another trainer"):
        learner_of(pair[0], tmp_path / "learned", model=pair[1])
    best, learner = learner.wanted, start()
    assert (learner.wanted, learner.status().curve, learner.status().version) == (best, before.curve, 2)
    fresh = samples_of(pair[0], narrow_prompts(40, 2))
    trial = study(learner, fresh, lambda status: len(status.curve) > len(before.curve) + 1).curve[-1]
    assert min(trial.serving, trial.candidate) > 1.25 * before.curve[0].serving
    assert trial.trained_on > before.curve[-1].trained_on
    for folder in sorted(tmp_path.glob("learned/v*"))[1:]:
        Path(folder, FILE).write_bytes(Path(folder, FILE).read_bytes()[:-1])
    assert start().status().version == 1


def test_a_failed_swap_is_undone_and_tried_again_later(start, samples, tmp_path, wait):
    learner = start()
    work_until_it_wants_a_swap(learner, samples)
    learner.took_over(None)  # This reports an earlier swap, and must be ignored.
    assert not learner.work() and learner.status().promotions == 0
    learner.refused(learner.wanted, "No memory.")
    assert learner.wanted is None and not learner.work() and "No memory." in learner.status().error
    assert not list(tmp_path.glob("learned/v*"))
    wait(60)
    assert learner.work() and learner.wanted
    learner.took_over(learner.wanted)
    assert (learner.status().promotions, learner.status().error) == (1, None)


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_full_disk_shows_as_an_error_harms_nothing_and_is_tried_again(
    start, samples, tmp_path, wait, monkeypatch
):
    learner = start()
    before = study(learner, samples, promoted)
    saved = contents(tmp_path)
    monkeypatch.setattr(logger, "disabled", True)  # the log is a file too
    with files_of_at_most(100):
        status = study(learner)
        wait(15)
        assert learner.work() and not learner.work()
    assert "could not be written" in status.error and status.curve == before.curve
    assert contents(tmp_path) == saved
    wait(100)
    assert learner.work()
    learner.took_over(learner.wanted)
    assert learner.status().error is None and len(learner.status().curve) == len(before.curve) + 1


def test_nothing_of_a_request_reaches_the_disk_or_the_log(start, samples, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    caplog.set_level(logging.DEBUG, logger.name)
    learner = start()
    study(learner, samples, promoted)
    files = contents(tmp_path / "learned")
    assert set(files) == {"lock", RECORD, f"v000001/{FILE}"} and "promoted" in caplog.text
    record = json.loads(files[RECORD])
    assert set(record) == {
        *("format", "format_version", "method", "model", "target", "kept", "confirmed", "latest"),
        *("promotions", "rollbacks", "curve"),
    }
    written = b"".join(files.values()) + caplog.text.encode()
    written += written.replace(b" ", b"").replace(b"\n", b"")
    for buffered in learner._buffer.buffered()[:20]:
        digests = [buffered.prompt.answer, hash(buffered.sample.tokens[: buffered.sample.prompt_length])]
        traces = [form for value in digests for form in (b"%d" % value, struct.pack("<q", value))]
        traces.append(buffered.prompt.shingles[:2].tobytes())
        for run in (buffered.sample.tokens[24:32], buffered.sample.tokens[-12:]):
            traces += [struct.pack(f"<{len(run)}{kind}", *run) for kind in "Hiq"]
            traces.append(",".join(map(str, run)).encode())
        assert not any(trace in written for trace in traces)
