"""How one chat is put to the model, and how its answer is to be read."""

from dataclasses import dataclass

from app.api import constraints, reasoning
from app.api.prompts import Prompts
from app.api.requests import ChatBody, Function, NamedTool
from app.api.tools import FORMATS, ToolCalls, ToolFormat, spell_out, with_calls_as_text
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


@dataclass(frozen=True, slots=True)
class Chat:
    prompt: tuple[int, ...]
    grammar: str | None
    phase: reasoning.Phase
    tool_format: ToolFormat | None  # None where the answer is not searched for calls
    functions: list[Function]
    most_calls: int | None
    needs_special_tokens: bool  # because its markers are among them

    def tool_calls(self) -> ToolCalls | None:
        names = {function.name for function in self.functions}
        return ToolCalls(self.tool_format, names, self.most_calls) if self.tool_format else None


def prepare(body: ChatBody, prompts: Prompts) -> Chat:
    functions, choice = _callable(body), body.tool_choice
    forced = choice == "required" or isinstance(choice, NamedTool)
    format = FORMATS[prompts.format.tool_parser or "hermes"]
    if functions and not forced and not prompts.format.tool_parser:
        raise RequestError(
            "This model writes tool calls in a format that is not supported. "
            'Use tool_choice "required", or set tool_call_parser if it writes one that is.',
            param="tools",
        )
    prompt = _render(body, prompts, format)
    phase: reasoning.Phase = "answering"
    if prompts.format.reasons:
        phase = reasoning.phase_after(prompts.tokenizer.decode(prompt[-16:], skip_special_tokens=False))

    several = body.parallel_tool_calls and not isinstance(choice, NamedTool)
    rules = constraints.structure_rules(body.structure) if body.structure else None
    if functions and (forced or rules):
        calls = constraints.call_rules(functions, format, several, prompts.markers)
        rules = constraints.either(calls, rules) if rules and not forced else calls
    used = [reasoning.CLOSE] * (phase != "answering") + [format.opening] * bool(functions and format.anywhere)
    return Chat(
        prompt=prompt,
        grammar=constraints.grammar(rules, phase, prompts.markers) if rules else None,
        phase=phase,
        tool_format=format if functions else None,
        functions=functions,
        most_calls=None if several else 1,
        needs_special_tokens=any(marker in prompts.special_markers for marker in used),
    )


def _callable(body: ChatBody) -> list[Function]:
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if isinstance(choice, NamedTool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("none", "auto"):
        raise RequestError("tool_choice asks for a function that is not in tools.", param="tool_choice")
    return [] if choice == "none" else functions


def _render(body: ChatBody, prompts: Prompts, format: ToolFormat) -> tuple[int, ...]:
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
