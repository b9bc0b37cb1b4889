"""Turns a request's body into generations, and has them admitted."""

import asyncio
import secrets
import uuid
from collections.abc import Sequence
from typing import Any

from app.api.formats import ChatChoice, Choice, CompletionChoice
from app.api.prompts import Prompts
from app.api.reply import Generator, Reply
from app.api.requests import MAX_CHOICES, ChatBody, CompletionBody, GenerationBody
from engine.errors import RequestError
from engine.messages import Sampling
from engine.rounds.request import Generation, Speculation

_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
# Arguments of the renderer itself, which a client's template variables must not reach.
_RESERVED = {
    "chat_template",
    "conversations",
    "messages",
    "tools",
    "documents",
    "return_assistant_tokens_mask",
}


class Service:
    def __init__(self, model: str, prompts: Prompts, generator: Generator) -> None:
        self.model, self.prompts, self.generator = model, prompts, generator

    async def complete(self, body: CompletionBody) -> Reply:
        self._check(body, len(body.prompts))
        prompts = await asyncio.to_thread(
            lambda: [self.prompts.from_text(p, body.add_special_tokens) for p in body.prompts]
        )
        return await self._start(body, prompts, CompletionChoice)

    async def chat(self, body: ChatBody) -> Reply:
        self._check(body, 1)
        if reserved := _RESERVED & body.chat_template_kwargs.keys():
            raise RequestError(
                f"chat_template_kwargs cannot set {min(reserved)}.", param="chat_template_kwargs"
            )
        variables = body.chat_template_kwargs | {
            "add_generation_prompt": body.add_generation_prompt and not body.continue_final_message,
            "continue_final_message": body.continue_final_message,
        }
        prompt = await asyncio.to_thread(
            lambda: self.prompts.from_chat([m.for_template() for m in body.messages], **variables)
        )
        return await self._start(body, [prompt], ChatChoice)

    def _check(self, body: GenerationBody, prompts: int) -> None:
        if body.model and body.model != self.model:
            raise RequestError(
                f"The model {body.model!r} does not exist; this server has {self.model!r}.", 404, "model"
            )
        if prompts * body.n > MAX_CHOICES:
            raise RequestError(f"n times the number of prompts must be at most {MAX_CHOICES}.", param="n")
        if body.token_limit is not None and body.min_tokens > body.token_limit:
            raise RequestError("min_tokens must not exceed max_tokens.", param="min_tokens")
        self.prompts.check_ids(body.stop_token_ids, "stop_token_ids")
        self.prompts.check_ids(body.logit_bias, "logit_bias")

    async def _start(
        self, body: GenerationBody, prompts: Sequence[tuple[int, ...]], kind: type[Choice]
    ) -> Reply:
        reply_id, wish = f"{kind.id_prefix}-{uuid.uuid4().hex}", body.speculation
        # Every request has a seed, so that it goes on in the same way wherever it is resumed.
        seed = secrets.randbits(63) if body.seed is None else body.seed
        generations = [
            Generation(
                id=f"{reply_id}-{index * body.n + sample}",
                prompt=prompt,
                sampling=self._sampling(body, seed + sample + (index * body.n if body.seed is None else 0)),
                max_tokens=body.token_limit,
                stop=tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop)),
                include_stop=body.include_stop_str_in_output,
                skip_special_tokens=body.skip_special_tokens,
                stream=body.stream,
                speculation=Speculation(wish.num_speculative_tokens, wish.method, wish.tag),
            )
            for index, prompt in enumerate(prompts)
            for sample in range(body.n)
        ]
        choices = [
            kind(index, generation, body, self.prompts) for index, generation in enumerate(generations)
        ]
        reply = Reply(reply_id, self.model, body, generations, choices)
        await reply.admit(self.generator)
        return reply

    def _sampling(self, body: GenerationBody, seed: int) -> Sampling:
        given = body.model_dump(include=set(_SAMPLING_DEFAULTS), exclude_none=True)
        chosen: dict[str, Any] = _SAMPLING_DEFAULTS | dict(self.prompts.format.sampling_defaults) | given
        return Sampling(
            **chosen,
            seed=seed,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias=tuple(body.logit_bias.items()),
            min_tokens=body.min_tokens,
            stop_token_ids=frozenset(body.stop_token_ids).union(
                () if body.ignore_eos else self.prompts.spec.eos_token_ids
            ),
            logprobs=body.alternatives,
            cache_salt=body.cache_salt,
        )
