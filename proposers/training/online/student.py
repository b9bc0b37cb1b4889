"""The training step of online learning, and the export of the trained weights as an overlay."""

import math
from collections.abc import Sequence

import torch

from engine.host import heap
from engine.loader.checkpoint import Tensors
from engine.loader.gguf.model import is_quantised_gguf
from engine.loader.overlay import ORIGINAL, OverlaidTensors
from engine.model.spec import DraftSpec, Runtime
from engine.samples import TrainingSample
from proposers.mtp import TRAINED_PREFIX
from proposers.training.losses import STATE_WEIGHT, state_error, topk_loss
from proposers.training.model import TrainableModel
from proposers.training.online.learnable import check_learnable
from proposers.training.online.packing import MicroBatch, micro_batches, num_labels
from proposers.training.online.stochastic_rounding import round_to_dtype, round_to_int8_grid
from proposers.training.online.translation import SampleTranslator
from proposers.training.optimiser import Optimiser
from proposers.training.trainable_loader import GiveWay

_LOGIT_ROWS = 32  # Logits are computed in chunks, which bounds their memory and the delay before a pause.
_BETAS, _WARM_UP_STEPS = (0.5, 0.98), 3
# A draft model's learning rate is this times its RMS weight, over the square root of its parameter count.
_DRAFT_RATE, _MIN_DRAFT_RATE = 5.0, 1e-5  # That gives 9e-5 for SmolLM2-135M.
_HEAD_RATE, _MAX_HEAD_RATE = 0.2, 2e-3  # A head's learning rate is `_HEAD_RATE` over its width.
# A checkpoint's own MTP layer was never trained to match the target's hidden states, so they count for less.
_CHECKPOINT_STATE_WEIGHT = 0.2
_HALF_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class Student:
    """The copy of a drafter that is trained while another version serves. It starts at `runtime.overlay`."""

    def __init__(self, spec: DraftSpec, runtime: Runtime, give_way: GiveWay) -> None:
        check_learnable(spec)
        self._spec, self._runtime, self._give_way = spec, runtime, give_way
        self._model = TrainableModel(spec, runtime, give_way)
        self._is_head = self._model.head is not None
        pairing = spec.settings.get("pairing")
        self._translator = SampleTranslator(pairing) if pairing else None
        self._rate = self._learning_rate()
        self._optimiser = self._new_optimiser()
        if runtime.overlay:
            self.reset(runtime.overlay)
        heap.trim()

    def step(self, samples: Sequence[TrainingSample]) -> float:
        """Takes one optimiser step. Returns the loss per answer token, or NaN if no weight was changed."""
        if not (count := sum(num_labels(sample, self._is_head) for sample in samples)):
            return math.nan
        rate = self._rate * min(1.0, (self._optimiser.steps + 1) / _WARM_UP_STEPS)
        try:
            loss = sum(self._backward(batch, 1 / count) for batch in self._batches(samples))
            return loss if math.isfinite(loss) and self._optimiser.step(rate) else math.nan
        finally:
            self._optimiser.zero_grad()

    @torch.no_grad()
    def loss(self, samples: Sequence[TrainingSample]) -> float:
        """Returns the averaged weights' loss per answer token, which has far less noise than a replay."""
        total = 0.0
        with self._optimiser.averaged():
            for batch in self._batches(samples):
                (states, _), top = self._forward(batch), batch.target_topk()
                for start in range(0, len(states), _LOGIT_ROWS):
                    rows = slice(start, start + _LOGIT_ROWS)
                    total += topk_loss(self._model.logits(states[rows]), top.part(rows)).item()
        return total / max(1, sum(num_labels(sample, self._is_head) for sample in samples))

    def tensors(self) -> dict[str, torch.Tensor]:
        """Returns the averaged weights as an overlay, in 16 bits if the drafter is stored or served in 16."""
        model, runtime, generator = self._spec.model, self._runtime, torch.Generator().manual_seed(0)
        dtype = _HALF_DTYPES.get(runtime.dtype) or _HALF_DTYPES.get(model.dtype, torch.float32)
        served_in_int8 = runtime.quantization in ("auto", "int8") and is_quantised_gguf(model.name)
        result = {}
        with self._optimiser.averaged():
            for key, parameter in self._model.parameters.items():
                self._give_way()
                stored = parameter.detach().cpu() - self._model.offsets[key]
                result[key] = round_to_dtype(
                    round_to_int8_grid(stored, generator) if served_in_int8 else stored, dtype, generator
                )
        # One row of an original matrix identifies the model that the overlay belongs to.
        key = next(key for key, tensor in result.items() if tensor.dim() == 2)
        first_row = self._model.checkpoint.read(key, tuple(result[key].shape), slice(0, 1))
        return result | {ORIGINAL + key: first_row}

    @torch.no_grad()
    def reset(self, overlay: str | None) -> None:
        """Restarts from a saved version, or from the original weights. A ConfigError changes no weight."""
        source: Tensors = self._model.checkpoint
        if overlay:
            source = OverlaidTensors(source, overlay, self._spec.model.name, torch.float32)
        for key, parameter in self._model.parameters.items():
            self._give_way()
            parameter.copy_(source.read(key, tuple(parameter.shape)).add_(self._model.offsets[key]))
        self._optimiser = self._new_optimiser()

    def _new_optimiser(self) -> Optimiser:
        """There is no weight decay, which would pull the weights towards zero and away from the original."""
        return Optimiser(self._model.parameters.values(), _BETAS, keep_average=True, give_way=self._give_way)

    def _learning_rate(self) -> float:
        """Adam moves each weight by about the learning rate, and model families' weights differ tenfold."""
        if self._is_head:
            return min(_MAX_HEAD_RATE, _HEAD_RATE / self._spec.model.width)
        matrices = [each.detach() for each in self._model.parameters.values() if each.dim() == 2]
        norm = math.hypot(*(float(each.norm()) for each in matrices))
        return max(_MIN_DRAFT_RATE, _DRAFT_RATE * norm / sum(each.numel() for each in matrices))

    def _batches(self, samples: Sequence[TrainingSample]) -> list[MicroBatch]:
        if self._translator:
            samples = list(map(self._translator.translate, samples))
        return micro_batches(samples, self._is_head, self._spec.model.vocab_size, self._model.device)

    def _forward(self, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the final hidden states at the answer positions, and a head's loss on those states."""
        spans = [batch.tree.span()]
        if not self._is_head:
            states = self._model.forward(spans)[batch.answer_rows]
            return states, states.new_zeros(())
        inputs, expected = batch.states(self._spec.model.width)
        states = self._model.forward(spans, inputs)[batch.answer_rows]
        trained_offline = self._spec.settings["names"].layer == TRAINED_PREFIX
        weight = STATE_WEIGHT if trained_offline else _CHECKPOINT_STATE_WEIGHT
        return states, weight * state_error(states, expected, torch.cat([inputs, expected]))

    def _backward(self, batch: MicroBatch, weight: float) -> float:
        """Accumulates the gradients of one micro-batch, and returns its loss times `weight`."""
        (states, state_loss), top = self._forward(batch), batch.target_topk()
        # The logits' gradients are gathered chunk by chunk, and then go through the layers once.
        detached = states.detach().requires_grad_()
        total = 0.0
        for start in range(0, len(states), _LOGIT_ROWS):
            rows = slice(start, start + _LOGIT_ROWS)
            loss = weight * topk_loss(self._model.logits(detached[rows]), top.part(rows))
            loss.backward()
            total += loss.item()
        assert detached.grad is not None
        ((states * detached.grad).sum() + weight * state_loss).backward()
        return total + weight * state_loss.item()
