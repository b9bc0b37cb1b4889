"""Sizes the KV cache of a CPU server from the memory of its machine or container."""

from contextlib import suppress
from pathlib import Path

import psutil

from engine.cache.block_table import BLOCK_TOKENS
from engine.model.spec import CPU_CACHE_TOKENS, Footprint

_LEAST_CACHE_TOKENS = 2048
# Past CPU_CACHE_TOKENS, the caches leave the rest of the free memory to other programs and to later drafts.
_LONG_CONTEXT_SHARE = 0.5
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cache_tokens(footprint: Footprint, memory: int, context: int) -> int:
    """The cache size in tokens: enough for one request of the full context, as far as memory allows."""
    fitting = (memory - footprint.fixed_bytes) // max(1, footprint.token_bytes)
    allowed = max(_LEAST_CACHE_TOKENS, min(fitting, CPU_CACHE_TOKENS), int(_LONG_CONTEXT_SHARE * fitting))
    return min(allowed // BLOCK_TOKENS * BLOCK_TOKENS, max(CPU_CACHE_TOKENS, context))


def length_reason(footprint: Footprint, memory: int, context: int) -> str:
    """Tells the user why the served context is shorter than the model's `context`."""
    return (
        f"The model has {context} positions, but on this machine's CPU the context follows its "
        f"{memory / 1e9:.1f} GB of memory: the server takes about {footprint.fixed_bytes / 1e9:.1f} GB, and "
        f"caches for all positions would take {context * footprint.token_bytes / 1e9:.1f} GB more. "
        "Set max_model_len to choose another length."
    )


def machine_memory() -> int:
    """The machine's bytes, or the tightest limit of this process's container or any that encloses it.

    Free memory is not used, since it would give a different context at each start or restart of a rank.
    """
    limits = [psutil.virtual_memory().total]
    for file in _limit_files():
        with suppress(OSError, ValueError):  # "max" is no limit
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files() -> list[Path]:
    files: list[Path] = []
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):  # A container sees its own group as the root.
                if not controllers:  # cgroups v2
                    files += [_CGROUPS / folder / "memory.max", _CGROUPS / folder / "memory.high"]
                elif "memory" in controllers.split(","):
                    files.append(_CGROUPS / "memory" / folder / "memory.limit_in_bytes")
    return files
