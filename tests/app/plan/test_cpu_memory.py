"""The default context and cache on a CPU, in containers of several sizes."""

import psutil
import pytest

from app.config.server import ServerConfig
from app.config.vllm_arguments import parse_server_config
from app.plan.plan import make_plan
from engine.cache import footprint
from engine.native.loading import load_target
from engine.native.target import NativeTarget
from tests.support.folders import LLAMA, dry_run, folder_of
from tests.support.logs import captured

GIB = 1 << 30
# The sizes of the real models, and the bytes of their weights.
_KEYS = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads max_position_embeddings"
SMOLLM3 = (2048, 36, 16, 4, 65536), 6_150_235_008
SMOLLM2, SMALL = ((2048, 24, 32, 32, 8192), 3_422_777_952), ((576, 30, 9, 3, 8192), 269_060_552)


def shaped(folder, model):
    sizes, weight_bytes = model
    name = folder_of(folder, LLAMA | dict(zip(_KEYS.split(), sizes, strict=True)))
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(weight_bytes)
    return name


@pytest.fixture
def container(tmp_path, monkeypatch):
    """container(gib) limits the group that encloses this process's own, on a very large machine."""
    (tmp_path / "cgroup/pod/own").mkdir(parents=True)
    (tmp_path / "cgroup/pod/own/memory.max").write_text("max\n")
    (tmp_path / "membership").write_text("0::/pod/own\n")
    monkeypatch.setattr(footprint, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(footprint, "_MEMBERSHIP", tmp_path / "membership")
    large = psutil.virtual_memory()._replace(total=1024 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: large)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    return lambda gib: (tmp_path / "cgroup/pod/memory.max").write_text(f"{int(gib * GIB)}\n")


def resolved_of(name, **settings):
    return make_plan(parse_server_config({"model": name, **settings})).resolved


def test_the_limit_of_either_version_of_cgroups_counts(container, tmp_path):
    assert footprint.machine_memory() == 1024 * GIB
    container(5)
    assert footprint.machine_memory() == 5 * GIB
    (tmp_path / "membership").write_text("4:memory:/docker/abc\n3:cpu:/\n")
    (tmp_path / "cgroup/memory").mkdir()
    (tmp_path / "cgroup/memory/memory.limit_in_bytes").write_text(str(3 * GIB))
    assert footprint.machine_memory() == 3 * GIB


@pytest.mark.parametrize("backend", ["native", "vllm"])
def test_a_long_context_is_whole_where_it_fits_and_else_is_cut_with_the_reason(container, tmp_path, backend):
    name = shaped(tmp_path / "model", SMOLLM3)
    container(23)
    plan = dry_run(name, backend=backend)
    assert plan["max_model_len"] == 65536 and "max_model_len_reason" not in plan
    container(12)
    plan, resolved = dry_run(name, backend=backend), resolved_of(name, backend=backend)
    assert 16384 < plan["max_model_len"] < 65536 and "Set max_model_len" in plan["max_model_len_reason"]
    assert plan["max_model_len"] == resolved.spec.max_model_len == resolved.runtime.kv_cache_tokens
    assert resolved_of(name, max_model_len=65536).runtime.kv_cache_tokens == 65536
    assert dry_run(name, backend=backend, device="cuda")["max_model_len"] == 65536


def test_everything_that_shares_the_machine_shortens_the_context(container, tmp_path):
    name, draft = shaped(tmp_path / "model", SMOLLM3), shaped(tmp_path / "draft", SMALL)

    def length(**settings):
        return resolved_of(name, **settings).spec.max_model_len

    container(16)
    alone, drafted = length(), length(speculative_config={"model": draft})
    assert (
        length(speculative_config={"model": draft, "device": "cuda"}) == alone < length(quantization="int8")
    )
    assert length(speculative_config={"model": draft, "learn": {"folder": str(tmp_path)}}) < drafted < alone
    assert length(tensor_parallel_size=8) < length(tensor_parallel_size=2) < alone
    assert length(dtype="float32") < alone / 2
    assert length(num_replicas=2) == length(autoscaling_config={"max_replicas": 2}) < alone / 2


def test_the_default_pair_keeps_its_cache_from_8_gb_on(container, tmp_path):
    name, draft = shaped(tmp_path / "model", SMOLLM2), {"model": shaped(tmp_path / "draft", SMALL)}
    sizes = {}
    for gib in (4, 6.5, 7.6, 512):
        container(gib)
        sizes[gib] = resolved_of(name, speculative_config=draft).runtime.kv_cache_tokens
    assert 2048 == sizes[4] < sizes[6.5] < sizes[7.6] == sizes[512] == 8192


def test_on_a_cluster_a_rank_goes_by_its_own_node_says_so_and_takes_memory_only_as_it_fills(
    container, tiny, caplog
):
    container(512)
    plan = make_plan(ServerConfig(model=tiny(max_position_embeddings=1 << 22)))
    resolved = plan.sizing.on_nodes(plan.resolved, replicas=1)
    container(4)
    before = psutil.Process().memory_info().rss
    with captured(caplog):
        target = NativeTarget(load_target(resolved.spec, resolved.runtime), resolved.runtime)
    length = target.reset().max_model_len
    assert GIB / 2 < target.decoder.cache.nbytes < 2 * GIB and length < 1 << 22
    assert psutil.Process().memory_info().rss - before < GIB / 4
    assert f"The context is {length} tokens" in caplog.text and "Set max_model_len" in caplog.text
