"""Sampling with the CPU kernels."""

import torch

from engine.cpu.library import CpuKernels, address
from engine.sampling.batch import SamplingBatch
from engine.sampling.sampler import Best, Sampler
from engine.sampling.tables import SamplingTables


class CpuSampler(Sampler):
    """Samples the whole batch in one call to the CPU kernels."""

    def __init__(self, kernels: CpuKernels) -> None:
        super().__init__(torch.device("cpu"))
        self._kernels = kernels

    def sample(self, logits: torch.Tensor, tables: SamplingTables, batch: SamplingBatch, count: int) -> Best:
        assert logits.dtype == torch.float32 and logits.stride(1) == 1
        (rows, vocab), records = logits.shape, batch.records
        tokens, scores = torch.empty(rows, count, dtype=torch.long), torch.empty(rows, count)
        self._kernels.lib.sample_rows(
            logits.data_ptr(), logits.stride(0), rows, vocab,
            tables.slots.data_ptr(), tables.state.data_ptr(),
            records.data_ptr(), records.shape[1], address(batch.masks), address(batch.guessed),
            count, tokens.data_ptr(), scores.data_ptr(), torch.get_num_threads(),
        )  # fmt: skip
        return tokens, scores
