"""One rank's place in a tensor-parallel group, and the group's collectives."""

from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int = 0
    size: int = 1

    def join(self, host: str, port: int, device: str, listener: int | None) -> None:
        """Joins the process group. Rank 0 hosts the store, on the socket whose descriptor is `listener`."""
        store = dist.TCPStore(host, port, self.size, self.rank == 0, master_listen_fd=listener)
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)

    def part(self, total: int, offset: int = 0) -> slice:
        """This rank's share of `total` rows that begin at `offset`."""
        return slice(offset + total * self.rank // self.size, offset + total * (self.rank + 1) // self.size)

    def heads(self, count: int, dim: int) -> slice:
        """This rank's rows of `count` heads. If ranks outnumber heads, each rank takes a copy of one head."""
        first = count * self.rank // self.size
        return slice(first * dim, (first + max(1, count // self.size)) * dim)

    def all_reduce(self, partial: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(partial)
        return partial

    def gather_columns(self, columns: torch.Tensor, total: int) -> torch.Tensor:
        """[rows, total], from each rank's `part(total)` of the columns."""
        if self.size == 1 or not len(columns):
            return columns
        whole = columns.new_zeros(len(columns), total)
        whole[:, self.part(total)] = columns
        return self.all_reduce(whole)
