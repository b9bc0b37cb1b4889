"""Random weights for a target and a draft that agree about two times in three, at a real cost."""

import torch

from engine.native.benchmark import RandomTensors
from engine.native.loading import ModelLoader

_DEVIATION, _NOISE, _QUIET = 4.0, 0.17, 0.02


class AgreeingTensors(RandomTensors):
    """Both models share one embedding and one head, which the wider one repeats. The layers add little."""

    def __init__(self, spec, loader, shared_width, noisy):
        super().__init__(spec.vocab_size, loader.dtype, loader.device)
        self._copies, self._shared_width, self._noisy = spec.width // shared_width, shared_width, noisy

    def read(self, key, shape, *index, dtype=None):
        if "embed_tokens" in key:
            whole = self._shared(0).repeat(1, self._copies)
        elif "lm_head" in key:
            head = self._shared(1) + self._shared(2) * (_NOISE * self._noisy)
            whole = (head * (_DEVIATION / self._shared_width**0.5 / self._copies)).repeat(1, self._copies)
        else:
            own = super().read(key, shape, *index, dtype=dtype)
            return own * _QUIET if "o_proj" in key or "down_proj" in key else own
        return whole[index or slice(None)].to(dtype or self._dtype)

    def _shared(self, seed):
        generator = torch.Generator(self._device).manual_seed(seed)
        shape = self._vocab_size, self._shared_width
        return torch.randn(shape, generator=generator, device=self._device, dtype=self._dtype)


def decoder_of(scale, runtime, is_draft):
    spec = scale.draft if is_draft else scale.target
    loader = ModelLoader(spec, runtime)
    tensors = AgreeingTensors(spec, loader, scale.draft.width, is_draft)
    return loader.decoder(loader.reading(spec, tensors).load(), target=not is_draft)
