"""One Triton kernel applies temperature, a given truncation floor and the noise. Torch needs about twenty."""

import torch
import triton
import triton.language as tl

from engine.sampling.sampler import Sampler, SamplingMetadata

_CHUNK = 2048


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x *= 0x21F0AAAD
    return (x ^ ((x >> 15) & 0x1FFFF)) * 0x735A2D97


@triton.jit
def _score(
    logits: tl.tensor,
    tops: tl.tensor,
    table: tl.tensor,
    scores: tl.tensor,
    VOCAB: tl.constexpr,
    FIELDS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row, token = tl.program_id(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    rule, where = table + row * FIELDS, row.to(tl.int64) * VOCAB + token
    temperature = tl.load(rule).to(tl.float32, bitcast=True)
    x = tl.load(logits + where, token < VOCAB, other=0.0)
    if temperature > 0:
        bits = _mix(token + 1)
        bits = _mix(bits ^ ((bits >> 16) & 0xFFFF) ^ tl.load(rule + 4))
        bits = _mix(bits ^ ((bits >> 16) & 0xFFFF) ^ tl.load(rule + 5))
        u = tl.minimum((((bits >> 1) & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
        # For small u, -log(1 - u) comes from its series, because 1 - u would lose the low bits of u.
        series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u / 6)))))
        noise = -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))
        # The division must round as torch's does, because the floor is a quotient that torch computed.
        scaled = tl.div_rn(x - tl.load(tops + row), temperature)
        floor = tl.load(rule + 1).to(tl.float32, bitcast=True)
        x = tl.where(scaled < floor, float("-inf"), (scaled + noise) * temperature)
    tl.store(scores + where, x, token < VOCAB)


class TritonSampler(Sampler):
    def _scores(self, logits: torch.Tensor, top: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        rows, vocab = logits.shape
        scores = logits.new_empty(rows, vocab)
        _score[rows, triton.cdiv(vocab, _CHUNK)](
            logits.contiguous(), top, table, scores, vocab, SamplingMetadata.FIELDS, _CHUNK
        )
        return scores
