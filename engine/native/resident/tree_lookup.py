"""`Lookahead.find` on the device, so that a round can be queued before the last one's verdicts are known."""

import torch

from engine.device.memory import to_device
from engine.lookahead import Lookahead


class TreeLookup:
    """A row of `rows` has the greatest depth that a request may accept, and then its large tree's nodes."""

    def __init__(self, lookahead: Lookahead, size: int, device: torch.device) -> None:
        self.rows = torch.zeros(size, 1 + len(lookahead.parents), dtype=torch.long, device=device)
        self._paths, self._trees = (
            to_device(1 + each, device) for each in (lookahead.paths, lookahead.trees)
        )
        self._lengths = to_device(lookahead.lengths, device)
        self._is_padding = to_device(lookahead.is_padding, device, torch.bool)

    def __call__(self, verdicts: torch.Tensor, trees: torch.Tensor) -> None:
        """Runs on the device: writes the `trees` of a `VerifyProgram`, from the verdicts in its outcome."""
        same = (self.rows[:, self._paths] == verdicts[:, None, 1:-1]) | self._is_padding
        found, guess = (same.all(2) & (self._lengths == verdicts[:, :1])).long().max(1)
        trees[:, 0], trees[:, 1:] = self.rows[:, 0] * found, self.rows.gather(1, self._trees[guess])
