"""A rank loads the weights that the server was built with, or none."""

import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from app.config.server import ServerConfig
from app.plan.plan import plan_to_start
from engine.cache.batch import Span
from engine.errors import ConfigError
from engine.loader import digests, hub, identity
from engine.loader.checkpoint import Checkpoint
from engine.loader.overlay import FILE, read_overlay, save_overlay
from engine.model.spec import Runtime
from engine.native.loading import load_target
from engine.vllm.arguments import engine_arguments
from tests.support.gguf_files import write_gguf
from tests.support.hub import Hub
from tests.support.models import spec_of, stock

WEIGHTS = "model.safetensors"


def planned(name):
    return plan_to_start(ServerConfig(model=str(name))).resolved.spec


def logits_of(decoder):
    return decoder.forward([Span([5, 6, 7], range(1), 0, 3, num_logits=3)])


def logits(spec, **runtime):
    return logits_of(load_target(spec, Runtime(kv_cache_tokens=64, **runtime)))


def assert_refused(spec, file, **runtime):
    with pytest.raises(ConfigError, match=f"{file} .* restart the server"):
        logits(spec, **runtime)


def overwrite(path, other):
    """In place, and with the old time, as `cp -p` from an image in which all files have one time."""
    status = path.stat()
    path.write_bytes(other.read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """The tiny models' files take the way of a small checkpoint, or that of a large one."""
    if request.param == "large":
        monkeypatch.setattr(identity, "_HASHED_WHOLE_BYTES", 0)
        monkeypatch.setattr(identity, "_ALWAYS_READ_BYTES", 0)


@pytest.fixture(params=["safetensors", "gguf"])
def model(request, tiny, tmp_path):
    """A model's name, its file of weights, and a file of the same size with other weights."""
    if request.param == "gguf":
        own, other = (Path(write_gguf(tmp_path / f"{seed}.gguf", tiny(seed=seed))) for seed in (0, 1))
        return own, own, other
    folder = Path(shutil.copytree(tiny(), tmp_path / "model"))
    return folder, folder / WEIGHTS, Path(tiny(seed=1), WEIGHTS)


@pytest.mark.parametrize(
    "change",
    [overwrite, lambda path, other: os.truncate(path, 1000), lambda path, other: path.unlink()],
    ids=["overwritten", "truncated", "deleted"],
)
def test_a_changed_file_leaves_a_running_rank_alone_and_is_refused_by_a_new_one(model, size, change):
    name, file, other = model
    spec, original, modified = planned(name), file.read_bytes(), file.stat().st_mtime_ns
    running = load_target(spec, Runtime(kv_cache_tokens=64, cpu_kernels=False))
    before = logits_of(running)
    assert str(file) not in Path("/proc/self/maps").read_text()
    change(file, other)
    assert torch.equal(logits_of(running), before)
    assert_refused(spec, file.name)
    file.write_bytes(original)
    os.utime(file, ns=(modified, modified))
    assert torch.equal(logits(spec, cpu_kernels=False), before)


def test_a_file_that_is_touched_or_copied_is_the_same(model):
    name, file, _ = model
    before = logits(spec := planned(name))
    os.utime(file, (1, 1))
    assert torch.equal(logits(spec), before)
    os.replace(shutil.copy(file, f"{file}.copy"), file)
    assert torch.equal(logits(spec), before)


@pytest.mark.parametrize("size", ["large"], indirect=True)
def test_an_edit_that_samples_would_miss_is_refused_and_another_nodes_copy_is_not(model, size, monkeypatch):
    name, file, _ = model
    before = logits(spec := planned(name))
    os.replace(shutil.copy2(file, f"{file}.copy"), file)
    assert torch.equal(logits(spec), before)
    os.utime(file, (1, 1))  # This is all that an edit between the samples shows.
    assert_refused(spec, file.name)
    monkeypatch.setattr("socket.gethostname", lambda: "another-node")
    assert torch.equal(logits(spec), before)


def test_shards_that_appear_beside_the_file_are_refused(tiny, tmp_path):
    folder = Path(shutil.copytree(tiny(), tmp_path / "model"))
    spec = planned(folder)
    (folder / "adapter_model.safetensors").touch()
    assert torch.equal(logits(spec), logits(spec_of(tiny())))
    stock(tiny(seed=1)).save_pretrained(tmp_path / "sharded", max_shard_size="200KB")
    shutil.copytree(tmp_path / "sharded", folder, dirs_exist_ok=True)
    assert_refused(spec, "model.safetensors.index.json")
    sharded = planned(folder)
    assert torch.equal(logits(sharded), logits(spec_of(tiny(seed=1))))
    last = max(folder.glob("model-*"))
    save_file({key: -each for key, each in load_file(last).items()}, last, {"format": "pt"})
    assert_refused(sharded, last.name)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_file_that_is_swapped_during_loading_is_refused_and_poisons_no_cache(
    tiny, tmp_path, monkeypatch, quantization
):
    folder = Path(shutil.copytree(tiny(), tmp_path / "model"))
    spec, file, aside, read = planned(folder), folder / WEIGHTS, tmp_path / "aside", Checkpoint.read

    def swap_once(self, key, *args, **more):
        if "layers.1" in key and not aside.exists():
            file.rename(aside)
            shutil.copy(Path(tiny(seed=1), WEIGHTS), file)
        return read(self, key, *args, **more)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "read", swap_once)
        assert_refused(spec, WEIGHTS, quantization=quantization)
    aside.replace(file)
    assert torch.equal(*(logits(each, quantization=quantization) for each in (spec, spec_of(tiny()))))


