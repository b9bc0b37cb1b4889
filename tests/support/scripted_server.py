"""The real HTTP API and engine, on a tiny model that is made to say what a test tells it to."""

import asyncio
import json
from dataclasses import replace
from functools import partial

from pydantic import TypeAdapter

from engine.requests.request import Speculation
from tests.support.local import LocalServer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: "
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def script_answer(engine, tokens):
    """Has the target favour these tokens at the start of an answer. A grammar can still forbid them.

    `tokens` may be a dict with each request's own, by its seed.
    """
    sampler = engine.target.rank.decoder.sampler
    best = partial(type(sampler).best, sampler)

    def favouring(logits, places, count):
        for row, place in zip(logits, places, strict=True):
            own = tokens.get(place.sampling.seed, []) if isinstance(tokens, dict) else tokens
            row[own[place.position - place.prompt_length :][:1]] += 100
        return best(logits, places, count)

    sampler.best = favouring


class Scripted(LocalServer):
    """Gives the answers of `say` in turn, the last one for good, and keeps the prompts' text."""

    def say(self, *answers):
        """Each is a text, or a function of the prompt."""
        self.answers, self.prompts, self.failure = list(answers), [], None
        self._scripts = {}

    def start(self, generation, sink):
        tokenizer, failure = self.engine.tokenizer, self.failure
        self.prompts.append(tokenizer.decode(generation.prompt))
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        answer = answer(self.prompts[-1]) if callable(answer) else answer
        tokens = tokenizer.encode(f"{answer}</s>", add_special_tokens=False) if answer else []
        self._scripts[generation.sampling.seed] = tokens
        script_answer(self.engine, self._scripts)
        if tokens:  # for speed
            generation = replace(
                generation, prediction=tuple(tokens), speculation=Speculation(5, "prediction")
            )

        def deliver(output):
            if failure and output.tokens:  # once the reply has heard that it is admitted
                asyncio.get_running_loop().call_soon(sink, failure)
            else:
                sink(output)

        super().start(generation, deliver)

    def events(self, route, kind, **body):
        """A stream's events, each of which the maker's types must take strictly."""
        response, adapter, events = self.http.post(route, json=body | {"stream": True}), TypeAdapter(kind), []
        assert response.status_code == 200, response.text
        for each in response.text.strip().split("\n\n"):
            name, data = each.removeprefix("event: ").split("\ndata: ")
            events.append(adapter.validate_json(data, strict=True))
            assert events[-1].type == name
        return events
