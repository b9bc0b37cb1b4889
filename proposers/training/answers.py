"""The target's answers to prompts, with its last hidden state at every token."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save

from engine.messages import Addition, Sampling, Step
from engine.model.loading import load_decoder
from engine.model.spec import FINAL, ModelSpec, Runtime
from engine.model.states import unpack
from engine.native.target import NativeTarget
from engine.tree import Tree

BATCH = 32
_LEAST_KEPT = 16  # Every stored answer has at least this many of its prompt's last tokens.
Task = tuple[Sequence[int], Sampling, int]  # a prompt, how to answer it, and how many of its tokens to keep


@dataclass(frozen=True, slots=True)
class Answer:
    tokens: torch.Tensor  # [length]: the end of the prompt, then the answer
    states: torch.Tensor  # [length - 1, width]: each is the one that gave the next token
    prompt_length: int
    prompt_id: int  # equal for the answers to one prompt


class Answerer:
    def __init__(self, spec: ModelSpec, runtime: Runtime, max_tokens: int) -> None:
        runtime = replace(runtime, taps=(FINAL,), max_num_seqs=BATCH)
        self._target = NativeTarget(load_decoder(spec, runtime), runtime)
        self._spec, self._max_tokens = spec, max_tokens
        self._held: dict[str, tuple[list[int], Task]] = {}

    def answer(self, tasks: Iterable[Task]) -> Iterator[list[Answer]]:
        """The answers that each pass has finished."""
        waiting = enumerate(tasks)
        while True:
            added = []
            while len(self._held) < BATCH and (item := next(waiting, None)):
                key, task = str(item[0]), item[1]
                self._held[key] = (list(task[0]), task)
                added.append(Addition(key, tuple(task[0]), len(task[0]), task[1]))
            if not self._held:
                return
            result = self._target.step(Step(tuple(added), (), dict.fromkeys(self._held, Tree())))
            if result.failed:
                raise ArithmeticError(next(iter(result.failed.values())))
            ended = []
            for key, verdict in result.verdicts.items():
                tokens, (prompt, _, _) = self._held[key]
                tokens += verdict.tokens
                if tokens[-1] in self._spec.eos_token_ids or len(tokens) - len(prompt) >= self._max_tokens:
                    ended.append(key)
            yield self._take(ended)

    def interrupt(self) -> list[Answer]:
        """The unfinished answers, as far as they go."""
        return self._take(list(self._held))

    def _take(self, keys: list[str]) -> list[Answer]:
        taken = {key: self._held.pop(key) for key in keys}
        begun = {
            key: range(max(0, len(prompt) - kept), len(tokens) - 1)
            for key, (tokens, (prompt, _, kept)) in taken.items()
            if len(tokens) > len(prompt) + 1
        }
        states = (
            unpack(self._target.states(begun, [FINAL]), torch.device("cpu"), torch.bfloat16) if begun else {}
        )
        for key in keys:
            self._target.scheduler.drop(key)
        return [
            Answer(
                torch.tensor(taken[key][0][begun[key].start :]),
                own.clone(),
                len(taken[key][1][0]) - begun[key].start,
                _prompt_id(taken[key][1][0]),
            )
            for key, own in states.items()
        ]


def _prompt_id(tokens: Sequence[int]) -> int:
    return zlib.crc32(repr(list(tokens)).encode())


def encode(answers: Sequence[Answer]) -> bytes:
    tensors = {
        "tokens": torch.cat([answer.tokens for answer in answers]),
        "states": torch.cat([answer.states for answer in answers]),
        "lengths": torch.tensor([[len(answer.tokens), answer.prompt_length] for answer in answers]),
        "prompt_ids": torch.tensor([answer.prompt_id for answer in answers]),
    }
    return save(tensors)


def load(path: Path) -> list[Answer]:
    tensors = load_file(path)
    lengths, prompt_lengths = tensors["lengths"].T.tolist()
    texts, states = tensors["tokens"].split(lengths), tensors["states"].split([n - 1 for n in lengths])
    if "prompt_ids" in tensors:
        ids = tensors["prompt_ids"].tolist()
    else:  # The first files of this format have none, so prompts that end alike count as one.
        ids = [_prompt_id(t[:n][-_LEAST_KEPT:].tolist()) for t, n in zip(texts, prompt_lengths, strict=True)]
    return list(map(Answer, texts, states, prompt_lengths, ids))
