"""One rank's place in a tensor-parallel group, and the group's collectives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F

_GATHERED_BYTES = 256 << 10  # Up to this size, every rank gets all partial sums in one exchange.


def sum_in_order(parts: torch.Tensor, out: torch.Tensor) -> None:
    """Adds [parts, size] in their order, in float32."""
    total = parts[0].float()
    for part in parts[1:]:
        total = total + part
    out.copy_(total)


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

    def all_reduce(
        self, partial: torch.Tensor, add: Callable[[torch.Tensor, torch.Tensor], None] = sum_in_order
    ) -> torch.Tensor:
        """Sums a contiguous tensor over the ranks in place, in the order of the ranks whatever its size.

        The order of gloo and NCCL depends on the message's size and on an element's place in the message.
        """
        if self.size == 2:  # Two terms have only one sum.
            dist.all_reduce(partial)
        elif self.size > 2 and partial.nbytes <= _GATHERED_BYTES:
            add(self._gather(partial.view(-1)), partial.view(-1))
        elif self.size > 2:  # Each rank sums one slice, and then the ranks gather the slices.
            flat, padding = partial.view(-1), -partial.numel() % self.size
            sent = F.pad(flat, (0, padding)) if padding else flat
            received, own = torch.empty_like(sent), sent.new_empty(len(sent) // self.size)
            dist.all_to_all_single(received, sent)
            add(received.view(self.size, -1), own)
            dist.all_gather_single(sent, own)
            if padding:
                flat.copy_(sent[: len(flat)])
        return partial

    def gather_columns(self, columns: torch.Tensor, total: int) -> torch.Tensor:
        """[rows, total], from each rank's `part(total)` of the columns."""
        if self.size == 1 or not len(columns):
            return columns
        padding = -(-total // self.size) - columns.shape[1]
        gathered = self._gather(F.pad(columns, (0, padding)) if padding else columns)
        parts = (Shard(rank, self.size).part(total) for rank in range(self.size))
        return torch.cat([own[:, : p.stop - p.start] for own, p in zip(gathered, parts, strict=True)], dim=1)

    def best_column(self, columns: torch.Tensor, total: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The first highest of each row's `total` columns and its value, [rows, 1], with no gather of all."""
        values, indices = columns.max(1)
        # Float32 holds every token id exactly, so one exchange carries both.
        offers = self._gather(torch.stack([values, (indices + self.part(total).start).float()]))
        best, ranks = offers[:, 0].max(0)
        return offers[:, 1].gather(0, ranks[None]).long().view(-1, 1), best.view(-1, 1)

    def maximum(self, values: Sequence[int], device: torch.device) -> list[int]:
        """The greatest that any rank has of each value."""
        if self.size == 1:
            return list(values)
        agreed = torch.tensor([int(value) for value in values], device=device)
        dist.all_reduce(agreed, dist.ReduceOp.MAX)
        return list(agreed.tolist())

    def _gather(self, own: torch.Tensor) -> torch.Tensor:
        """Returns every rank's tensor, as [ranks, *own.shape]."""
        gathered = own.new_empty(self.size, *own.shape)
        dist.all_gather_single(gathered.view(-1), own.contiguous().view(-1))
        return gathered
