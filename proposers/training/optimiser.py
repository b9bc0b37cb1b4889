"""The optimiser for all training: AdamW with gradient clipping, and an optional moving average of weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

_SLICE_NUMBERS = 1 << 22
_MAX_GRADIENT_NORM = 1.0
_AVERAGED_STEPS = 25  # The moving average spans this many steps, or early on the last third of them.


class Optimiser:
    """Updates the parameters in slices. Before each it calls `give_way`, so that serving can pause it."""

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        betas: tuple[float, float],
        weight_decay: float = 0.0,
        keep_average: bool = False,
        give_way: Callable[[], None] = lambda: None,
    ) -> None:
        """`weight_decay` applies to matrices, and not to norms or biases."""
        self.steps, self._give_way = 0, give_way
        self._slices: list[list[torch.Tensor]] = [[]]
        self._averages: dict[torch.Tensor, torch.Tensor] = {}
        for parameter in parameters:
            give_way()
            if keep_average:
                self._averages[parameter] = parameter.detach().clone()
            if sum(each.numel() for each in self._slices[-1]) >= _SLICE_NUMBERS:
                self._slices.append([])
            self._slices[-1].append(parameter)
        self._optimisers = [_adamw(each, betas, weight_decay) for each in self._slices]

    def step(self, learning_rate: float) -> bool:
        """Returns False, and changes nothing, if a gradient is not finite."""
        squares = []
        for own in self._slices:
            self._give_way()
            squares += [each.grad.flatten().dot(each.grad.flatten()) for each in own if each.grad is not None]
        if not (norm := torch.stack(squares).sum().sqrt()).isfinite():
            return False
        self.steps += 1
        for own, optimiser in zip(self._slices, self._optimisers, strict=True):
            self._give_way()
            torch.nn.utils.clip_grads_with_norm_(own, _MAX_GRADIENT_NORM, norm)
            for group in optimiser.param_groups:
                group["lr"] = learning_rate
            optimiser.step()
            for each in own if self._averages else ():
                self._averages[each].lerp_(each.detach(), max(1 / _AVERAGED_STEPS, 3 / (self.steps + 2)))
        return True

    def zero_grad(self) -> None:
        for optimiser in self._optimisers:
            optimiser.zero_grad()

    def state_of(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns AdamW's own dict of a parameter's moments and step count. Fill it to resume a run."""
        index = next(i for i, own in enumerate(self._slices) if any(each is parameter for each in own))
        state: dict[str, torch.Tensor] = self._optimisers[index].state[parameter]
        return state

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """In this context the parameters hold their moving averages, which smooth out the last steps."""
        self._swap_averages()
        try:
            yield
        finally:
            self._swap_averages()

    def _swap_averages(self) -> None:
        for parameter, average in self._averages.items():
            parameter.data, average.data = average.data, parameter.data


def _adamw(parameters: list[torch.Tensor], betas: tuple[float, float], decay: float) -> torch.optim.AdamW:
    groups = [
        {"params": [each for each in parameters if each.dim() == 2], "weight_decay": decay},
        {"params": [each for each in parameters if each.dim() != 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=betas, fused=True)
