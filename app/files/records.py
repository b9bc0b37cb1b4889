"""Reads the prompts in one JSON record: a text, a conversation, or a request of an OpenAI batch."""

import json
from dataclasses import replace
from typing import Any

from app.files.prompt import Prompt, PromptError

# Spec-Bench reports MT-bench's eight categories as one group.
_MT_BENCH = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}
_TEXT_KEYS, _CHAT_KEYS = ("turns", "prompt", "text"), ("messages", "conversations", "conversation")
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    "human": "user",
    "developer": "system",
}
_MESSAGE_KEYS = ("name", "tool_calls", "tool_call_id", "reasoning_content")


def read(record: Any, where: str) -> list[Prompt]:
    try:
        # JSON can hold a lone surrogate, which can be neither sent nor tokenised, so it is replaced.
        whole = json.loads(json.dumps(record, ensure_ascii=False).encode(errors="replace"))
        return [replace(prompt, origin=where) for prompt in _prompts(whole)]
    except PromptError as error:
        raise PromptError(f"{where}: {error}") from None
    except RecursionError:
        raise PromptError(f"{where}: this JSON is nested too deeply.") from None


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    if not isinstance(first, dict) or any(first.get(key) for key in _TEXT_KEYS):
        return False
    return "role" in first or "from" in first


def _prompts(record: Any) -> list[Prompt]:
    if isinstance(record, str) or is_conversation(record):
        record = {"prompt": record}
    if not isinstance(record, dict):
        raise PromptError("this is not a JSON object.")
    record = {key.strip().lower(): value for key, value in record.items()} | record
    category = str(record.get("category") or "text").strip()
    key = next((key for key in (*_TEXT_KEYS, *_CHAT_KEYS) if record.get(key)), None)
    if key is None and isinstance(record.get("body"), dict):
        return _batch_request(str(record.get("url", "")), record["body"], category)
    if key is None:
        raise PromptError(
            'expected a prompt in "turns", "prompt" or "text", a conversation in "messages" or '
            f'"conversations", or a batch request in "body". Its keys are {str(list(record))[:200]}.'
        )
    value = record[key]
    if key in _CHAT_KEYS or is_conversation(value):
        return [conversation(category, value, record.get("system"), record.get("tools"))]
    if isinstance(value, list) and len(value) > 1 and key != "turns":
        raise PromptError(
            f'"{key}" is a list of {len(value)}. Give each prompt a record of its own, as text, or write a '
            'conversation as "messages".'
        )
    grouped = "turns" in record and category in _MT_BENCH
    text = _text(value[0] if isinstance(value, list) else value, f'"{key}"')
    return [Prompt("conversation" if grouped else category, text)]


def _batch_request(url: str, body: dict[str, Any], category: str) -> list[Prompt]:
    if "messages" in body:
        return [conversation(category, body["messages"], None, body.get("tools"))]
    if "prompt" in body and not url.endswith("/responses"):
        texts = body["prompt"] if isinstance(body["prompt"], list) and body["prompt"] else [body["prompt"]]
        return [Prompt(category, _text(text, '"prompt"'), completion=True) for text in texts]
    if "input" in body and url.endswith("/responses"):
        given = body["input"]
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return [conversation(category, messages, body.get("instructions"), body.get("tools"))]
    raise PromptError(f'this request to {url[:80]!r} has no "messages" or "prompt" to generate from.')


def conversation(category: str, turns: Any, system: Any = None, tools: Any = None) -> Prompt:
    """Keeps the messages up to the last user turn, which is the turn that the model is to answer."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise PromptError('a conversation must be a list of objects, each with "role" and "content".')
    roles = [_role(turn, number) for number, turn in enumerate(turns, 1)]
    if "user" not in roles:
        raise PromptError("this conversation has no user turn.")
    count = len(roles) - roles[::-1].index("user")
    *history, last = (_message(turns[index], roles[index], index + 1) for index in range(count))
    if system and roles[0] != "system":
        history.insert(0, {"role": "system", "content": _text(system, "the system prompt")})
    return Prompt(category, _text(last["content"], "the last user turn"), tuple(history), _tools(tools))


def _role(turn: dict[str, Any], number: int) -> str:
    name = turn.get("role", turn.get("from"))
    if role := _ROLES.get(str(name).strip().lower()):
        return role
    found = "no role" if name is None else f"the role {str(name)[:40]!r}"
    raise PromptError(f"message {number} has {found}. Expected system, user, assistant or tool.")


def _message(turn: dict[str, Any], role: str, number: int) -> dict[str, Any]:
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise PromptError(f"message {number} has a part that is not text, such as an image.")
        content = "\n".join(map(str, texts))
    if content is None and turn.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise PromptError(f'message {number} has no text in "content" or "value".')
    return {"role": role, "content": content} | {key: turn[key] for key in _MESSAGE_KEYS if turn.get(key)}


def _tools(tools: Any) -> tuple[dict[str, Any], ...]:
    if not tools or tools == "[]":
        return ()
    if not isinstance(tools, list) or not all(
        isinstance(tool, dict) and ("function" in tool or "name" in tool) for tool in tools
    ):
        raise PromptError('"tools" must be a list of functions.')
    bare = (tool.get("function") or {k: v for k, v in tool.items() if k != "type"} for tool in tools)
    return tuple({"type": "function", "function": function} for function in bare)


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise PromptError(f"{what} is not text.")
    if not value.strip():
        raise PromptError(f"{what} is empty.")
    return value
