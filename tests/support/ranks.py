"""A second tensor-parallel rank in another process, joined to this one by gloo."""

import multiprocessing
import os
import socket

import torch

from engine.device.parallel import Shard
from engine.loader import quantised_cache
from engine.native.loading import load_target
from engine.native.target import NativeTarget


def _follow(pipe, port):
    torch.set_num_threads(1)
    shard = Shard(1, 2)
    shard.join("127.0.0.1", port, "cpu", None)
    while message := pipe.recv():
        method, args, cache = message
        if method == "load":
            quantised_cache.user_cache = lambda folder=cache: folder
            target = NativeTarget(load_target(*args, shard), args[1])
            pipe.send((target.decoder.weights.layer_bytes, target.decoder.cache.nbytes))
        elif method == "add_adapter":
            pipe.send(target.adapters.add(*args))
        else:
            pipe.send(getattr(target, method)(*args))


class SecondRank:
    def __init__(self):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        listener = socket.create_server(("127.0.0.1", 0))
        port, context = listener.getsockname()[1], multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_follow, args=(theirs, port), daemon=True)
        self._process.start()
        Shard(0, 2).join("127.0.0.1", port, "cpu", listener.detach())

    def mirror(self, method, args, own):
        """Runs `own` here while the other rank runs `method`. Returns both results."""
        self.pipe.send((method, args, quantised_cache.user_cache()))
        return own(), self.pipe.recv()

    def close(self):
        self._process.kill()
        torch.distributed.destroy_process_group()
