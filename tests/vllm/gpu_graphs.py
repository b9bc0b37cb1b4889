"""vLLM's own choice of CUDA graphs, as it would make it on a GPU. Nothing is captured."""

from dataclasses import replace
from unittest import mock

import torch
from vllm import EngineArgs
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.worker.gpu import cudagraph_utils

from engine.vllm.arguments import METHOD, engine_arguments
from engine.vllm.internals import engine


def gpu_arguments(spec, runtime, depth, given=None):
    return engine_arguments(spec, replace(runtime, device="cuda"), 1, 1, depth, given or {})


def graph_manager(arguments, mode=CUDAGraphMode.FULL_AND_PIECEWISE):
    engine.register_speculative_method(METHOD, engine.ExternalDraftConfig)
    as_a_gpu = mock.patch.multiple(
        type(current_platform),
        support_static_graph_mode=lambda *_: True,
        check_and_update_config=lambda *_: None,
        get_global_graph_pool=lambda *_: None,
    )
    with as_a_gpu, mock.patch.object(cudagraph_utils, "get_pp_group"):
        config = EngineArgs(**arguments).create_engine_config()
        lengths = config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
        manager = cudagraph_utils.ModelCudaGraphManager(config, torch.device("cpu"), mode, lengths)
    manager._graphs_captured = True
    return manager
