"""Sets the size of vLLM's KV cache, and keeps the target's hidden states beside it for draft heads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.engine import core

from engine.cache.hidden_states import HiddenStateCache
from engine.model.spec import FINAL


@contextmanager
def kv_cache_size(tokens: int | None) -> Iterator[None]:
    """Gives an engine started in this context a KV cache of `tokens`. Block sizes are unknown until then."""
    plan = core.get_kv_cache_configs

    def sized(config: Any, layers: Any, memory: Any, groups: Any) -> Any:
        if tokens and config.cache_config.num_gpu_blocks_override is None:
            blocks = (
                max(-(-tokens // g.block_size), g.max_allocated_blocks_per_request(config)) for g in groups
            )
            config.cache_config.num_gpu_blocks_override = sum(blocks) + 1  # One is vLLM's null block.
        return plan(config, layers, memory, groups)

    core.get_kv_cache_configs = sized
    try:
        yield
    finally:
        core.get_kv_cache_configs = plan


def token_group(scheduler: Any) -> int:
    """Picks a KV cache group with a slot per token: full attention if there is any, else a sliding window."""
    kinds = [group.manager_cls for group in scheduler.kv_cache_config.kv_cache_groups]
    attending = [index for index, kind in enumerate(kinds) if not issubclass(kind, MambaManager)]
    if not attending:
        raise ValueError("A head needs a target with at least one attention layer.")
    return max(attending, key=lambda index: issubclass(kinds[index], FullAttentionManager))


class HiddenStateStore:
    """The target's hidden states, indexed by one KV cache group's slots so that prefix hits reuse them."""

    def __init__(self, scheduler: Any, model: Any, aux_layers: Sequence[int]) -> None:
        self._scheduler, self._group, cache = scheduler, token_group(scheduler), scheduler.kv_cache_config
        self._size: int = cache.kv_cache_groups[self._group].block_size
        # The hidden states stay on the host, since vLLM has planned for all of the GPU's memory.
        slots, host = cache.num_blocks * self._size, torch.device("cpu")
        self.cache = HiddenStateCache(aux_layers, slots, model.get_hidden_size(), model.dtype, host)

    def slots(self, key: str, positions: range) -> list[int] | None:
        request = self._scheduler.requests.get(key)
        if request is None or request.num_computed_tokens < positions.stop:
            return None
        return self._slots(key, positions)

    def write(self, batch: Any, inner: Sequence[torch.Tensor], last: torch.Tensor) -> None:
        spans = batch.req_ids, batch.num_computed_tokens_np.tolist(), batch.num_scheduled_tokens.tolist()
        slots = [
            slot
            for key, start, rows in zip(*spans, strict=True)
            for slot in self._slots(key, range(start, start + rows))
        ]
        aux_states = [*inner, *[last] * (FINAL in self.cache.aux_layers)]
        self.cache.write(torch.tensor(slots), [each[: len(slots)] for each in aux_states])

    def follow_copies(self, scheduled: Any) -> None:
        """After a prefix hit that ends inside a block, vLLM gives the request a copy of that block."""
        blocks = self.cache.rows.unflatten(0, (-1, self._size))
        for source, copy in scheduled.kv_cache_block_copies or ():
            blocks[copy] = blocks[source]

    def _slots(self, key: str, positions: range) -> list[int]:
        blocks, size = self._scheduler.kv_cache_manager.get_blocks(key).blocks[self._group], self._size
        return [blocks[position // size].block_id * size + position % size for position in positions]
