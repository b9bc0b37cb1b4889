"""Renders a chat's messages and tools as prompt text, after adapting them to the model's chat template."""

import json
import re
from dataclasses import replace
from typing import Any

from app.chat import history_calls, history_roles, reasoning_effort
from app.chat.chat_format import ChatFormat
from app.chat.chat_template import Capabilities, ChatTemplate, MessageDict
from app.chat.harmony_prompt import renderable, with_response_format
from app.parsers.tools import EXAMPLE_CALL
from app.protocol.requests import ChatBody
from engine.errors import RequestError

# These are arguments of transformers' renderer, which a client's chat_template_kwargs must not set.
_RESERVED = {
    "chat_template",
    "conversations",
    "messages",
    "tools",
    "documents",
    "return_assistant_tokens_mask",
}
_BARE_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}
_THINKING_TAGS = re.compile(r"(?:<think>\s*)?(?:</think>\s*)?\Z")
_LONGEST_TAGS = 1024


def as_text(body: ChatBody, chat_format: ChatFormat, write: history_calls.Write, warnings: list[str]) -> str:
    if reserved := _RESERVED & body.chat_template_kwargs.keys():
        raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}.", param="chat_template_kwargs")
    history_calls.check_arguments(body.messages)
    # A template that is given no tools does not say how to call one, so if none is `listed`, all are shown.
    listed = [tool for tool in body.tools if tool.function.listed] or body.tools
    tools = [tool.model_dump(exclude_none=True) for tool in listed]
    harmony = chat_format.tools and chat_format.tools.is_harmony
    if harmony:
        tools = list(map(renderable, tools))
    template = ChatTemplate.choose(chat_format.templates, chat_format.special_tokens, bool(tools))
    try:
        text = _render(body, tools, template, template.can, write, warnings)
    except RequestError:
        if not (tools and template.can.tools):
            raise
        # A template that formats schemas itself can fail on one. The tools then go in the system message.
        template = ChatTemplate.choose(chat_format.templates, chat_format.special_tokens, with_tools=False)
        text = _render(body, tools, template, replace(template.can, tools=False), write, warnings)
    structure = body.structure if harmony else None
    return with_response_format(text, structure.json_schema) if structure and structure.json_schema else text


def _render(
    body: ChatBody,
    tools: list[dict[str, Any]],
    template: ChatTemplate,
    can: Capabilities,
    write: history_calls.Write,
    warnings: list[str],
) -> str:
    messages = history_calls.fit([message.for_template() for message in body.messages], can, write)
    if tools and not can.tools:
        messages, tools = _tools_as_text(messages, tools, write), []
    if not can.bare_tools:
        tools = [tool | {"function": _with_defaults(tool["function"])} for tool in tools]
    messages = history_roles.fit(messages, can, any(message.role == "user" for message in body.messages))
    variables = reasoning_effort.variables(
        body.reasoning_effort, can.efforts, can.thinking_switches, warnings
    )
    variables |= body.chat_template_kwargs | {"tools": tools or None}
    if body.continue_final_message:
        if not body.messages[-1].content:  # `fit` may have replaced the empty content with a space.
            messages[-1]["content"] = (messages[-1]["content"] or "").strip()
        return _continued(messages, template, variables)
    ending = {"add_generation_prompt": body.add_generation_prompt, "continue_final_message": False}
    return template.render(messages, variables | ending)


def _with_defaults(function: dict[str, Any]) -> dict[str, Any]:
    function = {"name": function["name"]} | _BARE_FUNCTION | function
    return function | {"parameters": function["parameters"] or _BARE_FUNCTION["parameters"]}


def _continued(messages: list[MessageDict], template: ChatTemplate, variables: dict[str, Any]) -> str:
    """Renders `continue_final_message`. Templates mangle open reasoning, so it is appended to the prompt."""
    text = messages[-1]["content"] or ""
    thinks = history_roles.is_plain_answer(messages[-1]) and text.lstrip().startswith("<think>")
    if not (thinks and "</think>" not in text and "think>" in template.source):
        try:
            return template.render(
                messages, variables | {"add_generation_prompt": False, "continue_final_message": True}
            )
        except RequestError:
            if not history_roles.is_plain_answer(messages[-1]):
                raise
    prompt = template.render(
        messages[:-1], variables | {"add_generation_prompt": True, "continue_final_message": False}
    )
    tags = _THINKING_TAGS.search(prompt, max(0, len(prompt) - _LONGEST_TAGS)) if thinks else None
    return (prompt[: tags.start()] if tags else prompt) + text


def _tools_as_text(
    messages: list[MessageDict], tools: list[dict[str, Any]], write: history_calls.Write
) -> list[MessageDict]:
    """Describes the tools and the call format in the system message, for a template with no tool support."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    system = f"You can call these functions:\n<tools>\n{listed}\n</tools>\n"
    system += f"Write each call like this:\n{write(*EXAMPLE_CALL)}"
    if messages[0]["role"] == "system":
        system = f"{messages.pop(0)['content']}\n\n{system}"
    return [{"role": "system", "content": system}, *messages]
