"""The target and the draft, each behind the wire in a process of its own, sharing one device."""

import contextlib
import multiprocessing
import os

import torch

from engine.device.batch_limits import device_limits
from engine.model.spec import Runtime
from engine.native.benchmark import random_decoder
from engine.native.target import NativeTarget
from engine.wire.worker_loop import WorkerLoop
from proposers.drafting.drafter import Drafter
from tests.benchmarks.gpu.scales import DEVICE

DRAFT = "draft"
GPU_FRACTIONS = {"target": 0.8, DRAFT: 0.2}  # as in configs/one-gpu.yaml


@contextlib.contextmanager
def worker(role, spec, node):
    """Gives its address, and a draft's info, once it has loaded."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(role, spec, node, theirs), name=role, daemon=True)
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


def _serve(role, spec, node, pipe):
    loop = WorkerLoop(node, on_failure=lambda: os._exit(1))
    pipe.send((loop.address, loop.call(lambda: _load(role, spec, loop)).result()))
    pipe.poll(None)  # until the router's process is gone


def _load(role, spec, loop):
    torch.set_num_threads(1)
    torch.manual_seed(int(role == DRAFT))
    seqs, rows = device_limits(DEVICE)
    share = 0.9 * GPU_FRACTIONS[role]
    runtime = Runtime(DEVICE, gpu_memory_share=share, max_num_seqs=seqs, max_num_batched_tokens=rows)
    decoder = random_decoder(spec, runtime)
    weights, cache = decoder.weights.layer_bytes + decoder.weights.head.nbytes, decoder.cache.nbytes
    print(f"The {role} reads {weights / 1e9:.3g} GB of weights, and has {cache / 1e9:.3g} GB of cache.")
    if role == DRAFT:
        drafter = loop.proposer_server.proposers[DRAFT] = Drafter(decoder, runtime)
        return drafter.info
    loop.rank_server.lead(NativeTarget(decoder, runtime))
    return None
