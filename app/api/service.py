"""Turns the validated body of any API into engine requests, and a `Reply` that will run and render them."""

import random
import uuid
from collections.abc import Sequence
from dataclasses import replace

from app.api import tokenizing
from app.api.completions.choices import ChatChoice, CompletionChoice, Echo, echo
from app.api.completions.renderer import CompletionRenderer
from app.api.messages.renderer import MessageRenderer
from app.api.messages.request import CountBody, MessagesBody
from app.api.rendering import Json, ResponseInfo, new_id
from app.api.reply import MAX_HELD_LOGPROBS, Reply
from app.api.responses.renderer import ResponseRenderer
from app.api.responses.request import ResponsesBody
from app.api.sampling_params import bad_word_tokens, check_constraints, sampling_of
from app.api.translated_body import TranslatedBody
from app.api.usage import Usage
from app.chat import output_grammar, prepared_chat
from app.chat.prepared_chat import PreparedChat
from app.chat.prompt_tokenizer import PromptTokenizer
from app.config.server import ServerConfig
from app.grammar import schema_rules
from app.grammar.sandbox import GrammarSandbox
from app.protocol.errors import PROMPT_TOO_LONG
from app.protocol.requests import MAX_CHOICES, MAX_PROMPT_TOKENS, ChatBody, CompletionBody, GenerationBody
from engine.errors import TOO_LONG, RequestError
from engine.messages import Sampling
from engine.requests.request import Generation, Speculation
from engine.wire.router_client import RouterClient

_RANDOM_SEED = -1  # As in llama.cpp and vLLM.
MAX_SCORED = 1 << 20  # log-probabilities of one prompt, which reach the router and the ingress as one message


