"""Turns a submitted generation into a router's request, or says why it cannot be served."""

from collections.abc import Sequence
from dataclasses import replace

from tokenizers import Tokenizer

from engine.controller.proposer_handle import ProposerHandle
from engine.errors import TOO_LONG, RequestError
from engine.grammar.matcher import GrammarCompiler
from engine.messages import TargetInfo
from engine.requests.request import Generation, Request
from engine.requests.token_filter import TokenFilter
from engine.serving_state import ServingState, weights_changed


def check_method(generation: Generation, handles: Sequence[ProposerHandle]) -> None:
    method = generation.speculation.method
    known = {name for handle in handles for name in (handle.options.method, handle.name)}
    if method is not None and method not in known:
        choices = ", ".join(sorted(known)) or "none"
        raise RequestError(
            f"No proposer {method!r} is configured (configured: {choices}).", param="speculation.method"
        )


def max_tokens_of(generation: Generation, target: TargetInfo) -> int:
    limit, prompt = target.max_model_len, len(generation.prompt)
    if prompt + (generation.max_tokens or 1) > limit:
        raise RequestError(
            f"This model's maximum context length is {limit} tokens (max_model_len), but the "
            f"request has {prompt} in the prompt and asks for {generation.max_tokens or 1} more.",
            param="max_tokens" if prompt < limit else "prompt",
            code=TOO_LONG,
        )
    return generation.max_tokens or limit - prompt


def with_weights(generation: Generation, state: ServingState) -> Generation:
    """Gives a generation the adapter that its name stands for now, if the present weights may answer it."""
    if state.outage:
        raise RequestError(state.outage, 503)
    adapter = state.adapter(generation.adapter_name)
    if generation.adapter_name and not adapter:
        raise RequestError(f"The adapter {generation.adapter_name!r} has been unloaded.", 404, "model")
    adapter_id = adapter.id if adapter else ""
    if generation.resumed_lineage not in (None, state.weights.with_adapter(adapter_id).lineage):
        raise weights_changed()
    return (
        replace(generation, sampling=replace(generation.sampling, adapter=adapter_id))
        if adapter
        else generation
    )


def new_request(
    generation: Generation,
    max_tokens: int,
    tokenizer: Tokenizer,
    grammars: GrammarCompiler | None,
    vocab_size: int,
) -> Request:
    matcher = token_filter = None
    if grammar := generation.sampling.grammar:
        assert grammars
        matcher = grammars.matcher(grammar)
    if generation.allowed_token_ids or generation.bad_words:
        token_filter = TokenFilter(generation.allowed_token_ids, generation.bad_words, vocab_size)
    return Request(generation, max_tokens, tokenizer, matcher, token_filter)
