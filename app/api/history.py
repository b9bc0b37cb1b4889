"""Turns a chat's messages and tools into a prompt."""

import json
from typing import Any

from app.api.prompts import Prompts
from app.api.requests import ChatBody
from app.api.tools import EXAMPLE_CALL, ToolFormat
from engine.errors import RequestError

# Arguments of the renderer itself, which a client's template variables must not reach.
_RESERVED = {
    "chat_template",
    "conversations",
    "messages",
    "tools",
    "documents",
    "return_assistant_tokens_mask",
}


def render(body: ChatBody, prompts: Prompts, format: ToolFormat) -> tuple[int, ...]:
    if reserved := _RESERVED & body.chat_template_kwargs.keys():
        raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}.", param="chat_template_kwargs")
    variables = body.model_dump(include={"reasoning_effort"}, exclude_none=True) | body.chat_template_kwargs
    variables["add_generation_prompt"] = body.add_generation_prompt and not body.continue_final_message
    variables["continue_final_message"] = body.continue_final_message
    messages = [message.for_template() for message in body.messages]
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
    if prompts.format.knows_tools:
        variables["tools"] = tools or None
        if not prompts.format.shows_calls:
            messages = [with_calls_as_text(message, format) for message in messages]
    elif tools or any("tool_calls" in message for message in messages):
        messages = spell_out(messages, tools, format)
    return prompts.from_chat(messages, **variables)


def with_calls_as_text(message: dict[str, Any], format: ToolFormat) -> dict[str, Any]:
    """For a chat template that shows only a message's content."""
    functions = [each["function"] for each in message.get("tool_calls", ())]
    parts = [message["content"], *(format.write(each["name"], each["arguments"]) for each in functions)]
    return message | {"content": "\n".join(filter(None, parts))}


def spell_out(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]], format: ToolFormat
) -> list[dict[str, Any]]:
    """For a chat template that knows no tools: the tools, calls and results as plain text."""
    spelled = [
        {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if message["role"] == "tool"
        else with_calls_as_text(message, format)
        for message in messages
    ]
    if not tools:
        return spelled
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = format.write(*EXAMPLE_CALL)
    offer = (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\nWrite each call like this:\n{example}"
    )
    if spelled[0]["role"] == "system":
        offer = f"{spelled.pop(0)['content']}\n\n{offer}"
    return [{"role": "system", "content": offer}, *spelled]
