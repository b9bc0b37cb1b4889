"""Verifies the batch's trees: samples at every node and finds the accepted branches, with one device sync."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray

from engine.device.memory import to_device, tokens_on_device
from engine.messages import Logprobs
from engine.model.spec import LogprobsMode
from engine.native.scheduler import ScheduledRequest
from engine.sampling.logits_processors import SamplingRow
from engine.sampling.sampler import Sampler


class VerifyOutput(Struct):
    """One request's result from a pass. A prefill chunk that does not finish its prompt has no tokens."""

    tokens: Sequence[int] = ()  # the accepted tokens, then the bonus token
    path: Sequence[int] = ()  # the accepted nodes
    finite: bool = True
    logprobs: Sequence[Logprobs] = ()
    prompt_logprobs: Sequence[Logprobs] = ()
    topk_logprobs: bytes = b""


def verify(
    works: Sequence[ScheduledRequest],
    logits: torch.Tensor,
    sampler: Sampler,
    meanwhile: Callable[[torch.Tensor], None],
    mode: LogprobsMode = "raw_logprobs",
) -> list[VerifyOutput]:
    """Returns an output for each scheduled request.

    Everything before `wait()` overlaps the GPU's forward pass. `meanwhile` is called just before that wait,
    with the sampled tokens still on the device.
    """
    outputs = [VerifyOutput() for _ in works]
    if not len(logits):
        return outputs
    rows = _LogitRows(works)
    sampled = logits if len(rows.places) == len(logits) else logits[to_device(rows.sampled, logits.device)]
    best = sampler.best(sampled, rows.places, 1)
    walk = _TreeWalk(rows.parents, rows.draft_tokens, rows.roots)
    wait = sampler.start_fetch([*best, *rows.logprobs(logits, best[0], sampler, mode)])
    meanwhile(best[0].flatten())
    picks, scores, *logprobs = wait()

    for index, tokens, path, finite in zip(rows.verified, *walk(picks[:, 0], scores[:, 0]), strict=True):
        output = outputs[index]
        output.tokens, output.path, output.finite = tokens, path, finite
    for index, first in rows.answer_logprobs.items():
        own_rows = [first, *(first + 1 + node for node in outputs[index].path)]
        count = works[index].request.sampling.logprobs
        outputs[index].logprobs = list(_logprobs_at(logprobs, own_rows, count))
    for index, prompt_rows in rows.prompt_logprobs.items():
        count = works[index].request.sampling.prompt_logprobs
        outputs[index].prompt_logprobs = list(_logprobs_at(logprobs, list(prompt_rows), count))
    return outputs


class _TreeWalk:
    """Accepts a node if its parent is accepted and sampled the node's token. A root is its own parent."""

    def __init__(self, parents: list[int], draft_tokens: list[int], roots: list[int]) -> None:
        self._draft_tokens = np.array(draft_tokens, np.int64)
        self._roots = np.array([*roots, len(parents)], np.intp)
        # Each row's ancestors at distance 1, 2, 4, ..., so that checking a path takes log(depth) operations.
        self._above = [above := np.array(parents, np.intp)]
        while ((higher := above[above]) != above).any():
            self._above.append(above := higher)
        self._nodes = np.arange(len(parents)) - above - 1  # each row's node index within its own tree
        self._is_root = self._nodes < 0

    def __call__(
        self, picks: NDArray[np.int64], scores: NDArray[np.float32]
    ) -> tuple[list[list[int]], list[list[int]], list[bool]]:
        """Returns each tree's output tokens, its accepted nodes, and whether all their scores are finite."""
        right = (picks[self._above[0]] == self._draft_tokens) | self._is_root
        for above in self._above[:-1]:
            right &= right[above]
        (accepted,) = right.nonzero()
        tokens, nodes = picks[accepted].tolist(), self._nodes[accepted].tolist()
        finite = np.isfinite(scores[accepted]).tolist()
        bounds = list(pairwise(accepted.searchsorted(self._roots).tolist()))
        return (
            [tokens[begin:end] for begin, end in bounds],
            [nodes[begin + 1 : end] for begin, end in bounds],
            [all(finite[begin:end]) for begin, end in bounds],
        )


