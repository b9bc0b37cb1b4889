"""The offline generate loop: plain decoding on a target in this process, with no router or server.

`outrider train`, `outrider tune` and `outrider check` use it to get the target's answers to prompts.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from engine.contracts import Rank
from engine.errors import ConfigError
from engine.messages import NewRequest, Step
from engine.requests.request import Generation
from engine.tree import EMPTY


@dataclass(frozen=True, slots=True)
class OfflineOutput:
    request: Generation
    tokens: list[int]  # the prompt, then the answer so far
    topk_logprobs: bytearray = field(default_factory=bytearray)  # for each answer token, if it is recorded

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - len(self.request.prompt)


class OfflineGenerator:
    """Runs requests with continuous batching, until each reaches its `max_tokens` or a stop token.

    The target keeps a finished request until the next step, so the caller can still read its hidden states.
    """

    def __init__(self, target: Rank, batch_size: int, eos_token_ids: frozenset[int] = frozenset()) -> None:
        """`eos_token_ids` end every request, in addition to the request's own `stop_token_ids`."""
        self._target, self._batch_size, self._eos_token_ids = target, batch_size, eos_token_ids
        self._running: dict[str, OfflineOutput] = {}
        self._finished: list[str] = []

    def generate(
        self, requests: Iterable[Generation], recorded: bool = False
    ) -> Iterator[tuple[int, list[OfflineOutput]]]:
        """Yields, after each forward pass, the number of tokens computed and the requests that finished.

        A request is taken from `requests` only when the batch has room, so `requests` may be endless.
        """
        waiting = iter(requests)
        while True:
            new = list(islice(waiting, self._batch_size - len(self._running)))
            self._running |= {each.id: OfflineOutput(each, list(each.prompt)) for each in new}
            added = tuple(
                NewRequest(each.id, each.prompt, len(each.prompt), each.sampling, recorded) for each in new
            )
            dropped, self._finished = tuple(self._finished), []
            result = self._target.step(Step(added, dropped, dict.fromkeys(self._running, EMPTY)))
            if result.failed:
                raise ConfigError(next(iter(result.failed.values())))
            if not self._running:
                return
            for key, verdict in result.verdicts.items():
                self._running[key].tokens.extend(verdict.tokens)
                self._running[key].topk_logprobs.extend(verdict.topk_logprobs)
            finished = [key for key in result.verdicts if self._is_finished(self._running[key])]
            yield result.prefill_rows + len(result.verdicts), self._finish(finished)

    def interrupt(self) -> list[OfflineOutput]:
        """Ends the running requests, and returns their unfinished outputs."""
        return self._finish(list(self._running))

    def _is_finished(self, output: OfflineOutput) -> bool:
        stop_tokens = self._eos_token_ids | output.request.sampling.stop_token_ids
        return output.answer_length == output.request.max_tokens or output.tokens[-1] in stop_tokens

    def _finish(self, keys: list[str]) -> list[OfflineOutput]:
        self._finished += keys
        return [self._running.pop(key) for key in keys]
