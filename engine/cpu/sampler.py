"""Sampling with the CPU kernels."""

import torch

from engine.cpu.library import CpuKernels
from engine.sampling.sampler import Best, Sampler, SamplingMetadata


class CpuSampler(Sampler):
    """Samples the whole batch in one call to the CPU kernels."""

    def __init__(self, kernels: CpuKernels) -> None:
        super().__init__(torch.device("cpu"))
        self._kernels = kernels

    def _best(self, logits: torch.Tensor, metadata: SamplingMetadata, count: int) -> Best:
        assert logits.dtype == torch.float32 and logits.stride(1) == 1
        rows, vocab = logits.shape
        tokens, scores = torch.empty(rows, count, dtype=torch.long), torch.empty(rows, count)
        self._kernels.lib.sample_rows(
            logits.data_ptr(), logits.stride(0), rows, vocab, metadata.packed,
            count, tokens.data_ptr(), scores.data_ptr(), torch.get_num_threads(),
        )  # fmt: skip
        return tokens, scores
