"""The target with a colocated draft, and a second draft in a process of its own, sharing one device."""

import contextlib
import multiprocessing
import os
from dataclasses import replace

import torch

from engine.device.batch_limits import device_limits
from engine.model.spec import Runtime
from engine.native.target import NativeTarget
from engine.rounds.colocated import ColocatedProposer
from engine.wire.worker_loop import WorkerLoop
from proposers.drafting.drafter import Drafter
from tests.benchmarks.gpu.pair import decoder_of
from tests.benchmarks.gpu.scales import DEVICE

DRAFT = "draft"
GPU_FRACTIONS = {"target": 0.7, DRAFT: 0.15}


@contextlib.contextmanager
def worker(role, scale, node):
    """Gives its address and its draft's info, once it has loaded."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(role, scale, node, theirs), name=role, daemon=True)
    process.start()
    theirs.close()
    try:
        try:
            loaded = ours.recv()
        except EOFError:
            raise SystemExit(f"The {role} did not load.") from None
        yield loaded
    finally:
        process.kill()
        process.join()


def _serve(role, scale, node, pipe):
    loop = WorkerLoop(node, on_failure=lambda: os._exit(1))
    pipe.send((loop.address, loop.call(lambda: _load(role, scale, loop)).result()))
    pipe.poll(None)  # until the router's process is gone


def _load(role, scale, loop):
    torch.set_num_threads(1)
    drafter = Drafter(*_decoder(DRAFT, scale, GPU_FRACTIONS[DRAFT]))
    if role == DRAFT:
        loop.proposer_server.proposers[DRAFT] = drafter
    else:
        loop.rank_server.colocated[DRAFT] = ColocatedProposer(lambda: drafter)
        loop.rank_server.lead(NativeTarget(*_decoder(role, scale, sum(GPU_FRACTIONS.values()))))
    return drafter.info


def _decoder(role, scale, fraction):
    torch.manual_seed(int(role == DRAFT))
    seqs, rows = device_limits(DEVICE)
    runtime = Runtime(DEVICE, gpu_memory_share=0.9 * fraction, max_num_seqs=seqs, max_num_batched_tokens=rows)
    runtime = replace(runtime, quantization="auto" if role == DRAFT else None)  # as in a server
    decoder = decoder_of(scale, runtime, role == DRAFT)
    weights, cache = decoder.weights.layer_bytes + decoder.weights.head.nbytes, decoder.cache.nbytes
    print(f"The {role} reads {weights / 1e9:.3g} GB of weights, and has {cache / 1e9:.3g} GB of cache.")
    return decoder, runtime
