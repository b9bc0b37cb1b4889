"""Generates and stores the training data: the target's answers to prompts, with their hidden states."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save

from engine.cache.hidden_states import unpack
from engine.messages import Sampling
from engine.model.spec import FINAL, ModelSpec, Runtime
from engine.native.loading import load_decoder
from engine.native.target import NativeTarget
from engine.requests.request import Generation
from proposers.training.generate import OfflineGenerator, OfflineOutput

_BATCH = 32
MIN_KEPT_TOKENS = 16  # Every stored answer keeps at least this many of its prompt's last tokens.
# A task is a prompt, its sampling, and how many prompt tokens to keep.
AnswerTask = tuple[tuple[int, ...], Sampling, int]


@dataclass(frozen=True, slots=True)
class TrainingAnswer:
    tokens: torch.Tensor  # [length]: the end of the prompt, then the answer
    states: torch.Tensor  # [length - 1, width]: row i is the final hidden state that predicted token i + 1
    prompt_length: int
    prompt_id: int  # All answers to one prompt have the same id.


class AnswerCollector:
    """Loads the target in this process, has it answer prompts, and collects its final hidden states."""

    def __init__(self, spec: ModelSpec, runtime: Runtime, max_tokens: int) -> None:
        runtime = replace(runtime, aux_layers=(FINAL,), max_num_seqs=_BATCH)
        self._target = NativeTarget(load_decoder(spec, runtime), runtime)
        self._generator = OfflineGenerator(self._target, _BATCH, spec.eos_token_ids)
        self._max_tokens = max_tokens
        self._first_kept: dict[str, int] = {}  # by request id, the position of the first token to store

    def answer(self, tasks: Iterable[AnswerTask]) -> Iterator[list[TrainingAnswer]]:
        """Yields, after each forward pass, the answers that the pass finished."""
        for _, finished in self._generator.generate(self._requests(tasks)):
            yield self._with_states(finished)

    def interrupt(self) -> list[TrainingAnswer]:
        """Ends the running requests, and returns their unfinished answers."""
        return self._with_states(self._generator.interrupt())

    def _requests(self, tasks: Iterable[AnswerTask]) -> Iterator[Generation]:
        for number, (prompt, sampling, kept) in enumerate(tasks):
            self._first_kept[str(number)] = max(0, len(prompt) - kept)
            yield Generation(str(number), prompt, sampling, self._max_tokens)

    def _with_states(self, outputs: list[OfflineOutput]) -> list[TrainingAnswer]:
        """Leaves out answers of fewer than two tokens, and requests that the target has preempted."""
        answers = []
        for output in outputs:
            key, prompt = output.request.id, output.request.prompt
            first = self._first_kept.pop(key)
            if output.answer_length < 2:
                continue
            packed = self._target.states({key: range(first, len(output.tokens) - 1)}, [FINAL])
            for states in unpack(packed, torch.device("cpu"), torch.bfloat16).values():
                tokens = torch.tensor(output.tokens[first:])
                answers.append(TrainingAnswer(tokens, states, len(prompt) - first, _prompt_id(prompt)))
        return answers


def _prompt_id(tokens: Sequence[int]) -> int:
    return zlib.crc32(repr(list(tokens)).encode())


def encode(answers: Sequence[TrainingAnswer]) -> bytes:
    tensors = {
        "tokens": torch.cat([answer.tokens for answer in answers]),
        "states": torch.cat([answer.states for answer in answers]),
        "lengths": torch.tensor([[len(answer.tokens), answer.prompt_length] for answer in answers]),
        "prompt_ids": torch.tensor([answer.prompt_id for answer in answers]),
    }
    return save(tensors)


def load(path: Path) -> list[TrainingAnswer]:
    tensors = load_file(path)
    lengths, prompt_lengths = tensors["lengths"].T.tolist()
    texts, states = tensors["tokens"].split(lengths), tensors["states"].split([n - 1 for n in lengths])
    if "prompt_ids" in tensors:
        ids = tensors["prompt_ids"].tolist()
    else:  # The ids are optional in this format. Without them, prompts that end alike count as one.
        ends = (text[:length][-MIN_KEPT_TOKENS:] for text, length in zip(texts, prompt_lengths, strict=True))
        ids = [_prompt_id(end.tolist()) for end in ends]
    return list(map(TrainingAnswer, texts, states, prompt_lengths, ids))
