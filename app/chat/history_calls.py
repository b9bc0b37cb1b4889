"""Rewrites a history's earlier tool calls and their results into a form that the chat template accepts."""

import contextlib
import hashlib
import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from app.chat.chat_template import Capabilities, MessageDict
from app.chat.history_roles import is_plain_answer, joined
from app.protocol.body import JsonBudget
from app.protocol.chat_messages import REASONING_NAMES, ChatMessage
from engine.errors import RequestError

Write = Callable[[str, dict[str, Any]], str]  # formats a function's name and arguments as the model would


@dataclass(slots=True)
class _Exchange:
    """A message, and the results of its tool calls, keyed by the index of the call."""

    message: MessageDict
    results: dict[int, MessageDict] = field(default_factory=dict)


def check_arguments(messages: Sequence[ChatMessage]) -> None:
    """Applies the body's JSON limits to calls' arguments, which are JSON in a string, even twice over."""
    allowance = JsonBudget("The arguments of a history's tool calls")
    for call in (call for message in messages for call in message.tool_calls or ()):
        given: Any = call.function.arguments
        for _ in range(2):
            if not isinstance(given, str):
                break
            allowance.spend(text := given.encode(errors="replace"))
            try:
                given = from_json(text, cache_strings=False)
            except ValueError as error:
                if "recursion limit" in str(error):
                    raise RequestError(
                        "The arguments of a tool call are nested too deeply.", param="messages"
                    ) from None
                break


def fit(messages: list[MessageDict], can: Capabilities, write: Write) -> list[MessageDict]:
    exchanges = _paired(messages, can)
    last_answer = max((at for at, each in enumerate(exchanges) if is_plain_answer(each.message)), default=0)
    fitted: list[MessageDict] = []
    for at, exchange in enumerate(exchanges):
        message = exchange.message
        if not can.shows_ids:  # Only its position then tells which call a result answers.
            exchange.results = dict(sorted(exchange.results.items()))
        if "tool_calls" not in message:
            stray = message["role"] == "tool" and not can.stray_results
            fitted.append(_result_as_text(message) if stray else message)
        elif can.calls is None:
            fitted.append(_calls_as_text(message, write))
            results = exchange.results.values()
            fitted += results if can.results else map(_result_as_text, results)
        else:
            if not can.text_before_calls and fitted and is_plain_answer(fitted[-1]):
                message["content"] = joined(fitted.pop()["content"], message["content"])
            fitted += _as_calls(exchange, can, past=at < last_answer)
    return fitted


def _paired(messages: list[MessageDict], can: Capabilities) -> list[_Exchange]:
    """Pairs each result with the latest call that has its id or, with no id, the next unanswered call."""
    exchanges: list[_Exchange] = []
    by_id: dict[str, deque[tuple[_Exchange, int]]] = {}  # Some clients give all their calls one id.
    for at, message in enumerate(messages):
        if message["role"] == "tool":
            given = str(message.get("tool_call_id") or "")
            waiting = by_id.get(given, deque())
            while waiting and waiting[0][1] in waiting[0][0].results:
                waiting.popleft()
            if waiting:
                exchange, index = waiting[0]
                call = exchange.message["tool_calls"][index]
                result = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
                exchange.results[index] = result
                continue
            message = message | {"tool_call_id": _fitting_id(given or str(at), can)}
        exchanges.append(exchange := _Exchange(message))
        own: dict[str, deque[tuple[_Exchange, int]]] = {}
        for index, call in enumerate(message.get("tool_calls", ())):
            given = str(call.get("id") or "")
            call["id"] = _fitting_id(given if given and given not in own else f"call_{at}_{index}", can)
            call.setdefault("type", "function")
            for key in {given, ""}:
                own.setdefault(key, deque()).append((exchange, index))
        by_id |= own
    return exchanges


def _fitting_id(given: str, can: Capabilities) -> str:
    """An id that the template accepts. It depends on `given` alone, so that the prefix stays cached."""
    if can.any_id or re.fullmatch("[A-Za-z0-9]{9}", given):
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def _as_calls(exchange: _Exchange, can: Capabilities, past: bool) -> Iterator[MessageDict]:
    message, calls = exchange.message, exchange.message["tool_calls"]
    for call in calls:
        call["function"]["arguments"] = _arguments(call["function"]["arguments"], can)
    if message["content"] and not (can.text_with_past_calls if past else can.text_with_calls):
        yield {"role": "assistant", "content": message["content"]}
        message["content"] = ""
    if message["content"] and not can.text_with_reasoned_calls:
        message["content"] = joined(message.get("thinking", ""), message["content"])
        message = {key: value for key, value in message.items() if key not in REASONING_NAMES}
    message["content"] = message["content"] or can.no_text
    if can.several_calls:
        yield message
        yield from exchange.results.values()
        return
    for index, call in enumerate(calls):
        yield ({"role": "assistant", "content": can.no_text} if index else message) | {"tool_calls": [call]}
        if index in exchange.results:
            yield exchange.results[index]


def _arguments(given: str | dict[str, Any], can: Capabilities) -> str | dict[str, Any]:
    whole = _whole_object(given)
    # Unfinished JSON is never shown raw, since the template's closing brace would make it look complete.
    if whole is None and can.raw_arguments and not _is_unfinished(given):
        return given
    arguments = _wrapped(given) if whole is None else whole
    return json.dumps(arguments, ensure_ascii=False) if can.calls == "string" else arguments


def _whole_object(given: Any) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, TypeError):
        for _ in range(2):  # A client may have encoded the arguments twice.
            if isinstance(given, str):
                given = from_json(given, cache_strings=False) if given.strip() else None
    return {} if given is None else given if isinstance(given, dict) else None


def _is_unfinished(given: Any) -> bool:
    """Whether arguments that do not parse as an object at least begin like one."""
    return isinstance(given, str) and given.lstrip(' \t\r\n"').startswith("{")


def _wrapped(given: Any) -> dict[str, Any]:
    """Wraps invalid arguments as text under one key. Completing their JSON would show a different call."""
    return {"unfinished_arguments" if _is_unfinished(given) else "input": given}


def _calls_as_text(message: MessageDict, write: Write) -> MessageDict:
    parts = [message["content"]]
    for function in [call["function"] for call in message.pop("tool_calls")]:
        whole = _whole_object(function["arguments"])
        parts.append(write(function["name"], _wrapped(function["arguments"]) if whole is None else whole))
    return message | {"content": "\n".join(filter(None, parts))}


def _result_as_text(result: MessageDict) -> MessageDict:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}