class ApiService:
    """The logic behind the routes: it checks a request, builds its prompt, and makes its generations.

    The methods that take a body can take seconds, so they run in `PreprocessPools`.
    """

    def __init__(
        self,
        model: str,
        prompts: PromptTokenizer,
        engine: RouterClient,
        config: ServerConfig,
        seed: int | None = None,
    ) -> None:
        """`seed` decides the seeds of requests that give none."""
        self.model, self.prompt_tokenizer, self.engine = model, prompts, engine
        self.names = list(dict.fromkeys([model, *config.served_model_aliases]))
        most = config.engine_args.get("max_logprobs", config.max_logprobs)
        self._max_logprobs = prompts.spec.vocab_size if most == -1 else most
        self._has_priorities = config.scheduling_policy == "priority"
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)
        self.grammar_sandbox = GrammarSandbox(prompts.tokenizer, prompts.spec)

    @property
    def max_model_len(self) -> int:
        """The served context length, which is less than was planned if a target's KV cache is smaller."""
        return self.engine.max_model_len or self.prompt_tokenizer.spec.max_model_len

    def complete(self, body: CompletionBody) -> Reply:
        self._check(body, len(body.prompts))
        reply_id, warnings = f"cmpl-{uuid.uuid4().hex}", list(body.warnings())
        rules = schema_rules.structure_rules(body.structure, warnings) if body.structure else None
        prompts: list[tuple[int, ...]] = []
        for prompt in body.prompts:
            prompts.append(self.prompt_tokenizer.encode(prompt, body.add_special_tokens))
            self._check_total_tokens(prompts, body.n)
        grammar = output_grammar.grammar(rules) if rules else None
        generations = self._generations(reply_id, body, prompts, grammar)
        echoes = self._echoes(body, prompts) if body.echo else []
        if body.thinking_token_budget >= 0:
            generations = [self._with_thinking_budget(each, body) for each in generations]
        choices = [
            CompletionChoice(
                index, each, body, self.prompt_tokenizer, echoes[index // body.n] if echoes else None
            )
            for index, each in enumerate(generations)
        ]
        info = self._info(reply_id, body, warnings)
        return Reply(generations, CompletionRenderer(info, body, choices, Usage(generations, body.n)))

    def chat(self, body: ChatBody) -> Reply:
        info, prepared, generations = self._chat(f"chatcmpl-{uuid.uuid4().hex}", body)
        if body.from_agent and (fitted := list(map(self._within_context, generations))) != generations:
            room = self.max_model_len - len(prepared.prompt)
            warning = f"The token limit was lowered to {room}, which is what the context has left."
            info, generations = replace(info, warnings=[*info.warnings, warning]), fitted
        # The reply keeps the body while it streams, so the body's large fields are dropped.
        emptied: Json = {"messages": [], "offered_tools": [], "chat_template_kwargs": {}}
        body = body.model_copy(update=emptied)
        choices = [
            ChatChoice(index, each, body, self.prompt_tokenizer, prepared.new_parser())
            for index, each in enumerate(generations)
        ]
        usage = Usage(generations, body.n, prepared.count_reasoning)
        return Reply(generations, CompletionRenderer(info, body, choices, usage))

    def respond(self, body: ResponsesBody) -> Reply:
        info, prepared, generation = self._translated(new_id("resp"), body)
        return Reply([generation], ResponseRenderer(info, prepared, generation, body))

    def message(self, body: MessagesBody) -> Reply:
        info, prepared, generation = self._translated(new_id("msg"), body)
        length, most = len(prepared.prompt), self.max_model_len - 1
        if length > most:  # Agents parse the two numbers in this message.
            raise RequestError(f"{PROMPT_TOO_LONG}: {length} tokens > {most} maximum.", code=TOO_LONG)
        return Reply([generation], MessageRenderer(info, prepared, generation))

    def count_tokens(self, body: CountBody) -> Json:
        self.check_model(body.model)
        prepared = prepared_chat.prepare(body.as_chat(), self.prompt_tokenizer)
        return {"input_tokens": len(prepared.prompt)}

    def tokenize(self, body: tokenizing.TokenizeBody) -> Json:
        self.check_model(body.model)
        return tokenizing.tokenize(body, self.prompt_tokenizer) | {"max_model_len": self.max_model_len}

    def detokenize(self, body: tokenizing.DetokenizeBody) -> Json:
        self.check_model(body.model)
        return tokenizing.detokenize(body, self.prompt_tokenizer)

    def check_model(self, model: str | None) -> None:
        if model and model not in self.names and not self.engine.state.adapter(model):
            raise RequestError(
                f"The model {model!r} does not exist; this server has {self.model!r}.", 404, "model"
            )

    def _adapter_name(self, body: GenerationBody) -> str:
        return "" if body.model in self.names else body.model or ""

    def _info(self, reply_id: str, body: GenerationBody, warnings: Sequence[str]) -> ResponseInfo:
        state, name = self.engine.state, self._adapter_name(body)
        adapter = state.adapter(name)
        expected = state.weights.with_adapter(adapter.id if adapter else "")
        return ResponseInfo(reply_id, name or self.model, expected.fingerprint, warnings)

    def _chat(self, reply_id: str, body: ChatBody) -> tuple[ResponseInfo, PreparedChat, list[Generation]]:
        self._check(body, 1)
        prepared = prepared_chat.prepare(body, self.prompt_tokenizer)
        generations = self._generations(reply_id, body, [prepared.prompt], prepared.grammar)
        info = self._info(reply_id, body, [*body.warnings(), *prepared.warnings])
        return info, prepared, list(map(prepared.apply_to, generations))

    def _translated(
        self, reply_id: str, body: TranslatedBody
    ) -> tuple[ResponseInfo, PreparedChat, Generation]:
        info, prepared, (generation,) = self._chat(reply_id, body.as_chat())
        info = replace(info, warnings=[*body.warnings(), *info.warnings])
        return info, prepared, self._within_context(generation)

    def _within_context(self, generation: Generation) -> Generation:
        """Drops a `max_tokens` that overruns the context. Agents ask for their own vendor's maximum."""
        fits = len(generation.prompt) + (generation.max_tokens or 0) <= self.max_model_len
        return generation if fits else replace(generation, max_tokens=None)

    def _with_thinking_budget(self, generation: Generation, body: CompletionBody) -> Generation:
        phase = prepared_chat.phase_after(generation.prompt, self.prompt_tokenizer)
        budget = prepared_chat.thinking_budget(
            body.thinking_token_budget, self.prompt_tokenizer, phase, may_call=True
        )
        return replace(generation, thinking_budget=budget)

    def _check(self, body: GenerationBody, prompts: int) -> None:
        self.check_model(body.model)
        if prompts * body.n > MAX_CHOICES:
            raise RequestError(f"n times the number of prompts must be at most {MAX_CHOICES}.", param="n")
        if body.priority and not self._has_priorities:
            raise RequestError("priority needs a server with scheduling_policy: priority.", param="priority")
        for param in ("logprobs", "top_logprobs", "prompt_logprobs"):
            if type(count := getattr(body, param, None)) is int and count > self._max_logprobs:
                raise RequestError(
                    f"{param} must be at most {self._max_logprobs} (max_logprobs).", param=param
                )
        if body.token_limit is not None and body.min_tokens > body.token_limit:
            raise RequestError("min_tokens must not exceed max_tokens.", param="min_tokens")
        limit = self.max_model_len
        for param, count in (("max_tokens", body.token_limit or 0), ("min_tokens", body.min_tokens)):
            if count >= 2**63:  # The router checks smaller counts, against the target's real context.
                raise RequestError(
                    f"{param} exceeds this model's maximum context length of {limit}.", param=param
                )
        self.prompt_tokenizer.check_ids(body.stop_token_ids, "stop_token_ids")
        self.prompt_tokenizer.check_ids(body.logit_bias, "logit_bias")
        self.prompt_tokenizer.check_ids(body.allowed_token_ids or (), "allowed_token_ids")

    def _generations(
        self, reply_id: str, body: GenerationBody, prompts: Sequence[tuple[int, ...]], grammar: str | None
    ) -> list[Generation]:
        sampling = sampling_of(body, self.prompt_tokenizer, grammar)
        bad_words = bad_word_tokens(body, self.prompt_tokenizer)
        check_constraints(body, sampling, bad_words)
        prediction = self.prompt_tokenizer.encode_truncated(body.prediction.text) if body.prediction else ()
        allowed = tuple(body.allowed_token_ids or ())
        self._check_total_tokens(prompts, body.n, sum(map(len, (prediction, allowed, *bad_words))))
        self._check_prompt_logprobs(prompts, body)
        spec = body.speculation
        speculation = Speculation(spec.num_speculative_tokens, spec.method, spec.tag, spec.learn is not False)
        # Every request has a seed, so that it continues with the same tokens wherever it is resumed.
        given = None if body.seed == _RANDOM_SEED else body.seed
        seed = self._seeds.getrandbits(63) if given is None else given
        return [
            Generation(
                id=f"{reply_id}-{index * body.n + sample}",
                prompt=prompt,
                sampling=_seeded(sampling, seed + sample + (index * body.n if given is None else 0)),
                max_tokens=1 if body.token_limit == 0 else body.token_limit,  # The renderer drops that token.
                stop=tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop)),
                include_stop=body.include_stop_str_in_output,
                skip_special_tokens=body.skip_special_tokens,
                stream=body.stream,
                speculation=speculation,
                prediction=prediction,
                group=reply_id,
                allowed_token_ids=allowed,
                bad_words=bad_words,
                priority=body.priority,
                adapter_name=self._adapter_name(body),
            )
            for index, prompt in enumerate(prompts)
            for sample in range(body.n)
        ]

    def _check_total_tokens(self, prompts: Sequence[tuple[int, ...]], n: int, further: int = 0) -> None:
        """Bounds the tokens sent to routers. Each choice carries its prompt and `further` other tokens."""
        total = n * sum(len(prompt) + further for prompt in prompts)
        most = max(MAX_PROMPT_TOKENS, 2 * self.max_model_len)
        if total <= most:
            return
        self._check_lengths(prompts)
        raise RequestError(
            f"The prompts and predictions of all choices may have {most} tokens together, not {total}. "
            "Lower n, or send fewer prompts at once.",
            param="n" if n > 1 else "prompt",
        )

    def _check_lengths(self, prompts: Sequence[tuple[int, ...]]) -> None:
        """Checks the prompts' lengths early, before costly work. Otherwise that is left to the router."""
        longest, limit = max(map(len, prompts)), self.max_model_len
        if longest > limit:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens, but the prompt has {longest}.",
                param="prompt",
                code=TOO_LONG,
            )

    def _check_prompt_logprobs(self, prompts: Sequence[tuple[int, ...]], body: GenerationBody) -> None:
        if (count := body.num_prompt_logprobs) is None:
            return
        self._check_lengths(prompts)
        scored = [len(prompt) * (count + 1) for prompt in prompts]
        if max(scored) > MAX_SCORED or body.n * sum(scored) > MAX_HELD_LOGPROBS:
            raise RequestError(
                f"echo and prompt_logprobs may ask for {MAX_SCORED} log-probabilities of one prompt, and "
                f"{MAX_HELD_LOGPROBS} in all. Lower logprobs or n.",
                param="logprobs",
            )

    def _echoes(self, body: CompletionBody, prompts: Sequence[tuple[int, ...]]) -> list[Echo]:
        self._check_lengths(prompts)
        self.prompt_tokenizer.check_decoded_length(
            (token for prompt in prompts for token in prompt), "prompt"
        )
        return [echo(prompt, body, self.prompt_tokenizer.tokenizer) for prompt in body.prompts]


def _seeded(sampling: Sampling, seed: int) -> Sampling:
    return replace(sampling, seed=seed if seed < 2**64 else seed - 2**64)  # The wire's integers have 64 bits.