class _LogitRows:
    """Sorts the rows of the logits into those to sample (trees' roots and nodes) and those for logprobs."""

    def __init__(self, works: Sequence[ScheduledRequest]) -> None:
        self.verified: list[int] = []  # the batch indices of the requests that get a verdict
        self.roots: list[int] = []
        self.sampled: list[int] = []
        self.places: list[SamplingRow] = []
        self.parents: list[int] = []
        self.draft_tokens: list[int] = []
        # These map a request's index in the batch to its rows among the rows that get logprobs.
        self.answer_logprobs: dict[int, int] = {}
        self.prompt_logprobs: dict[int, range] = {}
        self._scored: list[int] = []
        self._chosen: list[int] = []  # the prompt's next token, or ~row for the token sampled at that row
        self._alternatives = 0
        end = 0
        for index, work in enumerate(works):
            first, end = end, end + work.span.num_logits
            if work.request.wants_prompt_logprobs:
                following = work.request.tokens[work.span.start + 1 : work.span.end + 1]
                self.prompt_logprobs[index] = self._score(
                    first, following, work.request.sampling.prompt_logprobs
                )
            if work.gives_verdict:
                self._add_tree(index, work, end - 1 - len(work.tree.tokens))

    def logprobs(
        self, logits: torch.Tensor, picks: torch.Tensor, sampler: Sampler, mode: LogprobsMode
    ) -> list[torch.Tensor]:
        """Returns the chosen tokens' logprobs and ranks, and the top tokens and their logprobs.

        Only the rows that need them have any. A prompt's are never processed, since it was not sampled.
        """
        if not (self.answer_logprobs or self.prompt_logprobs):
            return []
        values = logits[to_device(self._scored, logits.device)]
        chosen = tokens_on_device(self._chosen, logits.device, picks.flatten() if len(picks) else None)[
            :, None
        ]
        if mode.startswith("processed") and self.answer_logprobs:
            rows = [row for row, token in enumerate(self._chosen) if token < 0]
            answers, places = (
                to_device(rows, logits.device),
                [self.places[~self._chosen[row]] for row in rows],
            )
            values[answers] = sampler.processed(values[answers], places, chosen[answers])
        values = values.log_softmax(1) if mode.endswith("logprobs") else values
        own, top = values.gather(1, chosen), values.topk(min(self._alternatives, values.shape[1]))
        return [own[:, 0], 1 + (values > own).sum(1), top.indices, top.values]

    def _add_tree(self, index: int, work: ScheduledRequest, first: int) -> None:
        request, tree, root = work.request, work.tree, len(self.places)
        paths: list[tuple[int, ...]] = [()]
        for token, parent in zip(tree.tokens, tree.parents, strict=True):
            paths.append((*paths[parent + 1], token))
        masks: Sequence[bytes | None] = request.masks or (None,) * len(paths)
        self.places += [
            SamplingRow(request.sampling, request.tokens, request.prompt_length, path, mask, 0, request.lease)
            for path, mask in zip(paths, masks, strict=False)
        ]
        self.verified.append(index)
        self.roots.append(root)
        self.sampled += range(first, first + len(paths))
        self.parents += [root, *[root + 1 + parent for parent in tree.parents]]
        self.draft_tokens += (0, *tree.tokens)
        if request.sampling.logprobs is not None:
            picked = [~row for row in range(root, len(self.places))]
            self.answer_logprobs[index] = self._score(first, picked, request.sampling.logprobs).start

    def _score(self, first: int, chosen: list[int], alternatives: int | None) -> range:
        self._scored += range(first, first + len(chosen))
        self._chosen += chosen
        self._alternatives = max(self._alternatives, alternatives or 0)
        return range(len(self._scored) - len(chosen), len(self._scored))


def _logprobs_at(logprobs: Sequence[NDArray[Any]], rows: list[int], count: int | None) -> Iterator[Logprobs]:
    for logprob, rank, tokens, values in zip(*[each[rows].tolist() for each in logprobs], strict=True):
        yield Logprobs(logprob, tuple(zip(tokens[:count], values, strict=False)), rank)