def test_samples_notice_a_change_to_any_one_tensor(tiny, tmp_path):
    weights, file, seen = load_file(Path(tiny(), WEIGHTS)), tmp_path / WEIGHTS, set()
    for key in weights:
        save_file(weights | {key: weights[key] * 1.01}, file)
        seen.add(digests.digest_of(file, "samples"))
    assert len(seen) == len(weights)


def test_a_checkpoint_of_140_gb_is_identified_from_a_few_megabytes(tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    for shard in range(28):
        with (tmp_path / f"model-{shard}.safetensors").open("wb") as file:
            file.truncate(5 * 10**9)
    before = bytes_read()
    assert len(identity.identify_weights(str(tmp_path)).files) == 28
    assert bytes_read() - before < 32 << 20


def test_learned_weights_do_not_change_with_their_file(tmp_path):
    save_overlay({"w": torch.ones(4096)}, tmp_path)
    learned = read_overlay(tmp_path)
    with (tmp_path / FILE).open("r+b") as file:
        file.write(bytes(16384))
    assert torch.equal(learned["w"], torch.ones(4096))


@pytest.fixture(params=["safetensors", "gguf"])
def repository(request, tiny, tmp_path, monkeypatch):
    """A hub, and the files of a later commit with other weights."""

    def files(seed):
        if request.param == "gguf":
            return {"m-F32.gguf": Path(write_gguf(tmp_path / "m.gguf", tiny(seed=seed))).read_bytes()}
        return {file.name: file.read_bytes() for file in Path(tiny(seed=seed)).iterdir()}

    with Hub(files(0)).in_use(monkeypatch, tmp_path / "head") as server:
        yield server, files(1)


def test_every_node_gets_the_same_weights_after_the_branch_has_moved(repository, size, tiny, tmp_path):
    server, later = repository
    spec, expected = planned("maker/model"), logits(spec_of(tiny()))
    assert not [*tmp_path.glob("head/**/*.safetensors"), *tmp_path.glob("head/**/*.gguf")]
    assert torch.equal(logits(spec), expected)
    server.push(later)
    hub.fetch_at("maker/model", server.commit, list(later))  # Another program updates the cache.
    assert torch.equal(logits(spec), expected)
    with hub.download_to(str(tmp_path / "new node")):
        assert torch.equal(logits(spec), expected)
    server.history.clear()
    with hub.download_to(str(tmp_path / "after the history was rewritten")):
        assert_refused(spec, r"(model\.safetensors|m-F32\.gguf)")


def test_a_download_serves_without_the_hub_until_it_is_overwritten(repository, size, tmp_path, monkeypatch):
    _, later = repository
    before = logits(first := planned("maker/model"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.listing.cache_clear()
    second = planned("maker/model")
    file = hub.cached("maker/model", first.weights.files[0].name)
    os.utime(file)
    assert torch.equal(logits(first), before) and torch.equal(logits(second), before)
    file.write_bytes(later[file.name])
    assert_refused(first, file.name)
    assert_refused(second, file.name)


def test_a_mirror_that_lacks_the_commit_that_it_names_still_serves(repository, tiny):
    repository[0].stale = True
    assert torch.equal(logits(planned("maker/model")), logits(spec_of(tiny())))


def test_vllm_is_given_the_commit_and_its_config_is_checked_too(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("app.plan.plan.check_version", lambda: None)
    files = {file.name: file.read_bytes() for file in Path(tiny()).iterdir()}
    with Hub(files).in_use(monkeypatch, tmp_path / "cache") as server:
        resolved = plan_to_start(ServerConfig(model="maker/model", backend="vllm")).resolved
        with identity.verified_weights(resolved.spec):
            assert engine_arguments(resolved.spec, resolved.runtime, 1, 0, 4, {})["revision"] == server.commit
    folder = Path(shutil.copytree(tiny(), tmp_path / "model"))
    spec = plan_to_start(ServerConfig(model=str(folder), backend="vllm")).resolved.spec
    shutil.copy(Path(tiny(rms_norm_eps=0.1), "config.json"), folder)
    with pytest.raises(ConfigError, match=r"config\.json has changed"), identity.verified_weights(spec):
        pass
