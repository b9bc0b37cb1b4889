"""A trainer's side of a weight transfer over gloo, in the order of TRL's calls."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from engine.transfer.packing import chunks

CHUNK_BYTES = 10_008  # Most tensors span several chunks, and the size is not aligned.


def our_layout(tensors):
    """Yields each broadcast's size, and its pieces as (tensor, start, offset, size)."""
    for pieces in chunks([each.nbytes for each in tensors], CHUNK_BYTES):
        yield pieces[-1].offset + pieces[-1].size, pieces


class GlooTrainer:
    def __init__(self, http, layout=our_layout):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        self._http, self._layout, patience = http, layout, timedelta(seconds=60)
        listener, size = (
            socket.create_server(("127.0.0.1", 0)),
            1 + http.get("/get_world_size").json()["world_size"],
        )
        port = listener.getsockname()[1]
        info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": size}
        info |= {"packed": True, "packed_buffer_size_bytes": CHUNK_BYTES}
        with ThreadPoolExecutor(1) as pool:
            joined = pool.submit(http.post, "/init_weight_transfer_engine", json={"init_info": info})
            self._store = dist.TCPStore(
                "127.0.0.1", port, size, True, patience, master_listen_fd=listener.detach(), use_libuv=False
            )
            self._group = dist.ProcessGroupGloo(self._store, 0, size, patience)
            joined.result().raise_for_status()

    def send(self, named, dies_after=None, lists=True):
        """Returns the reply to /update_weights. The trainer may die after so many broadcasts."""
        tensors = [each.detach().contiguous() for each in named.values()]
        dtypes = [str(each.dtype).removeprefix("torch.") for each in tensors]
        info = {"names": list(named), "dtype_names": dtypes, "shapes": [list(each.shape) for each in tensors]}
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(
                self._http.post, "/update_weights", json={"update_info": info if lists else {}}
            )
            for number, (length, pieces) in enumerate(self._layout(tensors)):
                if number == dies_after:
                    del self._group, self._store
                    break
                buffer = torch.zeros(length, dtype=torch.uint8)
                for index, start, offset, size in pieces:
                    buffer[offset : offset + size] = (
                        tensors[index].view(-1).view(torch.uint8)[start : start + size]
                    )
                self._group.broadcast(buffer, 0).wait()
            return reply.result()

    def update(self, named, **options):
        """Returns the reply to /finish_weight_update."""
        self._http.post("/start_weight_update", json={}).raise_for_status()
        self.send(named, **options).raise_for_status()
        return self._http.post("/finish_weight_update")
