"""Renders the responses of /v1/completions and /v1/chat/completions, whole or as server-sent events."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from app.api.completions.choices import ChoiceRenderer
from app.api.lazy_json import LazyList
from app.api.output_buffer import OutputBuffer
from app.api.rendering import Json, Renderer, ResponseInfo, event
from app.api.usage import Usage
from app.protocol.errors import error_body
from app.protocol.requests import GenerationBody
from engine.errors import RequestError


class CompletionRenderer(Renderer):
    """Puts the id, the usage and the warnings around the choices, each of which has a `ChoiceRenderer`."""

    shows_abort = True

    def __init__(
        self, info: ResponseInfo, body: GenerationBody, choices: Sequence[ChoiceRenderer], usage: Usage
    ) -> None:
        self.info, self._body, self._choices, self._usage = info, body, choices, usage
        kind = choices[0].chunk_object if body.stream else choices[0].whole_object
        self._head = {"id": info.id, "created": info.created, "model": info.model, "object": kind}
        self._unsent_warnings = info.shown_warnings()

    def whole(self, outputs: Mapping[int, OutputBuffer]) -> Json:
        counted = [(index, self._counted(index, outputs[index])) for index in sorted(outputs)]
        choices = (self._choices[index].render(output) for index, output in counted)
        further = self._choices[0].beside_choices(outputs[0])
        return self._around(LazyList(choices, 1)) | further | self._totals()

    def events(self, outputs: Mapping[int, OutputBuffer]) -> Iterator[str]:
        counted = self._body.stream_options.continuous_usage_stats
        for index, output in outputs.items():
            further = self._choices[index].beside_choices(output)
            if choice := self._choices[index].render(self._counted(index, output)):
                further |= {"usage": self._counts()} if counted else {}
                yield from event(self._around([choice]) | further)

    def keep_alive(self) -> Iterator[str]:
        yield ": keep-alive\n\n"  # This is an SSE comment, since a client may time its first chunk.

    def closing(self, error: RequestError | None) -> Iterator[str]:
        if error:
            yield from event(error_body(error))
        elif self._body.stream_options.include_usage:
            yield from event(self._around([]) | self._totals())
        yield "data: [DONE]\n\n"

    def _counted(self, index: int, output: OutputBuffer) -> OutputBuffer:
        if self._body.token_limit == 0 and output.ending:  # The request wants only its prompt echoed.
            ending = replace(output.ending, reason="length", stop=None)
            output = OutputBuffer(
                prompt_logprobs=output.prompt_logprobs, ending=ending, cached_tokens=output.cached_tokens
            )
        self._usage.add(index, output)
        return output

    def _around(self, choices: list[Json] | LazyList) -> Json:
        warnings, self._unsent_warnings = self._unsent_warnings, {}
        return (
            self._head | {"system_fingerprint": self.info.system_fingerprint, "choices": choices} | warnings
        )

    def _totals(self) -> Json:
        return {"usage": self._counts()} | self._usage.metrics()

    def _counts(self) -> Json:
        usage, predicted = self._usage, self._usage.predicted
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": usage.reasoning_tokens,
                "accepted_prediction_tokens": predicted.accepted_tokens,
                "rejected_prediction_tokens": predicted.draft_tokens - predicted.accepted_tokens,
            },
        }
