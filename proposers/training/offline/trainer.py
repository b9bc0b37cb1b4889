"""The training step of `outrider train`: a head learns the target's next distribution and hidden state."""

from collections.abc import Sequence
from typing import Any

import torch

from engine.model.spec import DraftSpec, Runtime
from engine.tree import ROOT
from proposers.mtp import TRAINED_PREFIX
from proposers.training.cacheless_decoder import tree_span
from proposers.training.losses import STATE_WEIGHT, soft_cross_entropy, state_error
from proposers.training.model import TrainableModel
from proposers.training.offline.answers import TrainingAnswer
from proposers.training.offline.new_head import WINDOW
from proposers.training.optimiser import Optimiser

_PEAK_RATE = 1.5e-3  # This is the learning rate up to width 512. A wider head gets a smaller one.
_BETAS, _WEIGHT_DECAY, _STATE_DROPOUT = (0.9, 0.95), 0.1, 0.1


class AnswerDataset:
    """All answers end to end. Row i has a token, and the target's hidden state after that token."""

    def __init__(self, answers: Sequence[TrainingAnswer]) -> None:
        self.tokens = torch.cat([answer.tokens[:-1] for answer in answers])
        self.states = torch.cat([answer.states for answer in answers])
        # The first row of each answer has no loss, because the row before it belongs to another answer.
        self.loss_mask = torch.cat([torch.arange(len(answer.states)) > 0 for answer in answers])


class HeadTrainer:
    """Trains an MTP head on random windows of the target's answers."""

    def __init__(self, spec: DraftSpec, runtime: Runtime, data: AnswerDataset) -> None:
        self._model, self._data = TrainableModel(spec, runtime, state_dropout=_STATE_DROPOUT), data
        self._optimiser = Optimiser(self._model.parameters.values(), _BETAS, _WEIGHT_DECAY)
        self._batch_size = 4 if self._model.device.type == "cpu" else 32
        self._peak_rate = _PEAK_RATE * min(1.0, 512 / spec.model.width) ** 0.5

    def step(self, progress: float) -> float:
        """Takes one optimiser step, and returns the head's top-1 accuracy. `progress` goes from 0 to 1."""
        model, data, device = self._model, self._data, self._model.device
        length = min(WINDOW, len(data.tokens) - 1)
        rows = torch.randint(1, len(data.tokens) - length + 1, (self._batch_size, 1)) + torch.arange(length)
        spans = [tree_span(tokens, range(ROOT, length - 1)) for tokens in data.tokens[rows].tolist()]
        rows = rows.flatten()
        inputs, expected = (data.states[each].to(device, torch.float32) for each in (rows - 1, rows))
        mask = data.loss_mask[rows].to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            states, expected = model.forward(spans, inputs).float()[mask], expected[mask]
            logits, target_logits = model.reduced_logits(states), model.reduced_logits(expected)
        loss = soft_cross_entropy(logits, target_logits) + STATE_WEIGHT * state_error(
            states, expected, expected
        )
        self._optimiser.zero_grad()
        (loss / len(states)).backward()
        # The learning rate warms up over the first 3% of the time, and decays over the last 70%.
        self._optimiser.step(self._peak_rate * max(0.02, min(progress / 0.03, 1.0, (1 - progress) / 0.7)))
        return float((logits.argmax(1) == target_logits.argmax(1)).float().mean())

    def weights(self) -> dict[str, torch.Tensor]:
        parameters = self._model.parameters.items()
        return {key.removeprefix(f"{TRAINED_PREFIX}."): value.detach() for key, value in parameters}

    def state_dict(self) -> dict[str, Any]:
        weights = self.weights()
        states = map(self._optimiser.state_of, self._in_stored_order(weights))
        return {"student": weights, "optimiser": {"state": dict(enumerate(states))}}

    def restore_optimiser(self, state_dict: dict[str, Any]) -> None:
        for index, parameter in enumerate(self._in_stored_order(state_dict["student"])):
            for name, value in state_dict["optimiser"]["state"].get(index, {}).items():
                self._optimiser.state_of(parameter)[name] = value.to(parameter.device)

    def _in_stored_order(self, weights: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        """A state dict numbers the matrices first and then the norms, each in the order of its weights."""
        names = sorted(weights, key=lambda name: -weights[name].dim())
        return [self._model.parameters[f"{TRAINED_PREFIX}.{name}"] for name in names]
