"""Teaches a head the target's next distribution, and the state behind it."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from proposers.heads.vocabulary import capped
from proposers.training.answers import Answer
from proposers.training.student import WINDOW, Student

_PEAK_RATE = 1.5e-3  # at width 512; a wider head takes smaller steps
_TEACHER_TEMPERATURE = 0.7
_STATE_WEIGHT = 2.0
_VOCABULARY_TOKENS = (4096, 32768)  # the fewest and the most
_LEAST_PROMPTS = 5  # whose answers must have a token, before it counts as frequent


class Fitter:
    def __init__(
        self,
        student: Student,
        answers: Sequence[Answer],
        embedding: torch.Tensor,
        head: torch.Tensor,
        logit_cap: float,
    ) -> None:
        self.student, self._device = student, student.eh_proj.weight.device
        self._embedding, self._cap = embedding.to(self._device), logit_cap
        # Row i of an example: a token, the state before it and the state after it.
        self._tokens = torch.cat([answer.tokens[:-1] for answer in answers])
        self._states = torch.cat([answer.states for answer in answers])
        self._follows = torch.cat([torch.arange(len(answer.states)) > 0 for answer in answers])
        self.vocabulary = frequent_tokens(answers, len(head))
        self._head = head[self.vocabulary].to(self._device, torch.float32)
        self._examples = 4 if self._device.type == "cpu" else 32
        self._peak = _PEAK_RATE * min(1.0, 512 / head.shape[1]) ** 0.5
        matrices, norms = ([p for p in student.parameters() if p.dim() == dim] for dim in (2, 1))
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": norms, "weight_decay": 0.0}]
        self.optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def sample_states(self) -> torch.Tensor:
        return self._states[torch.randint(len(self._states), (4096,))].to(self._device)

    def step(self, progress: float) -> float:
        """Returns how often the head's first guess was the target's. `progress` goes from 0 to 1."""
        length = min(WINDOW, len(self._tokens) - 1)
        rows = torch.randint(1, len(self._tokens) - length + 1, (self._examples, 1)) + torch.arange(length)
        before, after = (self._states[r].to(self._device, torch.float32) for r in (rows - 1, rows))
        tokens, follows = self._tokens[rows].to(self._device), self._follows[rows].to(self._device)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._device.type == "cuda"):
            guessed = self.student(self._embedding[tokens].float(), before).float()[follows]
            after = after[follows]
            logits, teacher = (
                capped(F.linear(states, self._head).float(), self._cap) for states in (guessed, after)
            )
        # Learning the state too is what lets the head run on its own output.
        state_error = F.mse_loss(guessed, after) / after.var(0).mean().clamp_min(1e-12)
        loss = (
            F.cross_entropy(logits, (teacher / _TEACHER_TEMPERATURE).softmax(1)) + _STATE_WEIGHT * state_error
        )
        for group in self.optimiser.param_groups:
            group["lr"] = self._peak * max(0.02, min(progress / 0.03, 1.0, (1 - progress) / 0.7))
        self.optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.student.parameters(), 1.0)
        self.optimiser.step()
        return float((logits.argmax(1) == teacher.argmax(1)).float().mean())


def frequent_tokens(answers: Sequence[Answer], vocab_size: int) -> torch.Tensor:
    """The tokens that the head will know. A whole vocabulary would cost more than its layer.

    The list is shared with the head, so a name or a number from only a few prompts must not get into it.
    """
    by_prompt = defaultdict(list)
    for answer in answers:
        by_prompt[answer.prompt_id].append(answer.tokens[answer.prompt_length :])
    texts = [torch.cat(own) for own in by_prompt.values()]
    prompts = torch.cat([text.unique() for text in texts]).bincount(minlength=vocab_size)
    counts = torch.cat(texts).bincount(minlength=vocab_size) * (prompts >= _LEAST_PROMPTS)
    fewest, most = _VOCABULARY_TOKENS
    size = min(vocab_size, max(fewest, min(most, int((counts > 5).sum()))))
    # A tokenizer's early ids were frequent in far more text than there is here.
    expected = counts + sum(map(len, texts)) / 12 / (torch.arange(vocab_size) + 200)
    return expected.topk(size).indices.sort().values
