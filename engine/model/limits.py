"""How large a batch each kind of device is given, unless the config says."""

CPU = 64, 512
_GIB = 1 << 30


def gpu_limits(name: str, memory_bytes: int) -> tuple[int, int]:
    """`max_num_seqs` and `max_num_batched_tokens`, which are those of vLLM's server."""
    if memory_bytes >= 160 * _GIB:
        return 1024, 16384
    # These two have the memory of an H100, but not its arithmetic.
    if memory_bytes >= 70 * _GIB and not any(slow in name.upper() for slow in ("A100", "GB10")):
        return 1024, 8192
    return 256, 2048


def device_limits(device: str) -> tuple[int, int]:
    import torch

    if device == "cpu" or not torch.cuda.is_available():  # loading says why not
        return CPU
    properties = torch.cuda.get_device_properties()
    return gpu_limits(properties.name, properties.total_memory)
