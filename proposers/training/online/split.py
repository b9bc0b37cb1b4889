"""Splits requests into a training set and a held-out fifth, and keeps near-duplicates on the same side.

Prompts are compared by their shingles, which are n-grams of tokens. A shingle that many distinct prompts have
belongs to a system prompt or a template, and is ignored. "Many" is a count and not a fraction, so that a
system prompt is recognised even when it is new, or is one of several.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine.samples import TrainingSample

MIN_GROUPS = 8  # An evaluation needs this many held-out groups. Until then, half of all are set aside.
_SET_ASIDE = 0.2
_SHINGLE_TOKENS = 3
_COMMON = 8  # A shingle is common if this many distinct prompts have it.
_ALIKE = 0.6  # the Jaccard similarity of near-duplicates, not counting the common shingles that they share
_ONE_EDIT = 16  # Prompts with the same answer are near-duplicates if at most this many shingles differ.
_MAX_PROMPTS = 2048  # This many signatures are remembered, at up to 3 KiB each.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(slots=True, eq=False)
class DuplicateGroup:
    """A group of near-duplicate prompts, which counts as one observation in a comparison."""

    set_aside: bool  # True if the group is held out for evaluation.
    trained_on: bool = False


@dataclass(slots=True, eq=False)
class PromptSignature:
    """The signature of one distinct prompt. It outlives its samples, and is never written to disk."""

    shingles: NDArray[np.uint32] = field(repr=False)
    answer: int = field(repr=False)  # a hash of the first answer to this prompt
    group: DuplicateGroup
    leaked: bool = False  # True if the prompt is held out but resembles a prompt of the training set.

    @staticmethod
    def tokens_of(sample: TrainingSample) -> tuple[int, ...]:
        """Returns the sample's prompt, or all of its tokens if truncation has cut the prompt off."""
        lost = sample.sampling.cut_tokens and sample.prompt_length < _SHINGLE_TOKENS
        return sample.tokens if lost else sample.tokens[: sample.prompt_length]

    @property
    def unseen(self) -> bool:
        return not (self.leaked or self.group.trained_on)


class HeldOutSplit:
    """Puts each new prompt into a group of near-duplicates, and decides which groups are held out."""

    def __init__(self, max_prompts: int = _MAX_PROMPTS) -> None:
        self._max_prompts = max_prompts
        # The prompts are keyed by the hash of their tokens, with the least recently used first.
        self._prompts: dict[int, PromptSignature] = {}
        self._groups = self._set_aside = 0
        self._random = random.Random(0)

    def assign(self, samples: Sequence[TrainingSample]) -> list[PromptSignature]:
        """Assigns each sample to a side permanently. A larger batch makes templates easier to recognise."""
        placed, new = [], []
        for sample in samples:
            tokens = PromptSignature.tokens_of(sample)
            if not (prompt := self._prompts.pop(hash(tokens), None)):
                prompt = PromptSignature(
                    _shingles(tokens), hash(sample.tokens[sample.prompt_length :]), DuplicateGroup(False)
                )
                new.append(prompt)
            self._prompts[hash(tokens)] = prompt
            placed.append(prompt)
        if new:
            index, waiting = _ShingleIndex(list(self._prompts.values())), set(new)
            for prompt in new:
                self._join(prompt, index.resembling(prompt, waiting))
                waiting.remove(prompt)
        for key in list(self._prompts)[: -self._max_prompts]:
            del self._prompts[key]
        return placed

    def _join(self, prompt: PromptSignature, alike: list[PromptSignature]) -> None:
        if not alike:
            self._groups += 1
            due = max(_SET_ASIDE * self._groups, min(self._groups / 2, MIN_GROUPS))
            # The choice is random, because different kinds of request may arrive in a fixed rotation.
            prompt.group.set_aside = self._random.random() < due - self._set_aside
            self._set_aside += prompt.group.set_aside
            return
        set_aside = all(each.group.set_aside for each in alike)
        for each in alike:
            each.leaked |= each.group.set_aside and not set_aside
        prompt.group, *others = dict.fromkeys(e.group for e in alike if e.group.set_aside == set_aside)
        if others:  # The prompt resembles several groups, so they are merged.
            prompt.group.trained_on |= any(group.trained_on for group in others)
            for each in self._prompts.values():
                if each.group in others:
                    each.group = prompt.group


class _ShingleIndex:
    """An inverted index from shingles to prompts, for finding near-duplicates."""

    def __init__(self, prompts: list[PromptSignature]) -> None:
        shingles = np.concatenate([prompt.shingles for prompt in prompts])
        owners = np.repeat(np.arange(len(prompts), dtype=np.int32), [len(each.shingles) for each in prompts])
        order = shingles.argsort()
        self._prompts, self._shingles, self._owners = prompts, shingles[order], owners[order]
        self._by_answer: dict[int, list[PromptSignature]] = {}
        for prompt in prompts:
            self._by_answer.setdefault(prompt.answer, []).append(prompt)

    def resembling(self, prompt: PromptSignature, excluded: set[PromptSignature]) -> list[PromptSignature]:
        starts = self._shingles.searchsorted(prompt.shingles)
        ends = self._shingles.searchsorted(prompt.shingles, "right")
        rare = ends - starts < _COMMON
        places = starts[rare, None] + np.arange(_COMMON)
        owners, counts = np.unique(self._owners[places[places < ends[rare, None]]], return_counts=True)
        enough = counts >= _ALIKE * rare.sum()
        alike = [
            other
            for owner, shared in zip(owners[enough].tolist(), counts[enough].tolist(), strict=True)
            if (other := self._prompts[owner]) not in excluded
            and shared >= _ALIKE * (shared + _differing(prompt, other))
        ]
        # Many variants of one prompt look like a template, so they are recognised by their equal answers.
        same = [other for other in self._by_answer[prompt.answer] if other not in excluded][-_COMMON:]
        return alike + [other for other in same if _differing(prompt, other) <= _ONE_EDIT]


def _differing(one: PromptSignature, other: PromptSignature) -> int:
    return len(np.setxor1d(one.shingles, other.shingles, assume_unique=True))


def _shingles(tokens: Sequence[int]) -> NDArray[np.uint32]:
    ids = np.array(tokens, np.uint64) + np.uint64(1)
    count = max(1, len(ids) - _SHINGLE_TOKENS + 1)
    hashes = np.zeros(count, np.uint64)
    for offset in range(min(_SHINGLE_TOKENS, len(ids))):
        hashes = (hashes + ids[offset : offset + count]) * _MULTIPLIER
    return np.unique((hashes >> np.uint64(32)).astype(np.uint32))
