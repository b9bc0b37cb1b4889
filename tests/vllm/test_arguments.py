"""What vLLM's own code makes of our arguments on a GPU."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import CUDAGraphMode, ParallelConfig
from vllm.distributed.device_communicators import custom_all_reduce
from vllm.platforms.interface import Platform
from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

from deployments.target.rank import local_gpus
from engine.errors import ConfigError
from engine.model.spec import Runtime
from engine.vllm.arguments import check_arguments, engine_arguments
from engine.vllm.graphs import cheap_to_pad
from tests.support.models import spec_of
from tests.vllm.gpu_graphs import gpu_arguments, graph_manager

DEPTH = 8


def arguments_for(tiny, running, rows, given=None):
    runtime = Runtime(max_num_seqs=running, max_num_batched_tokens=rows)
    return gpu_arguments(spec_of(tiny()), runtime, DEPTH, given)


def full_graphs(manager, running):
    """The (requests, rows of each) that replay as one graph."""
    return {
        (count, each)
        for count in range(1, running + 1)
        for each in range(1, DEPTH + 2)
        if manager.dispatch(count, count * each, each, 0, each).cg_mode == CUDAGraphMode.FULL
    }


@pytest.mark.parametrize(("running", "rows"), [(1, 2048), (4, 48), (16, 16), (256, 2048), (1024, 8192)])
def test_plain_decoding_and_chains_of_every_length_get_a_full_graph(tiny, running, rows):
    manager = graph_manager(arguments_for(tiny, running, rows))
    shapes = {(count, each) for count in range(1, running + 1) for each in range(1, DEPTH + 2)}
    assert full_graphs(manager, running) == {(n, each) for n, each in shapes if n * each <= min(rows, 1024)}
    assert len(manager._capture_descs[CUDAGraphMode.FULL]) < 400


def test_without_the_schedule_only_the_longest_chain_would(tiny):
    arguments = arguments_for(tiny, 16, 2048)
    del arguments["speculative_config"]["num_speculative_tokens_per_batch_size"]
    assert {each for _, each in full_graphs(graph_manager(arguments), 16)} == {DEPTH + 1}


@pytest.mark.parametrize(
    "given",
    [
        {"max_cudagraph_capture_size": 16},
        {"compilation_config": {"decode_cudagraph_capture_request_sizes": [1, 2, 4, 8, 16]}},
    ],
)
def test_the_users_graph_sizes_stand(tiny, given):
    manager = graph_manager(arguments_for(tiny, 64, 2048, given))
    assert max(count for count, _ in full_graphs(manager, 64)) == 16


def test_the_limit_on_running_requests_is_not_the_users_to_set():
    with pytest.raises(ConfigError, match="cannot set max_num_active_seqs"):
        check_arguments({"max_num_active_seqs": 2})


@pytest.mark.parametrize(
    ("lengths", "cheap"),
    [([], False), ([3, 3], False), ([8, 0, 2], True), ([8] + [0] * 31, False), ([3] * 60 + [1] * 4, True)],
)
def test_padding_is_for_small_or_nearly_even_passes(lengths, cheap):
    assert cheap_to_pad(lengths) == cheap


@pytest.mark.parametrize(
    ("places", "fast"),
    [(["a5", "a2"], True), (["a3", "a1", "a0", "a7"], True), (["a5", "a5"], False), (["a0", "b0"], False)],
)
def test_each_rank_gets_its_gpu_and_reaches_its_peers(tiny, monkeypatch, places, fast):
    """A place is a node's letter and a GPU's number."""

    class Gpus(Platform):
        device_control_env_var = "CUDA_VISIBLE_DEVICES"

    monkeypatch.setattr(custom_all_reduce, "current_platform", Gpus())
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda own, peer: own != peer)
    sites = [SimpleNamespace(node=node, gpus=(gpu,)) for node, gpu in places]
    for rank, site in enumerate(sites):
        gpus, own = local_gpus(sites, rank)
        for name, value in {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "LOCAL_RANK": own, "RANK": rank}.items():
            monkeypatch.setenv(name, str(value))
        arguments = engine_arguments(spec_of(tiny()), Runtime("cuda"), len(sites), len(gpus), DEPTH, {})
        _, _, local_rank = ExecutorWithExternalLauncher._distributed_args(None)
        index = ParallelConfig.get_local_gpu_index(SimpleNamespace(**arguments), local_rank)
        assert gpus[Gpus.logical_device_id_to_visible_device_id(index)] == site.gpus[0]
        assert arguments["disable_custom_all_reduce"] != fast
        assert not fast or custom_all_reduce._can_p2p(rank, len(sites))
