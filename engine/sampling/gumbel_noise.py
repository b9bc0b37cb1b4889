"""The Gumbel noise that target and draft share: a hash of the seed, the position and the token id."""

import functools
import hashlib
import struct

import torch


def noise_keys(seed: int, position: int, count: int) -> bytes:
    """Two int32 numbers for each of `count` positions from `position` on: the hash of "seed,position"."""
    begun, keys = hashlib.blake2b(b"%d," % seed, digest_size=8).copy, []
    for digits in _digits(position, count):
        state = begun()
        state.update(digits)
        keys.append(state.digest())
    return b"".join(keys)


@functools.lru_cache(maxsize=2048)  # Formatting is a third of a key's time, and requests share positions.
def _digits(position: int, count: int) -> list[bytes]:
    return [b"%d" % each for each in range(position, position + count)]


def noise(seed: int, position: int, vocab_size: int, device: torch.device) -> torch.Tensor:
    """[vocab] standard Gumbel noise for the token at `position`."""
    first, second = struct.unpack("<ii", noise_keys(seed, position, 1))
    return keyed_noise(first, second, vocab_size, device)


def keyed_noise(
    first: int | torch.Tensor, second: int | torch.Tensor, vocab_size: int, device: torch.device
) -> torch.Tensor:
    bits = _mix(_token_hashes(vocab_size, device) ^ first)
    bits ^= ((bits >> 16) & 0xFFFF) ^ second
    bits = _mix(bits) >> 1 & 0x7FFFFFFF
    # Large noise comes from uniforms near 0, where float32 is precise, and not from uniforms near 1.
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_max_(1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix(x: torch.Tensor) -> torch.Tensor:
    """Scrambles int32 values in place, one to one. The masks make the shifts unsigned."""
    x *= 0x21F0AAAD
    x ^= (x >> 15) & 0x1FFFF
    x *= 0x735A2D97
    return x


@functools.cache
def _token_hashes(vocab_size: int, device: torch.device) -> torch.Tensor:
    hashes = _mix(torch.arange(1, vocab_size + 1, dtype=torch.int32, device=device))
    return hashes ^ ((hashes >> 16) & 0xFFFF)
