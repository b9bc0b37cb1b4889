"""The kinds of device, and the default `max_num_seqs` and `max_num_batched_tokens` for each."""

CPU = 64, 512
# The GiB of memory that CUDA reports for each kind of GPU.
GPUS = {"L4": 22, "A10G": 22, "A100-40GB": 39, "L40S": 44, "A100": 79, "H100": 79, "H200": 139, "B200": 178}
_GIB = 1 << 30


def gpu_limits(name: str, memory_bytes: int) -> tuple[int, int]:
    """Returns `max_num_seqs` and `max_num_batched_tokens`, with the defaults of vLLM's server."""
    if memory_bytes >= 160 * _GIB:
        return 1024, 16384
    # The A100 and GB10 have the memory of an H100, but not its speed.
    if memory_bytes >= 70 * _GIB and not any(slow in name.upper() for slow in ("A100", "GB10")):
        return 1024, 8192
    return 256, 2048


def device_limits(device: str) -> tuple[int, int]:
    if device == "cpu":
        return CPU
    import torch

    if not torch.cuda.is_available():  # Loading reports a missing GPU.
        return CPU
    properties = torch.cuda.get_device_properties()
    return gpu_limits(properties.name, properties.total_memory)
